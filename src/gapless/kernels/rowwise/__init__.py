"""Formulas over the cells of each row: pointwise ops, concatenation, and sums or maxima along the last dim.

One kernel computes a whole formula, so a norm, a softmax or a rotary embedding is one pass over memory.
`reference.py` says what each op means. Only frozen models use it, and they have checked its arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

REDUCTIONS = ("sum", "amax")


class Formula(NamedTuple):
    """`value` is a "number" itself, what a "read" reads, where a "cat" changes over, or a reduction's size."""

    op: str
    operands: tuple[Formula, ...] = ()
    value: Any = None

    def parts(self) -> Iterator[Formula]:
        """Itself and all that it is made of, as often as each is used."""
        yield self
        for operand in self.operands:
            yield from operand.parts()

    def reads(self) -> list[Any]:
        return list(dict.fromkeys(part.value for part in self.parts() if part.op == "read"))

    def rewritten(self, change: Callable[[Formula], Formula]) -> Formula:
        """With `change` applied to each part, innermost first."""
        return change(Formula(self.op, tuple(operand.rewritten(change) for operand in self.operands), self.value))

    def numbered(self) -> Formula:
        """With each read's place among `reads()` as its value."""
        reads = self.reads()
        return self.rewritten(lambda x: x._replace(value=reads.index(x.value)) if x.op == "read" else x)

    @property
    def is_pointwise(self) -> bool:
        return not any(part.op == "cat" or part.op in REDUCTIONS for part in self.parts())


def apply(op: str, *operands: Formula | float) -> Formula:
    return Formula(op, tuple(x if isinstance(x, Formula) else Formula("number", (), float(x)) for x in operands))


class Operand(NamedTuple):
    """Where a read finds its cells. Counts are in elements."""

    dtype: torch.dtype
    row: int  # the stride from one row to the next
    strides: tuple[int, ...]  # along the dims of a row
    is_indexed: bool  # whether a table says which of its rows each row of the result reads


class Recipe(NamedTuple):
    """All that the code depends on. A read's value is its operand's number."""

    formula: Formula
    operands: tuple[Operand, ...]
    shape: tuple[int, ...]  # of a row of the result, which is contiguous
    dtype: torch.dtype
    row: int

    def __str__(self) -> str:
        return f"{self.formula.op} of {len(self.operands)} operands, rows of {self.shape}"

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names of a launch's tensors: each operand, after its table if it has one; then the result."""
        names: list[str] = []
        for n, operand in enumerate(self.operands):
            names += [f"rows{n}", f"x{n}"] if operand.is_indexed else [f"x{n}"]
        return (*names, "out")
