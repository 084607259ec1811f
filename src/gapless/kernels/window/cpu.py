"""Gathers windows, and sums them back. Both walk their own result's rows, so no two threads write one."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...jit import Builder, Index, Value, kernel
from ..offsets import Integers, host_tensor, running_sum, spans
from .plan import Geometry

_ROWS_PER_TASK = 128
_FEW = 4  # so few channels, as in an image's colours, are copied one by one: masked stores are slow
_SETTINGS = ("size", "stride", "padding", "dilation")


@kernel
def window_gather(k: Builder, dtype: torch.dtype, axes: int, few: int | None, adjoint: bool) -> None:
    """A task is some consecutive rows of one item: windows, or with `adjoint`, cells."""
    source, out, table = k.pointer("source", dtype), k.pointer("out", dtype), k.pointer("table", torch.int64)
    channels: Index = few or k.integer("channels")
    taps, fill = k.integer("taps"), k.real("fill", dtype)
    settings = [[k.integer(f"{name}{axis}") for name in _SETTINGS] for axis in range(axes)]
    lanes = 1 if few else k.lanes(dtype)

    def each_tap(at: list[Value], limits: list[Value], axis: int, tap: Any, row: Any, inside: Any) -> Iterator[Any]:
        """Each tap's number, the row that it reads within the item, and whether that exists."""
        if axis == axes:
            yield tap, row, inside
            return
        size, stride, padding, dilation = settings[axis]
        with k.loop(0, size) as t:
            place = at[axis] * stride - padding + t * dilation
            if adjoint:
                reach = at[axis] + padding - t * dilation
                place, inside = reach // stride, inside & (reach % stride).equals(0)
            inside = inside & (place >= 0) & (place < limits[axis])
            yield from each_tap(at, limits, axis + 1, tap * size + t, row * limits[axis] + place, inside)

    def cover(start: Any, value: Any) -> None:
        for j, count in k.strips(channels, lanes):
            out.store(start + j, value(j, count), count)

    with k.tasks() as task:
        first, last, shift, start, *sizes = (table[task * (4 + 2 * axes) + field] for field in range(4 + 2 * axes))
        with k.loop(first, last) as own:
            at: list[Value] = []
            rest = own
            for size in reversed(sizes[1:axes]):
                at, rest = [rest % size, *at], rest // size
            if adjoint:
                cover((own + shift) * channels, lambda j, count: k.value(0, fill.dtype, lanes))
            for tap, row, inside in each_tap([rest, *at], sizes[axes:], 0, 0, 0, k.value(1, torch.bool)):
                to = ((own + shift) if adjoint else (own + shift) * taps + tap) * channels
                read = source + ((start + row) * taps + tap if adjoint else start + row) * channels

                def gathered(j: Index, count: Index | None, read: Any = read, to: Any = to) -> Value:
                    found = read.load(j, count, lanes)
                    return found + out.load(to + j, count, lanes) if adjoint else found

                with k.when(inside):
                    cover(to, gathered)
                if not adjoint:
                    with k.when(~inside):
                        cover(to, lambda j, count: fill.broadcast(lanes))


def run(source: torch.Tensor, out: torch.Tensor, geometry: Geometry, first: int, fill: float, adjoint: bool) -> None:
    """Fills `out` with the result's rows from `first` on."""
    own, other = (x.numpy() for x in (geometry[:2] if adjoint else geometry[1::-1]))
    starts: Integers = running_sum(own.prod(axis=1))
    low, high = (np.clip(bound - starts[:-1], 0, np.diff(starts)) for bound in (first, first + len(out)))
    item, part = spans(-((low - high) // _ROWS_PER_TASK))
    begin = low[item] + part * _ROWS_PER_TASK
    columns = (begin, np.minimum(begin + _ROWS_PER_TASK, high[item]), starts[item] - first)
    table = np.column_stack((*columns, running_sum(other.prod(axis=1))[item], own[item], other[item]))
    channels = out.size(-1)
    settings = {f"{name}{axis}": n for name in _SETTINGS for axis, n in enumerate(getattr(geometry, name))}
    window_gather(out.dtype, own.shape[1], channels if 0 < channels <= _FEW else None, adjoint).launch(
        len(table),
        max(source.numel(), out.numel()),
        source=source.contiguous(),
        out=out,
        table=host_tensor(table),
        channels=channels,
        taps=geometry.taps,
        fill=fill,
        **settings,
    )
