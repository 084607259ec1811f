"""What the product and the sampled product share: the sizes of a panel, the tasks, and the walk over segments."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ....dtypes import compute_dtype
from ....jit import CACHE_LINE, Builder, Index, Matrix, Pointer, Target, Value, minimum, round_up
from ..plan import BAND_ROWS, LOOK_AHEAD
from .panels import Planes, Rows, Tokens, Windows

_VECTORS = 8  # two FMAs a cycle, each four cycles long, keep this many sums busy
_ROW_BYTES = 256  # a wider panel leaves room in L1 for so few columns that segments get short
_LEAD = 28  # of the prefetches, in segments times the FMAs that each of their columns takes


class Sizes(NamedTuple):
    vectors: int  # across a panel
    width: int  # the same in tokens
    depth: int  # the most columns in a slab
    rows: int  # of results that a task holds


def sizes_for(target: Target, dtype: torch.dtype) -> Sizes:
    """Half of the deepest slab fills L1, and a task's results half of L2."""
    row_bytes = min(_VECTORS * target.vector_bytes, _ROW_BYTES)
    depth, rows = (
        round_up(2 * target.l1_bytes // row_bytes, 32),
        round_up(target.l2_bytes // (2 * row_bytes), BAND_ROWS),
    )
    return Sizes(row_bytes // target.vector_bytes, row_bytes // compute_dtype(dtype).itemsize, depth, rows)


class Access(NamedTuple):
    """How a kernel sees a tensor: as "rows", rows of bf16 "pairs", "planes", "windows", or their "adjoint"."""

    kind: str
    size: tuple[int, int] = (1, 1)

    def declare(self, k: Builder, name: str, dtype: torch.dtype, tokens: Value, width: int) -> Rows | Planes | Windows:
        if self.kind in ("rows", "pairs"):
            return Rows(k, name, dtype, tokens, self.kind == "pairs")
        if self.kind == "planes":
            return Planes(k, name, dtype, tokens)
        return Windows(k, name, dtype, self.size, self.kind == "adjoint", width)


class Walk:
    """Declares a plan's arguments."""

    def __init__(self, k: Builder, dtype: torch.dtype, index: torch.dtype, heights: tuple[int, ...]) -> None:
        self._k, self._heights, self._lanes, self.sizes = k, heights, k.lanes(dtype), sizes_for(k.target, dtype)
        self._lengths, self._indices = k.pointer("lengths", torch.int32), k.pointer("indices", index)
        self.bands, self._runs, self._segments, self._parts = (
            k.pointer(name, torch.int64) for name in ("bands", "runs", "segments", "parts")
        )
        self.columns, self.tokens, self.panels, self.part_count, self._band_count, self.depth = (
            k.integer(name) for name in ("columns", "tokens", "panels", "part_count", "band_count", "depth")
        )

    def panel(self, number: Value) -> Tokens:
        """An image's `panels` panels share out its vectors evenly."""
        vectors, at = (self.tokens + self._lanes - 1) // self._lanes, number % self.panels
        first, last = (n * vectors // self.panels * self._lanes for n in (at, at + 1))
        return Tokens(number // self.panels, first, minimum(last, self.tokens) - first)

    def rows(self, part: Value) -> tuple[Value, Value]:
        """A part's first row, and how many it has."""
        first = self.bands[self._parts[part]]
        return first, self.bands[self._parts[part + 1]] - first

    def slabs(self, part: Value, first: Index = 0, step: Index = 1) -> Iterator[tuple[Value, Value]]:
        """The first column and the size of every `step`th slab, if the part has a nonzero there."""
        k = self._k
        with k.loop(self.depth * first, self.columns, self.depth * step) as column:
            start, stop = (self._run(column, self._parts[part + n])[0] for n in (0, 1))
            with k.when(stop > start):
                yield column, minimum(self.columns - column, self.depth)

    def runs(self, part: Value, column: Value) -> Iterator[tuple[Value, "Run"]]:
        """Each band's first row, with its segments of each height in the slab at `column`."""
        with self._k.loop(self._parts[part], self._parts[part + 1]) as band:
            bounds, row = self._run(column, band), self.bands[band]
            for n, height in enumerate(self._heights):
                segments = self._segments + bounds[n]
                yield row, Run(segments, bounds[n + 1] - bounds[n], height, self._lengths + row, self._indices)

    def _run(self, column: Value, band: Value) -> Pointer:
        return self._runs + (column // self.depth * self._band_count + band) * len(self._heights)


class Segment(NamedTuple):
    rows: Matrix  # of the band's sums or gradients
    length: Value
    columns: Pointer
    values: Matrix  # (height, length)


class Run(NamedTuple):
    """Segments of one height in one band."""

    segments: Pointer
    size: Value
    height: int
    lengths: Pointer  # of the band's rows
    indices: Pointer

    def each(self, k: Builder, values: Pointer, band: Matrix, width: int) -> Iterator[Segment]:
        """Segments come in no order that a prefetcher could follow, so this asks for what later ones will touch.

        It asks late and for no more than that, since each line that it brings pushes one of the slab out of L1.
        """
        assert isinstance(band.row, int)
        lead = max(_LEAD * k.lanes(band.data.dtype) // (self.height * band.row), 3)
        with k.loop(0, self.size) as n:
            ahead = self._at(n + min(lead, LOOK_AHEAD), values, band)
            for start in (ahead.columns, *(ahead.values.at(r).data for r in range(self.height))):
                start.prefetch(0)
                start.prefetch(ahead.length - 1)
            for r, at in itertools.product(range(self.height), range(0, width, CACHE_LINE // band.data.dtype.itemsize)):
                ahead.rows.at(r).data.prefetch(at)
            yield self._at(n, values, band)

    def _at(self, n: Value, values: Pointer, band: Matrix) -> Segment:
        segment = self.segments[n]
        start, row = segment & 0xFFFFFFFF, segment >> 32 & 0xFFFF
        weights = Matrix(values + start, self.lengths[row].to(torch.int64))
        return Segment(band.at(row), segment >> 48, self.indices + start, weights)
