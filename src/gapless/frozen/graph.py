"""A forward pass as plain data. No node writes to another's result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..ragged.trees import leaves, mapped
from ..torch_private import schema_of
from .sizes import Size, Values, is_symbolic, symbols_of, value_of


class Uncapturable(Exception):
    """Why a call must run eagerly."""


class Misfit(Exception):
    """A program doesn't fit a call after all."""


def reason_for(error: Exception) -> str:
    if isinstance(error, Uncapturable):
        return str(error)
    if isinstance(error, Misfit):
        return "the captured program doesn't fit all the items"
    if type(error).__name__ == "DynamicOutputShapeException":
        return f"the shape that {error} gives depends on the values"
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), ''):.200}"


@dataclass(eq=False)
class Node:
    """A call of an ATen op or of a Python function. With no op, it is a `constant` or the input of that `number`."""

    op: Any
    args: tuple[Any, ...] = ()  # all of an ATen op's positional ones, defaults included
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: tuple[Size, ...] = ()
    dtype: Any = None  # None if the result is no tensor
    constant: Any = None
    number: int | None = None

    @property
    def name(self) -> str:
        if isinstance(self.op, type(torch.ops.aten.add.Tensor)):
            return schema_of(self.op).name.removeprefix("aten::")
        return "" if self.op is None else self.op.__name__

    @property
    def is_random(self) -> bool:
        if self.name == "scaled_dot_product_attention":
            return bool(self.args[4])
        op = self.args[1] if self.op is on_copy else self.op
        return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())

    def leaves(self) -> list[Any]:
        return leaves((self.args, self.kwargs))

    def operands(self) -> list[Node]:
        return [x for x in self.leaves() if isinstance(x, Node)]

    def own_symbols(self) -> frozenset[str]:
        return symbols_of(self.leaves())

    def change_arguments(self, change: Callable[[Any], Any]) -> None:
        self.args, self.kwargs = mapped(change, (self.args, self.kwargs))

    def run(self, results: dict[Any, Any], values: Values) -> Any:
        def given(x: Any) -> Any:
            if type(x) is Node:
                return results[x]
            return value_of(x, values) if is_symbolic(x) else x

        return self.op(*mapped(given, self.args), **mapped(given, self.kwargs))

    def evaluate(self, results: dict[Any, Any], values: Values) -> Any:
        """Computes it with torch, after whatever it needs that is not among the results yet."""
        for node in in_order([self], results):
            results[node] = node.constant if node.op is None else node.run(results, values)
        return results[self]


def in_order(wanted: Sequence[Node], done: Any = ()) -> list[Node]:
    """All that these need and that is not done, each after its operands."""
    found: dict[Node, None] = {}
    waiting = [(node, False) for node in reversed(wanted)]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready:
            found[node] = None
        elif node not in found and node not in done:
            waiting += [(node, True), *((operand, False) for operand in reversed(node.operands()))]
    return list(found)


@dataclass
class Graph:
    inputs: list[Node]
    nodes: list[Node]  # in the order of the call
    outputs: list[Node]
    checks: list[Node]  # of values that the Python code looked at
    hints: Values  # the symbols' values in the captured call


def require(found: Any, expected: Any) -> None:
    if found != expected:
        raise Misfit


def part(results: Sequence[torch.Tensor], number: int) -> torch.Tensor:
    return results[number]


def on_copy(x: torch.Tensor, op: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """An op that works in place."""
    copy = x.clone(memory_format=torch.contiguous_format)
    op(copy, *args, **kwargs)
    return copy


def write_through(base: torch.Tensor, view: Any, new: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The base after one of its views has been set to `new`."""
    copy = base.clone(memory_format=torch.contiguous_format)
    view(copy, *args, **kwargs).copy_(new)
    return copy
