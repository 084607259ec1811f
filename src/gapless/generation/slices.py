"""Computes some rows of a node without the others. A mask for 100,000 tokens would not fit in memory."""

import math
from typing import Any

import torch

from ..frozen.graph import Node, Uncapturable
from ..frozen.sizes import Values, is_symbolic, value_of

_MOST_CELLS = 1 << 27  # of a tensor that is computed whole
# Beside those that torch tags as pointwise.
_CELL_BY_CELL = {
    "to", "where", "masked_fill", "__and__", "__or__", "zeros_like", "ones_like", "full_like",
    "_hiding", "_add_biases",
}  # fmt: skip


class Slicer:
    """`results` has the inputs, and keeps what is computed whole."""

    def __init__(self, results: dict[Node, Any], values: Values, rows: torch.Tensor) -> None:
        self._results, self._values, self._rows = results, values, rows
        self._known: dict[tuple[Node, int], torch.Tensor] = {}

    def __call__(self, node: Node, dim: int) -> torch.Tensor:
        """`dim` counts from the end. If the node has no such dim, or has size 1 there, it stays as it is."""
        if -dim > len(node.shape) or node.shape[dim] == 1:
            return self.whole(node)
        if (node, dim) not in self._known:
            found = self._from_operands(node, dim) if sum(map(is_symbolic, node.shape)) > 1 else None
            self._known[node, dim] = self.whole(node).index_select(dim, self._rows) if found is None else found
        return self._known[node, dim]

    def whole(self, node: Node) -> Any:
        if math.prod(self._shape(node)) > _MOST_CELLS:
            raise Uncapturable(f"its masks need a {node.name} that is too large at this length")
        return node.evaluate(self._results, self._values)

    def _shape(self, node: Node) -> list[int]:
        return [value_of(size, self._values) for size in node.shape]

    def _from_operands(self, node: Node, dim: int) -> torch.Tensor | None:
        shape = self._shape(node)
        shape[dim] = len(self._rows)
        if node.name == "expand":
            return self(node.args[0], dim).expand(shape)
        if node.name == "permute":
            return self(node.args[0], node.args[1][dim] - len(shape)).permute(node.args[1])
        if node.name == "reshape":
            before, after = (_long_dims(x) for x in (node.args[0], node))
            if [node.args[0].shape[d] for d in before] == [node.shape[d] for d in after]:
                return self(node.args[0], before[after.index(dim)]).reshape(shape)
        if node.name == "embedding" and dim < -1:
            return self.whole(node.args[0])[self(node.args[1], dim + 1)]
        if _works_cell_by_cell(node):
            return node.run({x: self(x, dim) for x in node.operands()}, self._values)
        return None


def _long_dims(node: Node) -> list[int]:
    return [dim for dim in range(-len(node.shape), 0) if node.shape[dim] != 1]


def _works_cell_by_cell(node: Node) -> bool:
    if node.name == "on_copy":
        return torch.Tag.pointwise in node.args[1].tags
    if node.name in ("min", "max"):
        return len(node.operands()) == 2
    return node.name in _CELL_BY_CELL or torch.Tag.pointwise in getattr(node.op, "tags", ())
