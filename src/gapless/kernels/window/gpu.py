"""Sliding windows in Triton. A program owns `ROWS` rows of the result, and finds the rows that their taps read."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from ...jit.gpu import GpuKernel, Tile, gpu_kernel, power_of_two, tiles_in, wide
from ..devices import on_device, queue_of
from ..first_run import Draw, guarded
from . import reference
from .plan import Geometry


@triton.jit
def _source(
    row: tl.tensor, live: tl.tensor, tap: tl.tensor, plan: tl.tuple, AXES: tl.constexpr, ADJOINT: tl.constexpr
) -> tl.tuple:
    """The row that a tap of each `row` reads, and whether that exists. With `ADJOINT`, rows are cells, not windows."""
    items, table, settings = plan
    fields = table + tl.load(items + row, live, 0) * (2 + 2 * AXES)
    rest, read, step, inside = row - tl.load(fields), tl.load(fields + 1), 1, live
    for back in tl.static_range(AXES):
        axis = AXES - 1 - back
        size, stride = tl.load(settings + axis), tl.load(settings + AXES + axis)
        padding, reach = tl.load(settings + 2 * AXES + axis), tap % size * tl.load(settings + 3 * AXES + axis)
        own, limit = tl.maximum(tl.load(fields + 2 + axis), 1), tl.load(fields + 2 + AXES + axis)
        if ADJOINT:
            shifted = rest % own + padding - reach
            place, inside = shifted // stride, inside & (shifted >= 0) & (shifted % stride == 0)
        else:
            place = rest % own * stride - padding + reach
        inside &= (place >= 0) & (place < limit)
        read, step, rest, tap = read + place * step, step * limit, rest // own, tap // size
    return read, inside


@triton.jit
def _block(width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    across = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return row[:, None], (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]


@gpu_kernel
def window_gather(
    source: tl.tensor, out: tl.tensor, items: tl.tensor, table: tl.tensor, settings: tl.tensor, first: tl.int64,
    rows: tl.int64, taps: tl.int64, channel_stride: tl.int64, fill: tl.float64, AXES: tl.constexpr,
    ADJOINT: tl.constexpr, WIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Unfolds, or with `ADJOINT` folds."""
    row, channel = _block(channel_stride, ROWS, COLUMNS)
    own, total = (row < rows) & (channel < channel_stride), tl.zeros((ROWS, COLUMNS), WIDE)
    for tap in range(taps):
        read, inside = _source(first + row, row < rows, tap, (items, table, settings), AXES, ADJOINT)
        if ADJOINT:
            total += tl.load(source + (read * taps + tap) * channel_stride + channel, own & inside, 0.0).to(WIDE)
        else:
            value = tl.load(source + read * channel_stride + channel, own & inside).to(WIDE)
            value = tl.where(inside, value, tl.full((), fill, WIDE))
            tl.store(out + (row * taps + tap) * channel_stride + channel, value, own)
    if ADJOINT:
        tl.store(out + row * channel_stride + channel, total, own)


@gpu_kernel
def window_convolve(
    source: tl.tensor, weight: tl.tensor, out: tl.tensor, items: tl.tensor, table: tl.tensor, settings: tl.tensor,
    rows: tl.int64, taps: tl.int64, channel_stride: tl.int64, output_stride: tl.int64, AXES: tl.constexpr,
    WIDE: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A matrix product that gathers its left operand, so the windows never reach memory."""
    row, output = _block(output_stride, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), WIDE)
    for tap in range(taps):
        read, inside = _source(row, row < rows, tap, (items, table, settings), AXES, False)
        for start in range(0, channel_stride, DEPTH):
            k = start + tl.arange(0, DEPTH)
            x = tl.load(source + read * channel_stride + k[None, :], inside & (k[None, :] < channel_stride), 0.0)
            there = (output < output_stride) & (k[:, None] < channel_stride)
            w = tl.load(weight + (output * taps + tap) * channel_stride + k[:, None], there, 0.0)
            total = tl.dot(x, w, total, input_precision=PRECISION, out_dtype=WIDE)
    tl.store(out + row * output_stride + output, total, (row < rows) & (output < output_stride))


class _Shared:
    """A geometry that equals any other with the same sizes and settings, as those of a network's layers do."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self._key = (*(x.numpy().tobytes() for x in geometry[:2]), *map(tuple, geometry[2:6]))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Shared) and self._key == other._key


@functools.lru_cache(maxsize=32)
def _plan(shared: _Shared, adjoint: bool, device: torch.device, _: Hashable) -> dict[str, torch.Tensor]:
    geometry = shared.geometry
    items, table = geometry.tables(range(geometry.total_cells if adjoint else geometry.total_windows), adjoint)
    arrays: tuple[Any, ...] = items.astype(np.int32), table, np.array(geometry[2:6], dtype=np.int64)
    return {name: on_device(x, device) for name, x in zip(("items", "table", "settings"), arrays, strict=True)}


def _launch(
    kernel: GpuKernel, tiles: list[Tile], source: torch.Tensor, out: torch.Tensor, geometry: Geometry, **rest: Any
) -> torch.Tensor:
    kernel.launch(
        tiles,
        out.numel() * geometry.taps * source.size(-1),
        lambda tile: tiles_in(len(out), tile.rows) * tiles_in(out.size(-1), tile.columns),
        source=source.contiguous(),
        out=out,
        rows=len(out),
        taps=geometry.taps,
        channel_stride=source.size(-1),
        AXES=len(geometry.size),
        WIDE=wide(out.dtype),
        **_plan(_Shared(geometry), rest.get("ADJOINT", False), out.device, queue_of(out.device)) | rest,
    )
    return out


def _width(x: torch.Tensor) -> int:
    return power_of_two(x.size(-1), most=64)


def _gather(source: torch.Tensor, out: torch.Tensor, geometry: Geometry, first: int, fill: float) -> torch.Tensor:
    tile = Tile(min(1024 // _width(out), 128), _width(out))
    return _launch(window_gather, [tile], source, out, geometry, first=first, fill=fill, ADJOINT=out.dim() == 2)


def _geometry(axes: int) -> Geometry:
    cells = torch.tensor([[5, 3, 4, 2][:axes], [2, 6, 3, 3][:axes]], device="cpu")
    windows = (cells - 1) // 2 + 1
    totals = int(cells.prod(1).sum()), int(windows.prod(1).sum())
    return Geometry(cells, windows, [3] * axes, [2] * axes, [1] * axes, [1] * axes, *totals)


def _kind(x: torch.Tensor, geometry: Geometry, *_: Any) -> tuple[torch.dtype, int, int]:
    return x.dtype, len(geometry.size), _width(x)


def _sample_unfold(draw: Draw, dtype: torch.dtype, axes: int, width: int) -> tuple[Any, ...]:
    geometry = _geometry(axes)
    return draw(dtype, geometry.total_cells, width), geometry, 2.0, 1, geometry.total_windows


def _sample_fold(draw: Draw, dtype: torch.dtype, axes: int, width: int) -> tuple[Any, ...]:
    geometry = _geometry(axes)
    return draw(dtype, geometry.total_windows, geometry.taps, width), geometry


def _sample_convolve(draw: Draw, dtype: torch.dtype, axes: int) -> tuple[Any, ...]:
    geometry = _geometry(axes)
    return draw(dtype, geometry.total_cells, 48), geometry, draw(dtype, 80, geometry.taps, 48)


@guarded("windows", reference=reference.unfold, kind=_kind, sample=_sample_unfold, examples=[(torch.float16, 1, 64)])
def unfold(values: torch.Tensor, geometry: Geometry, fill: float, first: int, last: int) -> torch.Tensor:
    return _gather(values, values.new_empty((last - first, geometry.taps, values.size(1))), geometry, first, fill)


@guarded("folding windows", reference=reference.fold, kind=_kind, sample=_sample_fold, examples=[(torch.float32, 3, 4)])
def fold(taps: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    return _gather(taps, taps.new_empty((geometry.total_cells, taps.size(2))), geometry, 0, 0.0)


@guarded(
    "ragged convolutions",
    reference=lambda x, at, weight: reference.unfold(x, at, 0, 0, at.total_windows).flatten(1) @ weight.flatten(1).T,
    kind=lambda *arguments: _kind(*arguments)[:2],
    sample=_sample_convolve,
    examples=[(torch.float32, 2), (torch.bfloat16, 1)],
    work=lambda x, at, weight: at.total_windows * weight.numel(),
)
def convolve(values: torch.Tensor, geometry: Geometry, weight: torch.Tensor) -> torch.Tensor:
    """`weight` is `(outputs, taps, channels)`."""
    out, depth = values.new_empty((geometry.total_windows, len(weight))), max(64 // values.element_size(), 16)
    tiles = [Tile(64, 64, depth), Tile(128, 64, depth, warps=8, stages=3)]
    return _launch(window_convolve, tiles, values, out, geometry, weight=weight.contiguous(), output_stride=len(weight))
