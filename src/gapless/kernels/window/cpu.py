"""Gathers windows, sums them back, and convolves. Each walks its own result's rows, so no two threads write one."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ...dtypes import compute_dtype
from ...jit import (
    Builder,
    Index,
    Matrix,
    Pointer,
    Target,
    Value,
    current_target,
    kernel,
    maximum,
    minimum,
    round_up,
    where,
)
from ...jit.tiles import multiply, new_tile, register_tile
from ..devices import host_tensor
from ..memory import new_result
from .plan import Geometry

_ROWS_PER_TASK = 128
_FEWEST_WINDOWS = 48  # in a task of a convolution: with fewer, it mostly waits for the weights
_FEW = 4  # so few channels, as in an image's colours, are copied one by one: masked stores are slow
_SETTINGS = ("size", "stride", "padding", "dilation")


class Walker:
    """Declares a geometry's arguments, and finds the rows that a result's row reads.

    The result's rows are windows, or with `adjoint`, cells.
    """

    def __init__(self, k: Builder, dtype: torch.dtype, axes: int, few: int | None, adjoint: bool) -> None:
        self._k, self._axes, self._adjoint = k, axes, adjoint
        self._items, self._table = k.pointer("items", torch.int64), k.pointer("table", torch.int64)
        self._settings = [[k.integer(f"{name}{axis}") for name in _SETTINGS] for axis in range(axes)]
        self._first = k.integer("first")
        self.rows, self.taps = k.integer("rows"), k.integer("taps")
        self.channels: Index = few or k.integer("channels")
        self.lanes = 1 if few else k.lanes(dtype)

    @staticmethod
    def arguments(
        geometry: Geometry, rows: range, channels: int, adjoint: bool
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The constants, and the arguments, for some consecutive rows of the result."""
        items, table = geometry.tables(rows, adjoint)
        found = {f"{name}{axis}": n for name in _SETTINGS for axis, n in enumerate(getattr(geometry, name))}
        found |= {"first": rows.start, "rows": len(rows), "taps": geometry.taps, "channels": channels}
        found |= {"items": host_tensor(items), "table": host_tensor(table)}
        return (len(geometry.size), channels if 0 < channels <= _FEW else None), found

    def each_tap(self, row: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Each tap's number, the row that it reads, and whether that exists."""
        k, axes, fields = self._k, self._axes, 2 + 2 * self._axes
        own_start, start, *sizes = (self._table[self._items[row] * fields + field] for field in range(fields))
        at = [self._first + row - own_start]
        for size in reversed(sizes[1:axes]):
            at[:1] = at[0] // size, at[0] % size

        def along(axis: int, tap: Any, read: Any, inside: Value) -> Iterator[tuple[Value, Value, Value]]:
            if axis == axes:
                yield tap, start + read, inside
                return
            (size, stride, padding, dilation), limit = self._settings[axis], sizes[axes + axis]
            with k.loop(0, size) as t:
                place = at[axis] * stride - padding + t * dilation
                if self._adjoint:
                    reach = at[axis] + padding - t * dilation
                    place, inside = reach // stride, inside & (reach % stride).equals(0)
                yield from along(
                    axis + 1, tap * size + t, read * limit + place, inside & (place >= 0) & (place < limit)
                )

        return along(0, 0, 0, k.value(1, torch.bool))

    def cover(self, out: Pointer, size: Index, value: Callable[[Index, Index | None], Value]) -> None:
        for j, count in self._k.strips(size, self.lanes):
            out.store(j, value(j, count).broadcast(self.lanes), count)

    def copy(self, out: Pointer, source: Pointer, size: Index, inside: Value, fill: Value) -> None:
        with self._k.when(inside):
            self.cover(out, size, lambda j, count: source.load(j, count, self.lanes))
        with self._k.when(~inside):
            self.cover(out, size, lambda j, count: fill)


@kernel
def window_unfold(k: Builder, dtype: torch.dtype, axes: int, few: int | None) -> None:
    source, out, fill = k.pointer("source", dtype), k.pointer("out", dtype), k.real("fill", dtype)
    w = Walker(k, dtype, axes, few, adjoint=False)
    with k.tasks() as task, k.loop(task * _ROWS_PER_TASK, minimum((task + 1) * _ROWS_PER_TASK, w.rows)) as row:
        for tap, read, inside in w.each_tap(row):
            w.copy(out + (row * w.taps + tap) * w.channels, source + read * w.channels, w.channels, inside, fill)


@kernel
def window_fold(k: Builder, dtype: torch.dtype, axes: int, few: int | None) -> None:
    source, out = k.pointer("source", dtype), k.pointer("out", dtype)
    w = Walker(k, dtype, axes, few, adjoint=True)
    with k.tasks() as task, k.loop(task * _ROWS_PER_TASK, minimum((task + 1) * _ROWS_PER_TASK, w.rows)) as row:
        cell = out + row * w.channels
        w.cover(cell, w.channels, lambda j, count: k.value(0, dtype))
        for tap, read, inside in w.each_tap(row):
            part = source + (read * w.taps + tap) * w.channels
            with k.when(inside):
                w.cover(cell, w.channels, lambda j, n, part=part: cell.load(j, n, w.lanes) + part.load(j, n, w.lanes))  # type: ignore[misc]


def _blocks(target: Target, dtype: torch.dtype) -> tuple[int, int, int]:
    """Windows, depth and outputs: a panel of weights fills half of L1, and the gathered block a third of L2."""
    (height, vectors), size = register_tile(target), compute_dtype(dtype).itemsize
    panel = vectors * target.vector_bytes // size
    depth = round_up(target.l1_bytes // (2 * panel * size), 64)
    return round_up(target.l2_bytes // (3 * depth * size), height), depth, panel


@kernel
def window_convolve(k: Builder, dtype: torch.dtype, axes: int, few: int | None, taps: int) -> None:
    """Gathers a block of windows into L2 and multiplies it there, so the windows never reach main memory."""
    wide, (block, depth, panel) = compute_dtype(dtype), _blocks(k.target, dtype)
    source, weights, out = k.pointer("source", dtype), k.pointer("weights", wide), k.pointer("out", wide)
    panels, parts, step = map(k.integer, ("panels", "parts", "step"))
    w = Walker(k, dtype, axes, few, adjoint=False)
    # The extra cache line keeps the rows that one register tile reads in different sets of L1.
    gathered, reads = new_tile(k, dtype, block, depth + 16), k.scratch(torch.int64, block * taps)
    total = w.taps * w.channels
    with k.tasks() as task:
        first, part = task // parts * step, task % parts
        rows = minimum(w.rows - first, step)
        with k.loop(0, rows) as i:
            for tap, read, inside in w.each_tap(first + i):
                reads[i * taps + tap] = where(inside, read, -1)
        with k.blocks(0, total, depth) as (start, span):
            with k.loop(0, rows) as i, k.loop(start // w.channels, (start + span - 1) // w.channels + 1) as tap:
                low, read = maximum(start, tap * w.channels), reads[i * taps + tap]
                size, channel = minimum(start + span, (tap + 1) * w.channels) - low, low - tap * w.channels
                target, origin = gathered.at(i, low - start).data, source + (read * w.channels + channel)
                w.copy(target, origin, size, read >= 0, k.value(0, wide))
            with k.loop(part * panels // parts, (part + 1) * panels // parts) as n:
                c = Matrix(out, panels * panel).at(first, n * panel)
                b = Matrix(weights, panel).at(n * total + start)
                for add in k.cases(minimum(start, 1), range(2)):
                    multiply(k, c, gathered, b, rows, span, panel, bool(add))


def unfold(values: torch.Tensor, geometry: Geometry, fill: float, first: int, last: int) -> torch.Tensor:
    out = new_result((last - first, geometry.taps, values.size(1)), values.dtype)
    return _gather(values, out, geometry, first, fill, adjoint=False)


def fold(taps: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    out = new_result((geometry.total_cells, taps.size(2)), compute_dtype(taps.dtype))
    return _gather(taps.to(out.dtype), out, geometry, 0, 0.0, adjoint=True).to(taps.dtype)


def _gather(
    source: torch.Tensor, out: torch.Tensor, geometry: Geometry, first: int, fill: float, adjoint: bool
) -> torch.Tensor:
    """Fills `out` with the result's rows from `first` on."""
    constants, arguments = Walker.arguments(geometry, range(first, first + len(out)), out.size(-1), adjoint)
    tasks, work = -(-len(out) // _ROWS_PER_TASK), max(source.numel(), out.numel())
    code = (window_fold if adjoint else window_unfold)(out.dtype, *constants)
    code.launch(tasks, work, source=source.contiguous(), out=out, fill=fill, **arguments)
    return out


def convolve(values: torch.Tensor, geometry: Geometry, weight: torch.Tensor) -> torch.Tensor:
    """`weight` is `(outputs, taps, channels)`."""
    (outputs, taps, channels), windows = weight.shape, geometry.total_windows
    wide, (block, _, panel) = compute_dtype(values.dtype), _blocks(current_target(), values.dtype)
    weights = F.pad(weight, (0, 0, 0, 0, 0, -outputs % panel)) if outputs % panel else weight
    weights = weights.unflatten(0, (-1, panel)).permute(0, 2, 3, 1).to(wide).contiguous()
    out = new_result((windows, len(weights) * panel), wide)
    # With few windows, as deep in a network, threads also share out the outputs, and then take smaller blocks.
    wanted = 4 * torch.get_num_threads()
    parts = max(min(wanted // max(-(-windows // block), 1), len(weights) // 8), 1)
    step = min(max(round_up(-(-windows * parts // wanted), register_tile(current_target())[0]), _FEWEST_WINDOWS), block)
    constants, arguments = Walker.arguments(geometry, range(windows), channels, adjoint=False)
    window_convolve(values.dtype, *constants, taps).launch(
        -(-windows // step) * parts,
        windows * weight.numel(),
        source=values.contiguous(),
        weights=weights,
        out=out,
        panels=len(weights),
        parts=parts,
        step=step,
        **arguments,
    )
    if (out.size(1), out.dtype) == (outputs, values.dtype):
        return out
    return new_result((windows, outputs), values.dtype).copy_(out[:, :outputs])  # autograd forbids changing a view
