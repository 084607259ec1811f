"""Turns a graph into steps. An op with a rule in `rules/` becomes a kernel or a view, and any other a call of torch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ..kernels.linear import DTYPES, Weights
from ..kernels.rowwise import Formula
from ..ragged.trees import mapped
from .graph import Graph, Node
from .rewrite import key_of
from .sizes import Size
from .sources import Sources, sources_of
from .steps import Export, Import, Map, Read, Step, TorchOp
from .views import Axis, Buffer, Columns, View, contiguous_strides, new_view, run_of
from .weights import FrozenWeight, Matrix, matrix_of
from .widen import stored

Rule = Callable[..., View | None]
RULES: dict[str, Rule] = {}
Shared = dict[Hashable, Any]  # what a model's programs derive from its weights


def rule(names: str) -> Callable[[Rule], Rule]:
    """A rule takes the lowering, the node and its arguments. It returns None to leave the node to torch."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


class Lowering:
    """With `is_for_gpu`, the products are torch's, so no weight is packed."""

    def __init__(self, graph: Graph, shared: Shared, is_for_gpu: bool = False) -> None:
        self.hints, self.shared, self.is_for_gpu = graph.hints, shared, is_for_gpu
        self.steps: list[Step] = []
        self.views: dict[Node, View] = {}
        self.sources: dict[Node, Sources] = {}
        self.constants: dict[Node, Any] = {}
        self._imports: dict[Hashable, Import] = {}
        self._exported: set[Node] = set()
        attentions = [node for node in graph.nodes if node.name.endswith("attention") and len(node.args) > 2]
        self._item_first = {(x.shape[0], x.shape[-2]) for node in attentions for x in node.args[:2] if x.shape[2:]}

    def add(self, node: Node) -> None:
        sources = self.sources[node] = sources_of(node, self.sources)
        if node.op is None or sources.is_of_sizes:
            return
        lower = RULES.get(node.name)
        has_cells = node.dtype is not None and 0 not in node.shape and not node.is_random
        if lower and has_cells and (view := lower(self, node, *node.args, **node.kwargs)) is not None:
            self.views[node], self.sources[node] = view, sources._replace(is_late=True)
            return
        for operand in node.operands():
            self.export(operand)
        self.steps.append(TorchOp(node))

    def export(self, node: Node) -> None:
        if node in self.views and node not in self._exported:
            self._exported.add(node)
            self.steps.append(Export(node, self.views[node]))

    def constant(self, node: Node) -> Any:
        """None if it isn't one."""
        return node.evaluate(self.constants, {}) if self.sources[node].is_constant else None

    def table(self, node: Node) -> Any:
        """An embedding's weight as it is stored, or None if that isn't a constant."""
        return self.constant(stored(node))

    def matrix(self, node: Node, groups: int = 1, is_transposed: bool = False) -> Matrix:
        """Of a constant weight. A plain parameter, such as one that an embedding shares, is read where it is."""
        if node.name == "permute" and node.args[1] == [1, 0]:
            return self.matrix(node.args[0], groups, not is_transposed)
        if self.is_for_gpu:
            weight = self.constant(node)
            return Weights.in_place(weight.T if is_transposed else weight)
        if stored(node) is not node:
            return self.matrix(stored(node), groups, is_transposed).widened()
        weight = node.constant
        if isinstance(weight, FrozenWeight):
            if (weight.is_transposed, weight.matrix.shape.groups) == (is_transposed, groups):
                return weight.matrix
        elif weight is not None and weight.dim() == 2 and weight.is_contiguous() and not is_transposed:
            return Weights.in_place(weight)
        key = (_structure(node), groups, is_transposed)
        if key not in self.shared:
            weight = node.evaluate({}, {})
            self.shared[key] = matrix_of(weight.T if is_transposed else weight, groups), node  # which keeps the ids
        return self.shared[key][0]

    def arranged(self, node: Node, rows: Sequence[int], columns: Sequence[int], in_order: bool) -> View | None:
        """A view whose axes are these dims, and whose other dims are columns. If need be, it goes through torch."""
        view = self.views.get(node)
        if view is not None and view.has_rows_in(rows, in_order):
            return view
        if any(type(node.shape[dim]) is not int for dim in columns):
            return None
        rows = rows if in_order else self.row_order(node.shape, rows)
        return self.imported(node, node.shape, node.shape, rows, columns, node.dtype)

    def row_order(self, shape: Sequence[Size], rows: Sequence[int]) -> list[int]:
        """Attention needs each item's rows together, so a `(length, batch, features)` tensor is laid out by item."""
        rows = [dim for dim in rows if shape[dim] != 1]
        sizes = tuple(shape[dim] for dim in rows)
        return rows[::-1] if sizes not in self._item_first and sizes[::-1] in self._item_first else rows

    def imported(
        self,
        node: Node,
        shape: Sequence[Size],
        full: Sequence[Size],
        rows: Sequence[int],
        columns: Sequence[int],
        dtype: torch.dtype,
        limit: int | None = None,
    ) -> View:
        """Of the node's tensor, reshaped to `shape` and expanded to `full`. Dims that aren't listed have size 1."""
        view, listed = new_view(full, rows, columns, dtype), (*rows, *columns)
        order = (*listed, *(dim for dim in range(len(full)) if dim not in listed))
        key = (node, tuple(shape), tuple(full), order, view.buffer.space, dtype, limit)
        if key not in self._imports:
            self.export(node)
            step = self._imports[key] = Import(node, view.buffer, tuple(shape), tuple(full), order, limit)
            if not view.buffer.space and limit is None and (constant := self.constant(node)) is not None:
                view.buffer.constant = constant.reshape(shape).permute(order).to(dtype).contiguous()
            else:
                self.steps.append(step)
        return view._replace(buffer=self._imports[key].out)

    def in_a_row(self, view: View, dims: Sequence[int]) -> View:
        """The same values, with the columns of these dims next to each other. The view has no other columns."""
        columns = view.columns(dims)
        is_aligned = view.buffer.dtype != torch.bfloat16 or not (view.offset % 2 or view.buffer.stride % 2)
        if columns is not None and len(columns) < 2 and all(x.stride == 1 for x in columns) and is_aligned:
            return view
        return self.copied(view, dims)

    def copied(self, view: View, dims: Sequence[int]) -> View:
        """In a new buffer, whose columns are those of these dims in this order."""
        assert view.buffer.dtype in DTYPES
        columns = [x for x in view.factors(dims) if isinstance(x, Columns)] or [Columns(1, 0)]
        shape = tuple(x.size for x in columns)
        read = Read(view.buffer, view.offset, tuple(x.stride for x in columns))
        out = self.mapped(Formula("read", (), read), shape, view.buffer.space, view.buffer.dtype)
        strides, new = iter(contiguous_strides(shape)), list(view.dims)
        for dim in dims:
            new[dim] = tuple(x if isinstance(x, Axis) else run_of(x.size, next(strides))[0] for x in view.dims[dim])
        return View(out, tuple(new))

    def mapped(self, formula: Formula, shape: tuple[int, ...], space: tuple[Size, ...], dtype: torch.dtype) -> Buffer:
        out = Buffer(space, contiguous_strides((1, *shape))[0], dtype)
        self.steps.append(Map(out, formula, shape))
        return out


def _structure(node: Node) -> Hashable:
    """The same for a constant that two captures compute in the same way."""
    if node.op is None:
        x = node.constant
        return id(x) if isinstance(x, FrozenWeight) else (x.data_ptr(), x.dtype, x.shape, x.stride())
    arguments = mapped(lambda x: _structure(x) if isinstance(x, Node) else x, (node.args, list(node.kwargs.items())))
    return node.op, key_of(arguments)
