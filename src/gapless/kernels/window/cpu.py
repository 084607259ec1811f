"""Gathers windows, sums them back, and convolves. Each walks its own result's rows, so no two threads write one."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...dtypes import compute_dtype
from ...jit import Builder, Index, Launch, Matrix, Pointer, Value, described_kernel, fma, kernel, minimum, where
from ...jit.maths import larger
from ..devices import host_tensor
from ..epilogue import Epilogue
from ..linear.cpu import CHANGING, panel_table, product_arguments
from ..linear.cpu.finish import Finish
from ..linear.cpu.product import MOST_TOKENS, write_product
from ..linear.weights import Format, Weights
from ..memory import new_result
from .plan import Geometry

_ROWS_PER_TASK = 128
_MOST_PARTIAL_SUMS = 256
_TOGETHER = 4  # vectors of channels
_FEW_ROWS = 32  # of a task that does more for each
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


@described_kernel
def window_convolve(k: Builder, format: Format, epilogue: Epilogue, axes: int, taps: int) -> None:
    """The dense product, which reads each tap's cell where it is: no window is ever gathered."""
    w = Walker(k, format.dtype, axes, 1, adjoint=False)

    def find(rows: Pointer, first: Value, count: Value) -> None:
        with k.loop(0, count) as i:
            for tap, read, inside in w.each_tap(first + i):
                rows[tap * MOST_TOKENS + i] = where(inside, read, -1)

    write_product(k, format, epilogue, taps, find)


@described_kernel
def window_channelwise(
    k: Builder, dtype: torch.dtype, how: str, epilogue: Epilogue, axes: int, taps: int, adjoint: bool
) -> None:
    """Each channel alone: a depthwise convolution ("weigh"), whose `values` are `(taps, channels)`; "sum"; or "max".

    A window's taps are listed once, and then several vectors of channels at a time go through them in registers.
    """
    w, wide = Walker(k, dtype, axes, None, adjoint), compute_dtype(dtype)
    x, out = (Matrix(k.pointer(name, dtype), k.integer(f"{name}_stride")) for name in ("x", "out"))
    weights, bias, scale = k.pointer("values", dtype), k.pointer("bias", dtype), k.pointer("scale", wide)
    cells, places, finish = (
        k.scratch(torch.int64, taps),
        k.scratch(torch.int64, taps),
        Finish.declare(k, epilogue, dtype),
    )
    together = _TOGETHER * w.lanes

    def run(row: Value, found: Value, starts: list[Value], count: Value | None) -> None:
        totals = [k.variable(k.vector(-math.inf if how == "max" else 0, wide)) for _ in starts]
        with k.loop(0, found) as n:
            cell, weight = x.data + cells[n], weights + places[n]
            for at, total in zip(starts, totals, strict=True):
                value = cell.load(at, count)
                if how == "weigh":
                    total.fma(value, weight.load(at, count))
                elif how == "sum":
                    total.set(total + value)
                else:
                    total.set(larger(value, total))
        for pointer, combine in ((scale, Value.__mul__), (bias, Value.__add__)):
            with k.when(pointer.is_given()):
                for at, total in zip(starts, totals, strict=True):
                    total.set(combine(total, pointer.load(at, count)))
        for at, total in zip(starts, totals, strict=True):
            out.at(row).data.store(at, finish.at(row).combine(finish.activate(total.get()), at, count), count)

    with k.tasks() as task, k.loop(task * _FEW_ROWS, minimum((task + 1) * _FEW_ROWS, w.rows)) as row:
        found = k.variable(0)
        for tap, read, inside in w.each_tap(row):
            cells[found], places[found] = read * x.row, tap * w.channels
            found.set(found + inside.to(torch.int64))
        whole = w.channels - w.channels % together
        with k.loop(0, whole, together) as at:
            run(row, found.get(), [at + n for n in range(0, together, w.lanes)], None)
        with k.blocks(whole, w.channels, w.lanes) as (at, count):
            run(row, found.get(), [at], count)


@kernel
def window_depthwise_gradient(k: Builder, dtype: torch.dtype, axes: int) -> None:
    """Of the weight. Each task adds its `share` of the windows into a `(taps, channels)` of its own, which is zero."""
    x, grad, out = k.pointer("x", dtype), k.pointer("grad", dtype), k.pointer("out", compute_dtype(dtype))
    w, share = Walker(k, dtype, axes, None, adjoint=False), k.integer("share")
    with k.tasks() as task, k.loop(task * share, minimum((task + 1) * share, w.rows)) as row:
        for tap, read, inside in w.each_tap(row):
            sums, cell, window = (
                out + (task * w.taps + tap) * w.channels,
                x + read * w.channels,
                grad + row * w.channels,
            )
            with k.when(inside):
                for at, count in k.strips(w.channels, w.lanes):
                    sums.store(at, fma(cell.load(at, count), window.load(at, count), sums.load(at, count)), count)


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


def unfold_launch(geometry: Geometry, dtype: torch.dtype, channels: int) -> Launch:
    """It takes the values and the result, and fills with zeros."""
    rows = geometry.total_windows
    constants, walking = Walker.arguments(geometry, range(rows), channels, adjoint=False)
    tasks, work = -(-rows // _ROWS_PER_TASK), rows * geometry.taps * channels
    return Launch(window_unfold(dtype, *constants), tasks, work, ("source", "out"), fill=0.0, **walking)


def convolve(values: torch.Tensor, geometry: Geometry, weight: torch.Tensor) -> torch.Tensor:
    """`weight` is `(groups, outputs, taps, channels)`."""
    groups, outputs, _, channels = weight.shape
    if outputs == channels == 1:
        return depthwise(values, geometry, weight, adjoint=False)
    out, weights = new_result((geometry.total_windows, groups * outputs), values.dtype), Weights.packed(weight)
    fixed: dict[str, Any] = {"x_stride": values.size(1), "out_stride": out.size(1), "scale": None}
    panels = panel_table([weights.shape], [0], weights.format.width)
    convolution_launch(geometry, weights, panels, Epilogue(), **fixed)(values.contiguous(), weights.data, None, out)
    return out


def depthwise(x: torch.Tensor, geometry: Geometry, weight: torch.Tensor, adjoint: bool) -> torch.Tensor:
    """With `adjoint`, `x` is the result's gradient, and this gives the input's."""
    channels = len(weight)
    out = new_result((geometry.total_cells if adjoint else geometry.total_windows, channels), x.dtype)
    fixed: dict[str, Any] = {"x_stride": channels, "out_stride": channels, "scale": None}
    launch = channelwise_launch(geometry, x.dtype, "weigh", channels, Epilogue(), adjoint, **fixed)
    launch(x.contiguous(), weight.flatten(1).T.contiguous(), None, out)
    return out


def depthwise_weight_gradient(grad: torch.Tensor, geometry: Geometry, values: torch.Tensor) -> torch.Tensor:
    """`(channels, 1, taps, 1)`"""
    rows, channels = grad.shape
    share = max(-(-rows // _MOST_PARTIAL_SUMS), _ROWS_PER_TASK)
    partial = grad.new_zeros(-(-rows // share), geometry.taps, channels, dtype=compute_dtype(grad.dtype))
    (axes, _), walking = Walker.arguments(geometry, range(rows), channels, adjoint=False)
    tensors = {"x": values.contiguous(), "grad": grad.contiguous(), "out": partial}
    code = window_depthwise_gradient(grad.dtype, axes)
    code.launch(len(partial), grad.numel() * geometry.taps, share=share, **tensors, **walking)
    return partial.sum(0).T.to(grad.dtype).contiguous().view(channels, 1, geometry.taps, 1)


def convolution_launch(
    geometry: Geometry, weights: Weights, panels: torch.Tensor, epilogue: Epilogue, **fixed: Any
) -> Launch:
    """Like the dense product's."""
    (axes, _), walking = Walker.arguments(geometry, range(geometry.total_windows), 1, adjoint=False)
    tasks, work, sizes = product_arguments(weights.format, panels, weights.shape.depth, geometry.total_windows)
    code = window_convolve(weights.format, epilogue, axes, geometry.taps)
    return Launch(code, tasks, work, CHANGING + epilogue.operands, **walking, **sizes, **fixed)


def channelwise_launch(
    geometry: Geometry,
    dtype: torch.dtype,
    how: str,
    channels: int,
    epilogue: Epilogue,
    adjoint: bool = False,
    **fixed: Any,
) -> Launch:
    """Likewise. With `adjoint`, it goes from the windows to the cells."""
    rows = geometry.total_cells if adjoint else geometry.total_windows
    (axes, _), walking = Walker.arguments(geometry, range(rows), channels, adjoint)
    code, work = window_channelwise(dtype, how, epilogue, axes, geometry.taps, adjoint), rows * geometry.taps * channels
    return Launch(code, -(-rows // _FEW_ROWS), work, CHANGING + epilogue.operands, **walking, **fixed)
