"""A sparse matrix times a few tokens. The values are streamed once, in order, past all of the activations."""

from collections.abc import Iterator

import torch

from ....dtypes import compute_dtype
from ....jit import Builder, Index, Matrix, Pointer, Value, join, kernel, routine, where
from ....jit.tiles import new_tile
from ...epilogue import Epilogue
from ...linear.cpu.finish import Finish
from ..plan import BAND_ROWS
from .panels import Rows, Tokens
from .product import add_columns, bias_of

_AHEAD = 512  # nonzeros: the loop has so many loads that the hardware prefetcher falls behind


class _Groups:
    """Declares a plan's arguments. A task is a band."""

    def __init__(self, k: Builder, dtype: torch.dtype, index: torch.dtype, heights: tuple[int, ...]) -> None:
        self._k, self._heights = k, heights
        self._offsets, self._indices = k.pointer("offsets", torch.int32), k.pointer("indices", index)
        self._bands, self._height_at = k.pointer("bands", torch.int64), k.pointer("height_at", torch.uint8)
        self._values, self.bias = k.pointer("values", dtype), k.pointer("bias", dtype)

    def rows(self, band: Value) -> tuple[Value, Value]:
        return self._bands[band], self._bands[band + 1] - self._bands[band]

    def each(self, band: Value) -> Iterator[tuple[Value, int, Value, Pointer, Matrix]]:
        """Each group's first row, its height, its length, its columns, and its `(height, length)` values."""
        k = self._k
        with k.loop(self._bands[band], self._bands[band + 1]) as row:
            start = self._offsets[row].to(torch.int64)
            length = self._offsets[row + 1].to(torch.int64) - start
            for height in self._heights:
                with k.when(self._height_at[row].equals(height)):
                    yield row, height, length, self._indices + start, Matrix(self._values + start, length)


@kernel
def sparse_product_of_one(
    k: Builder, dtype: torch.dtype, index: torch.dtype, heights: tuple[int, ...], width: int, epilogue: Epilogue
) -> None:
    """Nonzeros lie along the lanes. Columns come in runs of `width`, each of which is one load of activations."""
    groups, lanes = _Groups(k, dtype, index, heights), min(k.lanes(dtype), 8)  # more would lengthen a row's tail
    x, out = k.pointer("x", compute_dtype(dtype)), k.pointer("out", dtype)
    sums, finish = k.scratch(compute_dtype(dtype), BAND_ROWS), Finish.declare(k, epilogue, dtype)

    def features(columns: Pointer) -> Value:
        """Scalar loads and inserts: no slower than the gather instruction anywhere, and faster on AMD."""
        return join([x.load(columns[n].to(torch.int64), lanes=width) for n in range(0, lanes, width)])

    with k.tasks() as band:
        first, rows = groups.rows(band)
        for row, height, length, columns, weights in groups.each(band):
            totals = [k.variable(k.value(0, x.dtype, lanes)) for _ in range(height)]
            for at, count in k.strips(length, lanes):
                found = features(columns + at)  # past a row's end are the next row's columns, which are in range
                found = found if count is None else where(k.first_lanes(count, lanes), found, 0)
                if height == 1:
                    columns.prefetch(at + _AHEAD)
                    weights.data.prefetch(at + _AHEAD)
                for r, total in enumerate(totals):
                    total.fma(weights.at(r).data.load(at, count, lanes), found)
            for r, total in enumerate(totals):
                sums[row - first + r] = total.get().reduce(Value.__add__) + bias_of(k, groups.bias, row + r)
        for at, count in k.strips(rows, lanes):
            out.store(
                first + at, finish.combine(finish.activate(sums.load(at, count, lanes)), first + at, count), count
            )


@kernel
def sparse_product_of_few(
    k: Builder,
    dtype: torch.dtype,
    index: torch.dtype,
    heights: tuple[int, ...],
    vectors: int,
    most_columns: int,
    epilogue: Epilogue,
) -> None:
    """Tokens lie along the lanes of `vectors` vectors. Each thread first transposes them all for itself."""
    groups, width = _Groups(k, dtype, index, heights), vectors * k.lanes(dtype)
    tokens = Tokens(0, 0, k.integer("tokens"))
    x, out = Rows(k, "x", dtype, tokens.size), Rows(k, "out", dtype, tokens.size)
    panel, sums = new_tile(k, dtype, most_columns, width), new_tile(k, dtype, BAND_ROWS, width)
    finish = Finish.declare(k, epilogue, dtype)
    x.load(panel, tokens, 0, k.integer("columns"))
    with k.tasks() as band:
        first, rows = groups.rows(band)
        for row, height, length, columns, weights in groups.each(band):
            _multiply(k, sums.at(row - first), height, length, columns, weights, panel, groups.bias, row)
        out.store(sums, tokens, first, rows, finish)


@routine
def _multiply(
    k: Builder,
    sums: Matrix,
    height: int,
    length: Value,
    columns: Pointer,
    weights: Matrix,
    panel: Matrix,
    bias: Pointer,
    row: Value,
) -> None:
    """Consecutive nonzeros go to different sets of sums, so that no FMA waits for the one before."""
    assert isinstance(panel.row, int)
    dtype = weights.data.dtype
    strip = range(0, panel.row, k.lanes(dtype))
    chains = min(max(8 // (height * len(strip)), 1), 4)
    sets = [[[k.variable(k.vector(0, dtype)) for _ in strip] for _ in range(height)] for _ in range(chains)]

    def add(chain: int, i: Index) -> None:
        add_columns(k, sets[chain], [panel.at(columns[i].to(torch.int64)).data], strip, weights.at(0, i))

    with k.loop(0, length - length % chains, chains) as i:
        for chain in range(chains):
            add(chain, i + chain)
    with k.loop(length - length % chains, length) as i:
        add(0, i)
    for r in range(height):
        start = bias_of(k, bias, row + r)
        for n, at in enumerate(strip):
            sums.at(r).data.store(at, sum((totals[r][n] for totals in sets), start))
