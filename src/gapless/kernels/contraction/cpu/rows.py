"""Where each edge of a batch has its block of an operand, and the prefetching of later edges' rows."""

from __future__ import annotations

from typing import NamedTuple

from ....jit import CACHE_LINE, Builder, Index, Matrix, Pointer, Value

BATCH = 8  # edges. With more, their rows evict each other from L1, and the kernel is slower


class Stream(NamedTuple):
    """The size of a row of an operand that has one for each edge, and where a block starts in it."""

    size: int
    offset: Index


class Rows(NamedTuple):
    """An edge's block is at `stride` times the edge's entry in `table`, or else times its number."""

    matrix: Matrix
    stride: Index = 0
    table: Pointer | None = None
    is_padded: bool = True  # to whole vectors
    stream: Stream | None = None  # if this code is the one to prefetch it

    def of(self, edge: Index) -> Matrix:
        if isinstance(self.stride, int) and not self.stride:
            return self.matrix
        return self.matrix._replace(data=self.matrix.data + (self.table[edge] if self.table else edge) * self.stride)

    def at(self, channel: Index) -> Rows:
        stream = self.stream and Stream(self.stream.size, self.stream.offset + channel)
        return self._replace(matrix=self.matrix.at(0, channel), stream=stream)


class Prefetcher:
    """Fetches as much of later edges' rows as a loop uses of this batch's, but one whole row after the other.

    In the order of their use, the lines of a batch's rows would alternate, which makes long rows a third slower.
    """

    def __init__(self, k: Builder, rows: Rows, count: Value, channels: int) -> None:
        assert rows.stream
        self._k, self._rows, self._channels, (self._size, self._offset) = k, rows, channels, rows.stream
        done = count * self._offset
        self._edge, self._at = k.variable(done // self._size + BATCH), k.variable(done % self._size)
        self._start = k.variable(self._row())

    def advance(self) -> None:
        at = self._at.get()
        data = self._rows.matrix.data + (self._start + at)
        for line in range(0, self._channels, CACHE_LINE // data.dtype.itemsize):
            data.prefetch(line, level=2)
        self._at.set(at := at + self._channels)
        with self._k.when(at >= self._size):
            self._at.set(at - self._size)
            self._edge.set(self._edge + 1)
            self._start.set(self._row())

    def _row(self) -> Value:
        return self._rows.table[self._edge] * self._rows.stride - self._offset  # type: ignore[index]
