"""Moves activations between a tensor and a *panel*: scratch memory with a row for each feature, tokens along the lanes.

A kernel declares a tensor as `Rows` or as `Planes`, and is otherwise the same for a linear layer and a convolution.
"""

from typing import NamedTuple

import torch

from ....jit import CACHE_LINE, PAIR, Builder, Index, Matrix, Pointer, Value, maximum, minimum, routine, where
from ....jit.tiles import transpose
from ...linear.cpu.finish import Finish

_SCATTERED = -(2**31)  # marks a vector whose lanes read cells that are not consecutive


class Tokens(NamedTuple):
    """The tokens of one panel: `size` of them in one image, from `first` on. A linear layer's input is one image."""

    image: Index
    first: Index
    size: Value


class Rows:
    """A tensor of `(images * tokens, features)`. If it is `paired`, its features and its stride count bf16 pairs."""

    def __init__(self, k: Builder, name: str, dtype: torch.dtype, tokens: Value, paired: bool = False) -> None:
        self._k, self._tokens = k, tokens
        self._matrix = Matrix(k.pointer(name, dtype).view(PAIR if paired else dtype), k.integer(f"{name}_stride"))

    def prepare(self, tokens: Tokens) -> None:
        """Rows need no table of places."""

    def load(self, panel: Matrix, tokens: Tokens, feature: Index, features: Value) -> None:
        """Fills whole vectors. Lanes past the last token hold zero."""
        _load_rows(self._k, panel, self._at(tokens, feature), tokens.size, features)

    def store(self, panel: Matrix, tokens: Tokens, feature: Index, features: Value, finish: Finish) -> None:
        finish = finish.at(self._tokens * tokens.image + tokens.first, feature)
        _store_rows(self._k, self._at(tokens, feature), panel, tokens.size, features, finish)

    def _at(self, tokens: Tokens, feature: Index) -> Matrix:
        return self._matrix.at(self._tokens * tokens.image + tokens.first, feature)


@routine
def _load_rows(k: Builder, panel: Matrix, source: Matrix, tokens: Value, features: Value) -> None:
    lanes = k.lanes(panel.data.dtype)
    with k.loop(0, tokens, lanes) as token:
        starts = [source.at(minimum(token + n, tokens - 1)).data for n in range(lanes)]
        for at, count in k.strips(features, lanes):
            for start in starts:
                start.prefetch(at + features, level=2)  # the next slab: no prefetcher follows so many short streams
            for n, row in enumerate(transpose([start.load(at, count) for start in starts])):
                panel.at(at + n).data.store(token, row)
    with k.when((tokens % lanes).differs(0)), k.loop(0, features) as feature:
        last = panel.at(feature, tokens - tokens % lanes).data
        last.store(0, where(k.first_lanes(tokens % lanes, lanes), last.load(), 0))


@routine
def _store_rows(k: Builder, out: Matrix, panel: Matrix, tokens: Value, features: Value, finish: Finish) -> None:
    lanes = k.lanes(panel.data.dtype)
    if finish.epilogue.activation:
        with k.loop(0, features) as row, k.loop(0, tokens, lanes, unroll=2) as token:
            cell = panel.at(row, token).data
            cell.store(0, finish.activate(cell.load()))
    with k.loop(0, tokens, lanes) as token:
        numbers = [minimum(token + n, tokens - 1) for n in range(lanes)]
        starts = [(out.at(number).data, finish.at(number)) for number in numbers]
        for at, count in k.strips(features, lanes):
            rows = transpose([panel.at(at + n).data.load(token) for n in range(lanes)])
            # Last to first: a token past the end is sent to the last row, and then overwritten.
            for (start, rest), row in reversed(list(zip(starts, rows, strict=True))):
                start.store(at, rest.combine(row, at, count), count)


class Planes:
    """A tensor of `(images, channels, tokens)`."""

    def __init__(self, k: Builder, name: str, dtype: torch.dtype, tokens: Value) -> None:
        self._k, self._image_stride = k, k.integer(f"{name}_stride")
        self._matrix = Matrix(k.pointer(name, dtype), tokens)

    def prepare(self, tokens: Tokens) -> None:
        """Planes need no table of places."""

    def load(self, panel: Matrix, tokens: Tokens, feature: Index, features: Value) -> None:
        _load_planes(self._k, panel, self._at(tokens, feature), tokens.size, features)

    def store(self, panel: Matrix, tokens: Tokens, feature: Index, features: Value, finish: Finish) -> None:
        assert finish.epilogue == (finish.epilogue.activation, False, False, None)
        _store_planes(self._k, self._at(tokens, feature), panel, tokens.size, features, finish)

    def _at(self, tokens: Tokens, feature: Index) -> Matrix:
        return Matrix(self._matrix.data + self._image_stride * tokens.image, self._matrix.row).at(feature, tokens.first)


def _prefetch_row(k: Builder, row: Pointer, panel: Matrix) -> None:
    assert isinstance(panel.row, int)
    for at in range(0, panel.row + 1, CACHE_LINE // row.dtype.itemsize):
        row.prefetch(at)


@routine
def _load_planes(k: Builder, panel: Matrix, source: Matrix, tokens: Value, features: Value) -> None:
    with k.loop(0, features) as feature:
        _prefetch_row(k, source.at(feature + 8).data, panel)
        for at, count in k.strips(tokens, k.lanes(panel.data.dtype)):
            panel.at(feature).data.store(at, source.at(feature).data.load(at, count))


@routine
def _store_planes(k: Builder, out: Matrix, panel: Matrix, tokens: Value, features: Value, finish: Finish) -> None:
    lanes = k.lanes(panel.data.dtype)
    with k.loop(0, features) as feature:
        row, target = panel.at(feature).data, out.at(feature).data
        _prefetch_row(k, out.at(feature + 8).data, panel)
        with k.when(tokens < lanes):
            target.store(0, finish.activate(row.load()), tokens)
        with k.when(tokens >= lanes), k.loop(0, tokens, lanes) as token:
            at = minimum(token, tokens - lanes)  # the last vector overlaps the one before: masked stores are slow
            target.store(at, finish.activate(row.load(at)))


class Windows:
    """A tensor of `(images, channels, height, width)`, read as a token for each window and a feature for each
    (channel, tap). With `adjoint`, the tensor has a cell for each window, and a token is a cell that they cover."""

    def __init__(
        self, k: Builder, name: str, dtype: torch.dtype, size: tuple[int, int], adjoint: bool, width: int
    ) -> None:
        self._k, self._size, self._adjoint, self._lanes = k, size, adjoint, k.lanes(dtype)
        self._data, self._image_stride = k.pointer(name, dtype), k.integer(f"{name}_stride")
        self._axes = [[k.integer(f"{n}{axis}") for n in ("cells", "stride", "padding", "dilation")] for axis in (0, 1)]
        self._across = k.integer("across")
        self._places = Matrix(k.scratch(torch.int32, size[0] * size[1] * width), width)
        self._starts = k.scratch(torch.int32, size[0] * size[1] * width // self._lanes)

    def prepare(self, tokens: Tokens) -> None:
        """Finds the cell that each tap of each token reads, or -1, and which vectors can be plain masked loads."""
        k, lanes = self._k, self._lanes
        axes, across = [[n.to(torch.int32) for n in axis] for axis in self._axes], self._across.to(torch.int32)
        with k.loop(0, tokens.size, lanes) as token:
            numbers = k.iota(lanes) + (token + tokens.first).to(torch.int32)
            position = numbers // across, numbers % across
            with k.loop(0, self._size[0] * self._size[1]) as tap:
                inside, place = k.first_lanes(tokens.size - token, lanes), k.value(0, torch.int32, lanes)
                steps = (tap // self._size[1]).to(torch.int32), (tap % self._size[1]).to(torch.int32)
                for at, step, (cells, stride, padding, dilation) in zip(position, steps, axes, strict=True):
                    cell = at * stride - padding + step * dilation
                    if self._adjoint:
                        reach = at + padding - step * dilation
                        cell = (reach.to(torch.float64) / stride.to(torch.float64)).to(
                            torch.int32
                        )  # exact, and a vector
                        inside &= (cell * stride).equals(reach)
                    inside, place = inside & (cell >= 0) & (cell < cells), place * cells + cell
                start = where(inside, place - k.iota(lanes), -lanes).reduce(maximum)
                strays = (inside & (place - k.iota(lanes)).differs(start)).to(torch.int32).reduce(maximum)
                self._places.at(tap).data.store(token, where(inside, place, -1))
                self._starts[(tap * self._places.row + token) // lanes] = where(strays > 0, _SCATTERED, start)

    def load(self, panel: Matrix, tokens: Tokens, feature: Index, features: Value) -> None:
        planes = Matrix(self._data + self._image_stride * tokens.image, self._axes[0][0] * self._axes[1][0])
        taps, first = self._size[0] * self._size[1], self._k.value(feature, torch.int64)
        _load_windows(self._k, panel, planes, self._places, self._starts, taps, tokens.size, first, features)


@routine
def _load_windows(
    k: Builder,
    panel: Matrix,
    planes: Matrix,
    places: Matrix,
    starts: Pointer,
    taps: int,
    tokens: Value,
    first: Value,
    features: Value,
) -> None:
    """The channels are innermost, so that a vector's places and mask stay in registers."""
    lanes = k.lanes(panel.data.dtype)
    with k.loop(first, first + minimum(features, taps)) as feature, k.loop(0, tokens, lanes) as token:
        tap, channels = feature % taps, (first + features - feature + taps - 1) // taps
        cells, start = places.at(tap).data.load(token, lanes=lanes), starts[(tap * places.row + token) // lanes]
        source, target = planes.at(feature // taps), Matrix(panel.at(feature - first, token).data, panel.row * taps)
        with k.when(start.differs(_SCATTERED)), k.loop(0, channels, unroll=2) as n:
            target.at(n).data.store(0, source.at(n).data.load_where(start.to(torch.int64), cells >= 0))
        with k.when(start.equals(_SCATTERED)), k.loop(0, channels) as n:
            gathered = source.at(n).data.gather(maximum(cells, 0), k.value(1, torch.bool, lanes))
            target.at(n).data.store(0, where(cells >= 0, gathered, 0))
