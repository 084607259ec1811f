"""Runs a forward pass once on tensors whose sizes are symbols, and gives its graph."""

import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ..quiet import no_collection
from ..ragged import RaggedTensor
from ..ragged.form import BATCH, STATIC
from ..ragged.tensor import stored
from ..torch_private import SymbolicTensors, expression_of
from .graph import Graph, Node, Uncapturable, in_order
from .recorder import Recorder
from .sizes import Values, is_symbolic, settled, value_of
from .trees import Build, builder_of, identities, with_tensors


class Signature:
    """Which sizes a call's inputs may have. Inputs that agree in a dim share a symbol for it; 0 and 1 stay as they are."""

    def __init__(self, tensors: Sequence[torch.Tensor], symbolic: SymbolicTensors) -> None:
        self._places: list[list[tuple[int, int]]] = []  # for each symbol, the inputs and dims that have it
        self._fixed: list[tuple[int, int, int]] = []
        self.shapes: list[list[Any]] = []
        self.batch: Any = None  # the symbols of a ragged call
        self.ragged: list[Any] = []
        self._numbers: dict[Any, int] = {}
        batch = next((x._form.layout.batch for x in tensors if isinstance(x, RaggedTensor)), None)
        if batch is not None and batch < 2:
            raise Uncapturable("a ragged batch has under two items")
        for number, x in enumerate(tensors):
            kinds = x._form.dims if isinstance(x, RaggedTensor) else (STATIC,) * x.dim()
            self.shapes.append(
                [self._size(symbolic, number, *each) for each in enumerate(zip(kinds, shape_of(x), strict=True))]
            )
        self.hints = [int(np.max(shape_of(tensors[places[0][0]])[places[0][1]])) for places in self._places]

    def _size(self, symbolic: SymbolicTensors, number: int, dim: int, found: tuple[int, Any]) -> Any:
        kind, size = found
        if kind < 0 and size < 2:
            self._fixed.append((number, dim, size))
            return size
        key = size.tobytes() if kind >= 0 else (0 if kind == BATCH else dim, size)
        if key not in self._numbers:
            self._numbers[key] = len(self._places)
            self._places.append([])
            symbolic.new_size(max(int(np.max(size)), 2))
        self._places[self._numbers[key]].append((number, dim))
        symbol = symbolic.sizes[self._numbers[key]]
        if kind == BATCH:
            self.batch = symbol
        elif kind >= 0:
            self.ragged.append(symbol)
        return symbol

    def finish(self, symbolic: SymbolicTensors, names: list[str]) -> None:
        """Keeps only plain data."""
        self._holds, self._names = symbolic.assumptions(), names
        self.batch, ragged = settled(self.batch), list(filter(is_symbolic, map(settled, self.ragged)))
        if self.ragged and not (ragged and all(is_symbolic(x) and x.is_Symbol for x in (self.batch, *ragged))):
            raise Uncapturable("it needs a ragged batch's sizes as plain numbers")
        self.ragged = [size.name for size in ragged]
        del self.shapes, self._numbers

    def values_for(self, shapes: Sequence[Sequence[Any]]) -> list[Values] | None:
        """The symbols' values, for each item of a ragged call; None if the program doesn't fit."""
        if any(shapes[number][dim] != size for number, dim, size in self._fixed):
            return None
        sizes = [[shapes[number][dim] for number, dim in places] for places in self._places]
        if not self.ragged:
            rows = [[first for first, *_ in sizes]] if all(len(set(same)) == 1 for same in sizes) else []
        elif all(np.array_equal(first, other) for first, *others in sizes for other in others):
            rows = np.stack(np.broadcast_arrays(*(first for first, *_ in sizes)), axis=1).tolist()
        else:
            rows = []
        if not rows or not all(min(row, default=2) >= 2 and self._holds(row) for row in set(map(tuple, rows))):
            return None
        return [dict(zip(self._names, row, strict=True)) for row in rows]


def shape_of(x: torch.Tensor) -> Sequence[Any]:
    """A ragged dim has an array of the items' lengths."""
    if not isinstance(x, RaggedTensor):
        return x.shape
    (layout, dims), static = x._form, iter(stored(x).shape[1:])
    return [
        layout.batch if kind == BATCH else next(static) if kind == STATIC else layout.lengths(kind) for kind in dims
    ]


class Capture(NamedTuple):
    graph: Graph
    signature: Signature
    leaves: list[Any]  # of the output: nodes and sizes
    orders: list[list[int]]  # of each leaf's dims in memory, the outermost first
    build: Build


class _WholeOps(TorchFunctionMode):
    """While any such mode is on, torch's Transformer layers call their ops one by one."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


def capture(forward: Callable[..., Any], args: Any, kwargs: Any, tensors: Sequence[torch.Tensor]) -> Capture:
    """`tensors` are those among the arguments."""
    symbolic = SymbolicTensors()
    signature = Signature(tensors, symbolic)
    names = [expression_of(size).name for size in symbolic.sizes]
    hints, real = dict(zip(names, signature.hints, strict=True)), dict[Node, Any]()

    def evaluate(node: Node) -> Any:
        needed = in_order([node])
        for each in needed:
            each.change_arguments(settled)
        varies = any(each.number is not None or each.is_random or each.own_symbols() for each in needed)
        if varies and (signature.ragged or any(each.is_random for each in needed)):
            raise Uncapturable("its Python code reads a value that is random, or comes from a ragged batch")
        value = node.evaluate(real, hints)
        if varies and isinstance(value, float | complex):
            raise Uncapturable("its Python code reads a float that depends on the inputs")
        return value

    recorder, generators = Recorder(evaluate), _python_generators()
    with no_collection(), warnings.catch_warnings(action="ignore"), torch.inference_mode(), symbolic.mode:
        fakes = [torch.empty(shape, dtype=x.dtype) for shape, x in zip(signature.shapes, tensors, strict=True)]
        inputs = [recorder.add_input(fake, number) for number, fake in enumerate(fakes)]
        real.update(zip(inputs, tensors, strict=True))
        given = with_tensors((args, kwargs), {id(x): fake for x, fake in zip(tensors, fakes, strict=True)})
        before = identities(given)
        try:
            with _WholeOps(), recorder:
                output = forward(*given[0], **given[1])
        finally:
            if recorder.failure:
                raise recorder.failure
        if identities(given) != before:
            raise Uncapturable("it changes a list or a dict that it is called with")
        if _python_generators() != generators:
            raise Uncapturable("it draws random numbers from Python or NumPy")
        found: list[Any] = []
        build = builder_of(output, found)
        leaves, orders = [settled(recorder.node_of(x)) for x in found], [_memory_order(x, hints) for x in found]
    for node in recorder.nodes:
        node.change_arguments(settled)
        node.shape = tuple(map(settled, node.shape))
    signature.finish(symbolic, names)
    outputs = [leaf for leaf in leaves if isinstance(leaf, Node)]
    return Capture(Graph(inputs, recorder.nodes, outputs, recorder.checks, hints), signature, leaves, orders, build)


def _memory_order(x: Any, hints: Values) -> list[int]:
    if not isinstance(x, torch.Tensor):
        return []
    strides = [value_of(settled(stride), hints) for stride in x.stride()]
    if 0 in strides:
        return list(range(x.dim()))
    return sorted(range(x.dim()), key=lambda dim: -strides[dim])


def _python_generators() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]
