"""The matrix products of paths whose weights mix channels. The weights are read where they are.

Such a path is `target . (inner @ matrix)`, where `inner` is the product of its other factors. `pull` computes
`target @ matrix.T`, which then stands in for both as a factor of a channel-wise path. `push` takes that path's
derivative by the stand-in, and computes the derivatives by the target and by the matrix from it.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ....jit import Builder, Index, Matrix, Pointer, Value, round_up, routine
from ....jit.tiles import load_tile, new_tile
from ..plan import Path
from .immediates import Use
from .schedule import inner_wanted

_SUMS = 8  # that keep two FMA units of four cycles busy


class Unpadded(enum.Enum):
    """Which matrix of `c = a @ b` has rows that may end inside a vector."""

    NEITHER = enum.auto()
    B = enum.auto()
    C = enum.auto()


class Batch(NamedTuple):
    """Samples that share a matrix, and the distances between their targets' values and results."""

    size: Value
    source: Index
    result: Index


class Mixer:
    """`pull` and `push` work on one sample's components, or as one GEMM for each component on a whole batch."""

    def __init__(self, k: Builder, dtype: torch.dtype, paths: Sequence[Path], batch: int) -> None:
        self._k, self._lanes = k, k.lanes(dtype)
        mixing = [path for path in paths if path.mixed]
        size = batch * max(map(self._size, mixing), default=0)
        self._pulled, self._pushed = k.scratch(dtype, size), k.scratch(dtype, size)
        rows = max((path.mixed for path in mixing), default=0)
        columns = max((path.channels for path in mixing), default=0)
        self._transposed = new_tile(k, dtype, rows, columns).data

    def stand_in(self, path: Path, sample: Index) -> Use:
        """The factor in scratch memory that replaces the matrix and the target."""
        *inner, pushes = inner_wanted(path)
        pulled, pushed = (self._tile(path, data + sample * self._size(path)) for data in (self._pulled, self._pushed))
        dim = path.factors[-1].block.dim
        return Use(pulled if any(inner) else None, pushed if pushes else None, dim, True, False, len(inner))

    def transpose(self, path: Path, matrix: Use) -> None:
        """Copies the transposed matrix into scratch memory, if `pull` needs it."""
        if any(inner_wanted(path)[:-1]) and matrix.source:
            weights = Matrix(matrix.source.data, path.factors[-2].block.channel)
            load_tile(self._k, self._tile(path, self._transposed), weights.T, path.mixed, path.channels)

    def pull(self, path: Path, target: Use, batch: Batch | None) -> None:
        if (pulled := self.stand_in(path, 0).source) and target.source:
            transposed = self._tile(path, self._transposed)
            for ours, theirs, rows in self._rows(path, pulled, target.source, batch and batch.source, batch):
                _mix(self._k, ours, theirs, transposed, rows, path.mixed, path.channels, False, Unpadded.NEITHER)

    def push(self, path: Path, matrix: Use, target: Use, batch: Batch | None) -> None:
        pushed, stride = self._tile(path, self._pushed), path.factors[-2].block.channel
        if target.result and matrix.source:
            weights = Matrix(matrix.source.data, stride)
            for ours, theirs, rows in self._rows(path, pushed, target.result, batch and batch.result, batch):
                _mix(self._k, theirs, ours, weights, rows, path.channels, path.mixed, target.add, Unpadded.B)
        if matrix.result and target.source:
            gradient = Matrix(matrix.result.data, stride)
            for ours, theirs, rows in self._rows(path, pushed, target.source, batch and batch.source, batch):
                _mix(self._k, gradient, ours.T, theirs, path.channels, rows, path.mixed, matrix.add, Unpadded.C)

    def _rows(
        self, path: Path, ours: Matrix, theirs: Matrix, stride: Index | None, batch: Batch | None
    ) -> Iterator[tuple[Matrix, Matrix, Index]]:
        """For each product: its rows in scratch memory, those in the target, and how many there are."""
        dim = path.factors[-1].block.dim
        if batch is None or stride is None:
            yield ours, theirs, dim
        else:
            with self._k.loop(0, dim) as c:
                yield Matrix(ours.at(c).data, self._size(path)), Matrix(theirs.at(c).data, stride), batch.size

    def _tile(self, path: Path, data: Pointer) -> Matrix:
        return Matrix(data, round_up(path.channels, self._lanes))

    def _size(self, path: Path) -> int:
        return path.factors[-1].block.dim * round_up(path.channels, self._lanes)


@routine
def _mix(
    k: Builder, c: Matrix, a: Matrix, b: Matrix, rows: Index, depth: Index, columns: int, add: bool, unpadded: Unpadded
) -> None:
    """`c = a @ b`, or `+=`."""
    lanes, spare = k.lanes(c.data.dtype), k.target.registers - 2
    if isinstance(rows, int) and rows < spare // 2:
        height = rows
    else:
        vectors = min(-(-columns // lanes), k.target.registers // 8)
        height = next(n for n in (8, 6, 4) if (n + 1) * vectors <= spare)
    for j, size in k.pieces(columns, min(spare // (height + 1), _SUMS) * lanes):
        strip = [(at, size - at if size - at < lanes else None) for at in range(0, size, lanes)]
        for i, count in k.pieces(rows, height, rest_singly=True):
            _tile(k, c.at(i, j), a.at(i), b.at(0, j), count, depth, strip, add, unpadded)


def _tile(
    k: Builder,
    c: Matrix,
    a: Matrix,
    b: Matrix,
    rows: int,
    depth: Index,
    strip: list[tuple[int, int | None]],
    add: bool,
    unpadded: Unpadded,
) -> None:
    """Multiplies one register tile. `strip` has the start of each of its vectors, and the lanes in use or None for all.

    A small tile keeps several sets of sums, so that no FMA waits for the one before.
    """
    dtype, chains = c.data.dtype, max(min(_SUMS // (rows * len(strip)), depth // 4 if isinstance(depth, int) else 2), 1)
    whole_vectors = [(at, None) for at, _ in strip]
    of_b = strip if unpadded is Unpadded.B else whole_vectors
    of_c = strip if unpadded is Unpadded.C else whole_vectors
    sets = [
        [
            [k.variable(c.at(i).data.load(*at) if add and not chain else k.vector(0, dtype)) for at in of_c]
            for i in range(rows)
        ]
        for chain in range(chains)
    ]
    for first, count in k.pieces(depth, chains, rest_singly=True):
        for chain in range(count):
            left, right = a.at(0, first + chain), [b.at(first + chain).data.load(*at) for at in of_b]
            for i, line in enumerate(sets[chain]):
                scalar = k.vector(left.at(i).data[0], dtype)
                for total, vector in zip(line, right, strict=True):
                    total.fma(scalar, vector)
    for i in range(rows):
        for n, (at, lanes) in enumerate(of_c):
            c.at(i).data.store(at, sum((sums[i][n] for sums in sets[1:]), sets[0][i][n].get()), lanes)
