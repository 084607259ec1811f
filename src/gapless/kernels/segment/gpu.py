"""Segments of rows in Triton. A program takes `WIDTH` channels of one segment, `ROWS` rows at a time."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ...jit.gpu import Tile, gpu_kernel, power_of_two, tiles_in, wide
from ..first_run import Draw, guarded
from ..offsets import Offsets, of_lengths
from . import reference

_WIDEST = 128


@triton.jit
def _sweep(offsets: tl.tensor, channels: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Its first row and one past its last, its channels' places in a row of each segment's, and its tile."""
    across = tl.cdiv(channels, WIDTH)
    segment = (tl.program_id(0) // across).to(tl.int64)
    channel = (tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH))[None, :]
    start, stop = tl.load(offsets + segment), tl.load(offsets + segment + 1)
    return start, stop, segment * channels + channel, (stop, tl.arange(0, ROWS)[:, None], channels, channel)


@triton.jit
def _cells(first: tl.tensor, tile: tl.tuple) -> tl.tuple:
    stop, row, channels, channel = tile
    return (first + row) * channels + channel, (first + row < stop) & (channel < channels)


@triton.jit
def _read(data: tl.tensor, first: tl.tensor, tile: tl.tuple, OTHER: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    places, mask = _cells(first, tile)
    return tl.load(data + places, mask, OTHER).to(WIDE)


@triton.jit
def _write(data: tl.tensor, first: tl.tensor, tile: tl.tuple, value: tl.tensor) -> None:
    places, mask = _cells(first, tile)
    tl.store(data + places, value, mask)


@triton.jit
def _largest(x: tl.tensor, start: tl.tensor, tile: tl.tuple, SIGN: tl.constexpr, zeros: tl.tensor) -> tl.tensor:
    """Of `SIGN * x`. NaN wins, as in torch; Triton's own reduction would pass over it."""
    peak = zeros - float("inf")
    for first in range(start, tile[0], zeros.shape[0]):
        peak = tl.maximum(peak, SIGN * _read(x, first, tile, -SIGN * float("inf"), zeros.dtype), tl.PropagateNan.ALL)
    return tl.max(peak, 0, keep_dims=True) + tl.sum(tl.where(peak != peak, peak, 0.0), 0, keep_dims=True)


@gpu_kernel
def segment_sweep(
    x: tl.tensor, grad: tl.tensor, result: tl.tensor, out: tl.tensor, offsets: tl.tensor, channel_stride: tl.int64,
    OP: tl.constexpr, WIDE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each `OP` is one of `reference.SWEEPS`."""
    start, stop, own, tile = _sweep(offsets, channel_stride, ROWS, WIDTH)
    inside, total = tile[3] < channel_stride, tl.zeros((ROWS, WIDTH), WIDE)
    if OP == "sum" or OP == "mean":
        for first in range(start, stop, ROWS):
            total += _read(x, first, tile, 0.0, WIDE)
        summed = tl.sum(total, 0, keep_dims=True)
        tl.store(out + own, summed / (stop - start).to(WIDE) if OP == "mean" else summed, inside)
    elif OP == "max":
        tl.store(out + own, _largest(x, start, tile, 1, total), inside)
    elif OP == "min":
        tl.store(out + own, -_largest(x, start, tile, -1, total), inside)
    elif OP == "spread" or OP == "spread mean":
        share = tl.load(x + own, inside).to(WIDE)
        for first in range(start, stop, ROWS):
            _write(out, first, tile, share / (stop - start).to(WIDE) if OP == "spread mean" else share)
    elif OP == "extreme backward":
        extreme = tl.load(result + own, inside).to(WIDE)
        for first in range(start, stop, ROWS):
            total += (_read(x, first, tile, float("nan"), WIDE) == extreme).to(WIDE)
        share = tl.load(grad + own, inside).to(WIDE) / tl.sum(total, 0, keep_dims=True)
        for first in range(start, stop, ROWS):
            _write(out, first, tile, (_read(x, first, tile, 0.0, WIDE) == extreme).to(WIDE) * share)
    elif OP == "softmax":
        peak = _largest(x, start, tile, 1, total)
        for first in range(start, stop, ROWS):
            total += tl.exp(_read(x, first, tile, -float("inf"), WIDE) - peak)
        inverse = 1 / tl.sum(total, 0, keep_dims=True)
        for first in range(start, stop, ROWS):
            _write(out, first, tile, tl.exp(_read(x, first, tile, 0.0, WIDE) - peak) * inverse)
    elif OP == "softmax backward":
        for first in range(start, stop, ROWS):
            total += _read(grad, first, tile, 0.0, WIDE) * _read(result, first, tile, 0.0, WIDE)
        mean = tl.sum(total, 0, keep_dims=True)
        for first in range(start, stop, ROWS):
            centred = _read(grad, first, tile, 0.0, WIDE) - mean
            _write(out, first, tile, _read(result, first, tile, 0.0, WIDE) * centred)
    else:
        carried = tl.zeros((1, WIDTH), tl.float64)
        for done in range(0, stop - start, ROWS):
            step = done + tile[1]
            places = (stop - 1 - step if OP == "reverse cumsum" else start + step) * channel_stride + tile[3]
            part = tl.load(x + places, inside & (step < stop - start), 0.0).to(WIDE).to(tl.float64)
            tl.store(out + places, (carried + tl.cumsum(part, 0)).to(WIDE), inside & (step < stop - start))
            carried += tl.sum(part, 0, keep_dims=True)


@gpu_kernel
def segment_pad(
    source: tl.tensor, out: tl.tensor, offsets: tl.tensor, length: tl.int64, channel_stride: tl.int64,
    fill: tl.float64, WIDE: tl.constexpr, PADS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A segment is one run of memory in both forms. A program copies `COLUMNS` entries of it, either way."""
    across = tl.cdiv(length * channel_stride, COLUMNS)
    segment, at = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = tl.load(offsets + segment), tl.load(offsets + segment + 1)
    packed, padded = start * channel_stride + at, segment * length * channel_stride + at
    real = at < (stop - start) * channel_stride
    if PADS:
        value = tl.where(real, tl.load(source + packed, real).to(WIDE), tl.full((), fill, WIDE))
        tl.store(out + padded, value, at < length * channel_stride)
    else:
        tl.store(out + packed, tl.load(source + padded, real), real)


def _sample(draw: Draw, op: str, dtype: torch.dtype, width: int) -> tuple[Any, ...]:
    offsets = of_lengths([3, 150, 1])
    x, grad = (draw(dtype, offsets.count if op.startswith("spread") else offsets.total, width) for _ in range(2))
    if op == "extreme backward":
        return (x, grad[:3], reference.reduce(x, offsets.tensor, "max")), op, offsets
    return (x, grad, x.sigmoid()) if op == "softmax backward" else (x, None, None), op, offsets


@guarded(
    "segments",
    reference=lambda inputs, op, offsets: reference.SWEEPS[op](*inputs, offsets.tensor),
    kind=lambda inputs, op, _: (op, inputs[0].dtype, power_of_two(inputs[0].size(1), most=_WIDEST)),
    sample=_sample,
    examples=[
        *((op, torch.float32, 128) for op in reference.SWEEPS),
        ("softmax", torch.bfloat16, 8),
        ("max", torch.float64, 1),
    ],
)
def sweep(inputs: Sequence[Any], op: str, offsets: Offsets) -> torch.Tensor:
    """The inputs are `x`, `grad` and `result`, each `(rows, channels)` or None."""
    x, grad, result = (None if tensor is None else tensor.contiguous() for tensor in inputs)
    channels = inputs[0].size(1)
    out = inputs[0].new_empty((offsets.count if op in reference.EMPTY else offsets.total, channels))
    width = power_of_two(channels, most=_WIDEST)
    segment_sweep.launch(
        [Tile(1024 // width), Tile(128 // width, warps=1)],  # for long segments, and for short ones
        16 * offsets.total * channels,
        lambda _: offsets.count * tiles_in(channels, width) * bool(out.numel()),
        x=x,
        grad=grad,
        result=result,
        out=out,
        offsets=offsets.on(out.device),
        channel_stride=channels,
        OP=op,
        WIDE=wide(out.dtype),
        WIDTH=width,
    )
    return out


def _sample_move(draw: Draw, dtype: torch.dtype, pads: bool) -> tuple[Any, ...]:
    return draw(dtype, *((43,) if pads else (3, 41)), 48), of_lengths([3, 0, 40]), 41, 2.0


@guarded(
    "padding",
    reference=lambda source, offsets, length, fill: reference.move(source, offsets.tensor, length, fill),
    kind=lambda source, *_: (source.dtype, source.dim() == 2),
    sample=_sample_move,
    examples=[(torch.bfloat16, True), (torch.float32, False)],
)
def move(source: torch.Tensor, offsets: Offsets, length: int, fill: float) -> torch.Tensor:
    """`(total, channels)` to `(segments, length, channels)`, or back."""
    pads, channels = source.dim() == 2, source.size(-1)
    out = source.new_empty((offsets.count, length, channels) if pads else (offsets.total, channels))
    segment_pad.launch(
        [Tile(columns=1024)],
        out.numel(),
        lambda tile: offsets.count * tiles_in(length * channels, tile.columns),
        source=source.contiguous(),
        out=out,
        offsets=offsets.on(out.device),
        length=length,
        channel_stride=channels,
        fill=fill,
        WIDE=wide(out.dtype),
        PADS=pads,
    )
    return out
