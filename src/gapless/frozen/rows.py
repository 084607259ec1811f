"""The rows of each space in one call: all of them, each ragged item's own, or those that are not padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..kernels.devices import host_tensor
from ..kernels.offsets import Integers, running_sum, spans
from ..kernels.window import Geometry
from .sizes import Size, Values, symbols_of, value_of
from .steps import Grid, RowIndex, Window
from .views import Buffer, Space


class ReadsPadding(Exception):
    """A row that was left out is needed."""


class Rows:
    """`items` has the symbols' values: for each item of a ragged call, or else once.

    A ragged space starts with the batch, whose size is then `batch`.
    """

    def __init__(self, items: list[Values], ragged: frozenset[str] = frozenset(), batch: Size = None) -> None:
        self.items, self.values, self.ragged, self._batch = items, items[0], ragged, batch
        self.kept: dict[Space, np.ndarray[Any, Any]] = {}  # for a space that has padding, a flat mask of the other rows
        self._counts: dict[Space, int] = {}
        self._known: dict[Any, Any] = {}

    def is_ragged(self, sizes: Sequence[Size]) -> bool:
        return bool(self.ragged) and not self.ragged.isdisjoint(symbols_of(sizes))

    def shape(self, sizes: Sequence[Size]) -> list[int]:
        return [value_of(size, self.values) for size in sizes]

    def count(self, space: Space) -> int:
        if space not in self._counts:
            if space in self.kept:
                self._counts[space] = int(np.count_nonzero(self.kept[space]))
            elif self.is_ragged(space):
                self._counts[space] = int(self.each(space[1:]).prod(axis=1).sum())
            else:
                self._counts[space] = math.prod(self.shape(space))
        return self._counts[space]

    def bytes_of(self, buffer: Buffer) -> int:
        return self.count(buffer.space) * buffer.width * buffer.dtype.itemsize

    def held_bytes(self) -> int:
        """About what the launches keep: tables with an entry for each row."""
        return 16 * sum(self._counts.values())

    def each(self, sizes: Sequence[Size]) -> Integers:
        """`(items, sizes)`"""
        key = tuple(sizes)
        if key not in self._known:
            found = [[value_of(size, values) for size in sizes] for values in self.items]
            self._known[key] = np.array(found, np.int64).reshape(len(found), len(sizes))
        return self._known[key]

    def sizes(self, grid: Grid) -> Integers:
        """`(the grid's items, axes)`"""
        if self.is_ragged(grid.sizes):
            return self.each(grid.sizes)
        items = value_of(grid.items, self.values)
        if grid.space in self.kept:
            return self.kept[grid.space].reshape(items, -1).sum(axis=1, keepdims=True)
        return np.tile(np.array(self.shape(grid.sizes), np.int64), (items, 1))

    def offsets(self, grid: Grid) -> torch.Tensor:
        return host_tensor(running_sum(self.sizes(grid).prod(axis=1)))

    def geometry(self, window: Window) -> Geometry:
        cells, windows = (host_tensor(self.sizes(grid)) for grid in window[:2])
        return Geometry(cells, windows, *window[2:], self.count(window.cells.space), self.count(window.windows.space))

    def index(self, index: RowIndex) -> torch.Tensor:
        if index not in self._known:
            self._known[index] = host_tensor(self._source_rows(index))
        return self._known[index]

    def _source_rows(self, index: RowIndex) -> Integers:
        """A ragged call works item by item, and any other takes the whole batch as one item."""
        is_itemwise = self.is_ragged(index.source) or self.is_ragged(index.target)
        has_items = is_itemwise and index.source[:1] == (self._batch,) and index.picks[0] == (0, 0, 1)
        picks, source = index.picks[has_items:], index.source[has_items:]
        target = self.each(index.target[1:]) if is_itemwise else np.array([self.shape(index.target)], np.int64)
        sizes, starts = (self.each(x) if is_itemwise else self.each(x)[:1] for x in (source, [x.start for x in picks]))
        item, place = spans(target.prod(axis=1))
        positions = [item] * (is_itemwise + target.shape[1])
        for axis in reversed(range(target.shape[1])) if picks else ():
            place, positions[is_itemwise + axis] = np.divmod(place, target[item, axis])
        starts = np.where(starts < 0, np.maximum(starts + sizes, 0), starts)
        rows = np.zeros_like(item)
        for axis, pick in enumerate(picks):
            moved = 0 if pick.axis is None else positions[pick.axis] * pick.step
            rows = rows * sizes[item, axis] + starts[item, axis] + moved
        if has_items:
            rows += running_sum(sizes.prod(axis=1))[item]
        if index.target in self.kept:
            rows = rows[self.kept[index.target]]
        if index.source in self.kept:
            kept = self.kept[index.source]
            if not kept[rows].all():
                raise ReadsPadding
            rows = (np.cumsum(kept) - 1)[rows]
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.count(index.source):
            raise IndexError("an index is out of range.")
        return rows
