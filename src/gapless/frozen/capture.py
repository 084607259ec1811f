"""Runs a forward pass once on tensors whose sizes are symbols, and gives its graph. It leaves no trace."""

import gc
import os
import random
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..calls import OneByOne
from ..quiet import no_collection, no_warnings
from ..torch_private import SymbolicTensors, become, expression_of, without_view_tracking
from .graph import Graph, Node, Uncapturable, in_order, reason_for
from .recorder import Recorder
from .signature import Signature
from .sizes import settled, value_of
from .state import State
from .trees import Build, builder_of, identities, with_tensors

capturing = threading.RLock()  # to be held during a capture, which changes the module's attributes for a while
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=capturing.acquire, after_in_parent=capturing.release, after_in_child=capturing.release)


class Capture(NamedTuple):
    graph: Graph
    signature: Signature
    leaves: list[Any]  # of the output: nodes and sizes
    orders: list[list[int]]  # of each leaf's dims in memory, the outermost first
    build: Build


def capture(
    module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, tensors: Sequence[torch.Tensor]
) -> Capture:
    """`tensors` are those among the arguments."""
    tracer, state, generators = Tracer(tensors), State(module), (random.getstate(), np.random.get_state())
    reasons, before = [], _generator_marks()
    with no_collection(), no_warnings():
        try:
            captured = tracer.trace(forward, args, kwargs)
        except Exception as error:
            reasons.append(reason_for(error))
        finally:
            reasons += ["a call changes its attributes"] * state.put_back()
        if _generator_marks() != before:
            reasons.append("it draws random numbers from Python or NumPy")
            random.setstate(generators[0])
            np.random.set_state(generators[1])
        if tracer.give_values_to_kept_tensors():
            reasons.append("it keeps a tensor somewhere outside")
    if reasons:
        raise Uncapturable(reasons[0])
    return captured


def _generator_marks() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


class Tracer:
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors, self._symbolic, self._recorder = (
            tensors,
            SymbolicTensors(),
            Recorder(self._read, tensors[0].device),
        )
        self._signature = Signature(tensors, self._symbolic)
        names = [expression_of(size).name for size in self._symbolic.sizes]
        self._hints, self._real = dict(zip(names, self._signature.hints, strict=True)), dict[Node, Any]()

    def trace(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Capture:
        recorder, tensors = self._recorder, self._tensors
        with torch.inference_mode(), self._symbolic.mode:
            fakes = [
                torch.empty(shape, dtype=x.dtype, device=x.device)
                for shape, x in zip(self._signature.shapes, tensors, strict=True)
            ]
            inputs = [recorder.add_input(fake, number) for number, fake in enumerate(fakes)]
            self._real.update(zip(inputs, tensors, strict=True))
            given = with_tensors((args, kwargs), {id(x): fake for x, fake in zip(tensors, fakes, strict=True)})
            before = identities(given)
            with without_view_tracking(), OneByOne(), recorder:
                output = forward(*given[0], **given[1])
            if recorder.failure:
                raise Uncapturable(recorder.failure)
            if identities(given) != before:
                raise Uncapturable("it changes a list or a dict that it is called with")
            found: list[Any] = []
            build = builder_of(output, found)
            leaves, orders = [settled(recorder.node_of(x)) for x in found], list(map(self._memory_order, found))
            found.clear()
        for node in recorder.nodes:
            node.change_arguments(settled)
            node.shape = tuple(map(settled, node.shape))
        self._signature.finish(self._symbolic, list(self._hints))
        outputs = [leaf for leaf in leaves if isinstance(leaf, Node)]
        graph = Graph(inputs, recorder.nodes, outputs, recorder.checks, self._hints)
        return Capture(graph, self._signature, leaves, orders, build)

    def give_values_to_kept_tensors(self) -> bool:
        """A tensor with no data must not stay in a global list or an `lru_cache`. Says whether there was one."""
        made = self._recorder.forget_tensors()
        if any(reference() is not None for reference, _ in made):
            gc.collect()
        kept = [(x, node) for reference, node in made if (x := reference()) is not None]
        for x, node in kept:
            with torch.inference_mode(False), torch.no_grad():
                become(x, self._value(node).clone())
        self._real.clear()
        return bool(kept)

    def _value(self, node: Node) -> Any:
        for each in in_order([node], self._real):
            each.change_arguments(settled)
        return node.evaluate(self._real, self._hints)

    def _read(self, node: Node) -> Any:
        """For Python code that looks at a value."""
        needed = in_order([node])
        for each in needed:
            each.change_arguments(settled)
        varies = any(each.number is not None or each.is_random or each.own_symbols() for each in needed)
        if varies and (self._signature.ragged or any(each.is_random for each in needed)):
            raise Uncapturable("its Python code reads a value that is random, or comes from a ragged batch")
        value = self._value(node)
        if varies and isinstance(value, float | complex):
            raise Uncapturable("its Python code reads a float that depends on the inputs")
        return value

    def _memory_order(self, x: Any) -> list[int]:
        if not isinstance(x, torch.Tensor):
            return []
        strides = [value_of(settled(stride), self._hints) for stride in x.stride()]
        if 0 in strides:
            return list(range(x.dim()))
        return sorted(range(x.dim()), key=lambda dim: -strides[dim])
