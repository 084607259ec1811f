"""How the dims that users see map onto packed values."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..kernels.offsets import Integers
from .layout import Layout
from .sizes import as_dim

BATCH, STATIC = -1, -2  # any other entry of `Form.dims` is an axis of the layout


class Form(NamedTuple):
    """For each visible dim: BATCH, STATIC, or its ragged axis.

    The values are `(total, *static)`, with the static dims in their visible order. So moving the batch dim
    or a ragged dim changes the form and nothing else.
    """

    layout: Layout
    dims: tuple[int, ...]

    @staticmethod
    def standard(layout: Layout, static: int) -> Form:
        """`(batch, *ragged, *static)`"""
        return Form(layout, (BATCH, *range(layout.axes), *[STATIC] * static))

    @staticmethod
    def of(rank: int, batch_dim: int, lengths: Mapping[int, Integers]) -> Form:
        """With these lengths for the ragged dims, whose axes are in their visible order."""
        ragged = sorted(lengths)
        dims = [BATCH if dim == batch_dim else ragged.index(dim) if dim in lengths else STATIC for dim in range(rank)]
        return Form(Layout.of(*[lengths[dim] for dim in ragged]), tuple(dims))

    @property
    def batch_dim(self) -> int:
        return self.dims.index(BATCH)

    @property
    def axes(self) -> tuple[int, ...]:
        """The ragged axes in their visible order."""
        return tuple(kind for kind in self.dims if kind >= 0)

    @property
    def static_tail(self) -> int:
        """How many of the last dims are static."""
        return _static_tail(self.dims)

    def dim(self, dim: int, extra: int = 0) -> int:
        """`dim` counted from the front, in a tensor with `extra` more dims."""
        rank, dim = len(self.dims) + extra, dim if type(dim) is int else as_dim(dim)
        if not -rank <= dim < rank:
            raise IndexError(
                f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})"
            )
        return dim % rank

    def several(self, dims: int | Sequence[int] | None) -> list[int]:
        """The dims of a reduction's `dim` argument, in order. None and () mean all."""
        given = [] if dims is None else list(dims) if isinstance(dims, Sequence) else [dims]
        found = sorted(map(self.dim, given))
        if len(set(found)) < len(found):
            raise ValueError(f"a dim appears more than once in {tuple(given)}.")
        return found or list(range(len(self.dims)))

    def stored_dim(self, dim: int) -> int:
        """The dim of the values that holds static dim `dim`, or would if one were inserted there."""
        return 1 + self.dims[:dim].count(STATIC)

    def spliced(self, start: int, stop: int, static: int) -> Form:
        """With the static dims from `start` to `stop` replaced by `static` new ones."""
        return Form(self.layout, (*self.dims[:start], *[STATIC] * static, *self.dims[stop:]))

    def dense_order(self) -> list[int]:
        """The visible dims in the order batch, ragged axes, static dims."""
        special = [self.dims.index(kind) for kind in (BATCH, *range(self.layout.axes))]
        return special + [dim for dim, kind in enumerate(self.dims) if kind == STATIC]


@functools.cache
def _static_tail(dims: tuple[int, ...]) -> int:
    return next(count for count, kind in enumerate(reversed(dims)) if kind != STATIC)


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)
