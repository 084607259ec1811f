"""The lengths of a batch in a graph: its offsets, and the nodes that derive from them."""

import operator
from typing import Any

import torch
from torch.fx import Node

from ...dynamo_private import Trace, example_of, node_of, symbols_in
from ..layout import Layout
from .general import Count, Table
from .rehearsal import Untraceable
from .samples import SAMPLES, Sample

aten, ours = torch.ops.aten, torch.ops.gapless


class Batch:
    """`length` is what the traced code sees as a ragged size. No node gives it, since each item has its own."""

    def __init__(self, trace: Trace, values: Node, offsets: Node, number: int) -> None:
        self._trace, self.given_offsets = trace, offsets
        self.total, self.items = example_of(values).size(0), example_of(offsets).size(0) - 1
        self.length = trace.unknown_size()
        if not example_of(offsets).is_cpu:
            offsets = self._call(aten.to.dtype_layout, offsets, device=torch.device("cpu"))
        total = self._rows(values)
        self.offsets = self._call(ours.checked_offsets.default, offsets, total, 0, 2**62)
        self._nodes: dict[str, Any] = {"total": total, "offsets": self.offsets}
        # Samples of a single item would all have one length, which takes other paths through the rules.
        fixed_items = self.items if isinstance(self.items, int) and self.items > 1 else None
        self.samples: dict[Sample, Layout] = {sample: sample.layout(fixed_items, number) for sample in SAMPLES}

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return node_of(self._trace.call(op, *args, **kwargs))

    def _arithmetic(self, op: Any, count: Node | int, number: int) -> Node | int:
        return self._call(op, count, number) if isinstance(count, Node) else op(count, number)

    def _rows(self, tensor: Node) -> Node | int:
        rows = example_of(tensor).size(0)
        return self._call(aten.sym_size.int, tensor, 0) if symbols_in(rows) else int(rows)

    def count(self, count: Count) -> Node | int:
        found = self._named(count.name)
        if count.factor != 1:
            found = self._arithmetic(operator.mul, found, count.factor)
        return self._arithmetic(operator.add, found, count.shift) if count.shift else found

    def table(self, table: Table, shape: list[Any]) -> Node:
        found = self._named(table.name)
        if table.dtype != torch.int64:
            found = self._call(aten.to.dtype, found, table.dtype)
        return found if len(shape) == 1 else self._call(aten.view.default, found, shape)

    def _named(self, name: str) -> Any:
        if name not in self._nodes:
            self._nodes[name] = self._derived(name)
        if name == "longest":  # with its bound, `table[:longest]` is known to have that size
            self._trace.assume(example_of(self._nodes[name]) <= self.bounds()[1])
        return self._nodes[name]

    def _derived(self, name: str) -> Any:
        if name == "items":
            return self._arithmetic(operator.sub, self._rows(self.offsets), 1)
        if name == "longest":
            return self._rows(self._call(ours.longest_item.default, self.offsets))
        return self._call(ours.table_of_offsets.default, self.offsets, self._nodes["total"], name)

    def bounds(self) -> tuple[int, int]:
        """The least and the most length that the traced code has assumed by now."""
        bounds = self._trace.bounds_of(self.length)
        if bounds is None:
            raise Untraceable("it asserts more of a ragged size than its bounds")
        return bounds
