"""How a kernel's result, a matrix with a row for each token or pixel, stands for a tensor of any shape.

Each dim of the tensor is a product of *factors*: axes that number the rows, and runs of columns. So moving, splitting
and merging dims changes no memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .sizes import Size, Values, are_equal, value_of

Space = tuple[Size, ...]  # the sizes of the axes, outermost first. None is 1


@dataclass(eq=False)
class Buffer:
    space: Space
    width: int
    dtype: torch.dtype
    constant: torch.Tensor | None = None
    whole: Buffer | None = None  # of which it is the columns from `column` on
    column: int = 0

    @property
    def owner(self) -> Buffer:
        return self.whole or self

    @property
    def stride(self) -> int:
        return self.owner.width


@dataclass(frozen=True)
class Axis:
    number: int
    size: Size


@dataclass(frozen=True)
class Columns:
    size: int
    stride: int


Factor = Axis | Columns
Dim = tuple[Factor, ...]  # outermost first. No factor has size 1


class View(NamedTuple):
    buffer: Buffer
    dims: tuple[Dim, ...]
    offset: int = 0

    def factors(self, dims: Sequence[int] | None = None) -> list[Factor]:
        return [factor for dim in (range(len(self.dims)) if dims is None else dims) for factor in self.dims[dim]]

    def columns(self, dims: Sequence[int]) -> list[Columns] | None:
        """With neighbours merged where they can be; None if these dims have an axis."""
        found = merged(self.factors(dims))
        return None if any(isinstance(factor, Axis) for factor in found) else found  # type: ignore[return-value]

    def has_rows_in(self, dims: Sequence[int], in_order: bool) -> bool:
        """Whether these dims are the axes and nothing else."""
        numbers = [factor.number if isinstance(factor, Axis) else -1 for factor in self.factors(dims)]
        return (numbers if in_order else sorted(numbers)) == list(range(len(self.buffer.space)))

    def with_dim(self, dim: int, *new: Dim, offset: int = 0) -> View:
        return View(self.buffer, (*self.dims[:dim], *new, *self.dims[dim + 1 :]), self.offset + offset)


def run_of(size: int, stride: int = 1) -> Dim:
    return () if size == 1 else (Columns(size, stride),)


def contiguous_strides(shape: Sequence[Size]) -> list[Size]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def new_view(shape: Sequence[Size], rows: Sequence[int], columns: Sequence[int], dtype: torch.dtype) -> View:
    """Of a new buffer, whose rows and columns are these dims in this order."""
    rows, sizes = [dim for dim in rows if shape[dim] != 1], [shape[dim] for dim in columns]
    dims: dict[int, Dim] = {dim: (Axis(number, shape[dim]),) for number, dim in enumerate(rows)}
    dims |= {dim: run_of(shape[dim], stride) for dim, stride in zip(columns, contiguous_strides(sizes), strict=True)}
    buffer = Buffer(tuple(shape[dim] for dim in rows), math.prod(sizes), dtype)
    return View(buffer, tuple(dims.get(dim, ()) for dim in range(len(shape))))


def merged(factors: Sequence[Factor]) -> list[Factor]:
    found: list[Factor] = []
    for factor in factors:
        last = found[-1] if found else None
        if isinstance(last, Columns) and isinstance(factor, Columns) and last.stride == factor.size * factor.stride:
            found[-1] = Columns(last.size * factor.size, factor.stride)
        else:
            found.append(factor)
    return found


def regrouped(factors: Sequence[Factor], shape: Sequence[Size], hints: Values) -> tuple[Dim, ...] | None:
    """The dims of a reshape; None if it would have to split an axis."""
    waiting, dims = merged(factors), []
    for size in shape:
        dim: list[Factor] = []
        left = value_of(size, hints)
        while left > 1 and waiting:
            factor = waiting.pop(0)
            count = value_of(factor.size, hints)
            if isinstance(factor, Columns) and left % count:
                count = math.gcd(left, count)
                if count != left:
                    return None
                rest = factor.size // count
                waiting.insert(0, Columns(rest, factor.stride))
                factor = Columns(count, rest * factor.stride)
            if not count or left % count:
                return None
            dim.append(factor)
            left //= count
        if not are_equal(math.prod(factor.size for factor in dim), size):
            return None
        dims.append(tuple(dim))
    return None if waiting else tuple(dims)


def axis_dims(view: View | None) -> list[int] | None:
    """The dim of each axis; None unless each has one to itself."""
    if view is None:
        return None
    found = {dim[0].number: n for n, dim in enumerate(view.dims) if len(dim) == 1 and isinstance(dim[0], Axis)}
    return [found[number] for number in sorted(found)] if len(found) == len(view.buffer.space) else None
