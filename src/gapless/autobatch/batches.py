"""The results of a group, held in one tensor, and the gathering of rows from several of those for the next group."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..cached import cached_property
from ..kernels.devices import on_device
from ..kernels.offsets import Integers, running_sum
from ..ragged import RaggedTensor, pack
from ..ragged.form import STATIC, Form
from ..ragged.rearrange import take_items
from ..ragged.tensor import items_of, mark, stored
from .gather import Source, gather

_FEW = 2  # a gather pays if it takes less than one in so many rows
_SELDOM = 16  # likewise, a gather for each row


class Batch:
    """A row for each call, ragged in exactly the dims that differ. With no size, one tensor for all the calls."""

    holder: weakref.ref[torch.Tensor] | None = None  # of a result with a gradient: the user's tensor for it
    number = 0  # and its number
    _last: tuple[Any, Batch] | None = None
    _some_rows: dict[int, torch.Tensor] | None = None

    def __init__(self, tensor: torch.Tensor, size: int | None) -> None:
        self.tensor = self.source = tensor  # the source is what a snapshot was taken of
        self.size = size
        self.is_dense = size is not None and type(tensor) is not RaggedTensor

    @cached_property
    def rows(self) -> Sequence[torch.Tensor]:
        with torch.enable_grad():
            return items_of(self.tensor) if type(self.tensor) is RaggedTensor else self.tensor.unbind()

    @cached_property
    def gathered_from(self) -> Source:
        return Source(self.tensor)

    def row(self, number: int) -> torch.Tensor:
        if self.size is None:
            return self.tensor
        return self._some_rows[number] if self._some_rows and number in self._some_rows else self.rows[number]

    def lone_row(self, number: int) -> torch.Tensor:
        """A row that may be the only one asked for."""
        if self.is_dense and number not in (self._some_rows or ()):
            self.expect([number], _SELDOM)
        return self.row(number)

    def expect(self, rows: list[int], few: int = _FEW) -> None:
        """Only these rows may be asked for. Views of all the others would each cost a gradient of zeros."""
        known = self._some_rows = self._some_rows or {}
        if self.is_dense and "rows" not in vars(self) and few * (len(known) + len(rows)) < (self.size or 0):
            with torch.enable_grad():
                known.update(zip(rows, gather([self.gathered_from], [rows], None).unbind(), strict=True))

    @cached_property
    def entries(self) -> tuple[Batch, list[int]] | None:
        """The entries along each row's first dim as a batch of their own, and where each row's start."""
        x = self.tensor
        with torch.enable_grad():
            if self.size is None:
                return Batch(x, len(x)), []
            if not isinstance(x, RaggedTensor):
                return Batch(x.flatten(0, 1), self.size * x.size(1)), (np.arange(self.size) * x.size(1)).tolist()
            layout, dims = x._form
            if layout.axes == 1 and dims[1] == 0:
                return Batch(x.values(), layout.total), layout.starts.tolist()
        return None

    def take(self, rows: list[int]) -> Batch:
        """Without autograd, the last answer is kept: a decoder asks for the same rows at each step."""
        if self.size is None or (len(rows) == self.size and rows == list(range(self.size))):
            return self
        if self._last and self._last[0] == rows:
            return self._last[1]
        x = self.tensor
        if type(x) is RaggedTensor:
            found = _items(x, rows) or joined([self.rows[row] for row in rows])
        else:
            found = Batch(gather([self.gathered_from], [rows], None), len(rows))
        self._last = None if x.requires_grad else (rows, found)
        return found


class Integer(Batch):
    """`torch.tensor(value)`, such as a word's id. It stays a Python number, so a group's become one tensor at once."""

    size, is_dense = None, False

    def __init__(self, value: int, device: torch.device) -> None:
        self.value, self.device = value, device

    @cached_property
    def tensor(self) -> torch.Tensor:
        return on_device(np.array([self.value], dtype=np.int64), self.device).reshape(()).clone()

    @property
    def source(self) -> torch.Tensor:  # type: ignore[override]
        return self.tensor


Row = tuple[Batch, int]
Column = Batch | list[Row]  # one operand of each call of a group, in order


def rows_of(column: Column, size: int) -> list[Row]:
    return [(column, n) for n in range(size)] if isinstance(column, Batch) else column


def joined(parts: Sequence[torch.Tensor]) -> Batch:
    shapes = {part.shape for part in parts}
    if len(shapes) == 1:
        return Batch(torch.stack(list(parts)), len(parts))
    return Batch(pack(parts, ragged_dims(np.array(list(shapes)))), len(parts))


def _items(x: RaggedTensor, rows: list[int]) -> Batch | None:
    """Without autograd, and if each ragged dim still differs, this needs no view of each item."""
    sizes = x._form.layout.sizes[rows]
    if x.requires_grad or not (sizes != sizes[0]).any(0).all():
        return None
    return Batch(take_items(x, np.array(rows)), len(rows))


def gathered(column: Column, is_uniform: bool) -> Batch:
    """`is_uniform` says that all rows have one shape."""
    if isinstance(column, Batch):
        return column
    integers = [batch for batch, _ in column if type(batch) is Integer]
    if len(integers) == len(column):
        values = [integer.value for integer in integers]
        return Batch(on_device(np.array(values, dtype=np.int64), integers[0].device), len(column))
    places: dict[Batch, list[int]] = defaultdict(list)
    for place, (batch, _) in enumerate(column):
        places[batch].append(place)
    first, rows = column[0][0], [row for _, row in column]
    if len(places) == 1:
        return first.take(rows)
    if first.size is None and all(batch.tensor is first.tensor for batch in places):
        return first
    dense = {batch: each for batch, each in places.items() if batch.is_dense} if is_uniform else {}
    if not dense:
        parts = [batch.row(row) for batch, row in column]
        return Batch(torch.stack(parts), len(column)) if is_uniform else joined(parts)
    sources = [batch.gathered_from for batch in dense]
    picks = [[rows[place] for place in each] for each in dense.values()]
    order = [place for each in dense.values() for place in each]
    if loose := [place for batch, each in places.items() if not batch.is_dense for place in each]:
        sources.append(Source(torch.stack([column[place][0].row(rows[place]) for place in loose])))
        picks.append(list(range(len(loose))))
        order += loose
    return Batch(gather(sources, picks, None if order == sorted(order) else order), len(column))


def ragged_dims(shapes: Integers) -> list[int]:
    """Of `(calls, rank)` shapes, the dims that differ."""
    return np.flatnonzero((shapes != shapes[0]).any(0)).tolist()


def from_values(values: torch.Tensor, shapes: Integers, ragged: Sequence[int]) -> torch.Tensor:
    """The batch of these shapes whose packed values, with `ragged` as its ragged dims, are these."""
    form = Form.of(1 + shapes.shape[1], 0, {1 + dim: shapes[:, dim] for dim in ragged})
    static = [size for dim, size in enumerate(shapes[0].tolist()) if dim not in ragged]
    return mark(values.reshape(len(values), *static), form)


def sizes_of(x: RaggedTensor) -> Integers:
    """`(batch, rank)`: each item's shape."""
    layout, dims = x._form
    static = iter(stored(x).shape[1:])
    sizes = [np.full(layout.batch, next(static)) if kind == STATIC else layout.lengths(kind) for kind in dims[1:]]
    return np.stack(sizes, 1)


def runs(x: torch.Tensor, starts: Integers, shapes: Integers) -> Batch:
    """For each shape, as many rows from its start on as its first dim has."""
    lengths = shapes[:, 0]
    offsets = running_sum(lengths)
    values = x.index_select(0, on_device(np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths), x.device))
    if ragged_dims(shapes):
        return Batch(from_values(values, shapes, [0]), len(shapes))
    return Batch(values.view(len(shapes), *shapes[0].tolist()), len(shapes))
