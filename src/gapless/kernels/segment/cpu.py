"""Kernels over segments of rows. Each is written once, for a `Sweep`, whatever lies along the lanes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...dtypes import compute_dtype
from ...jit import Builder, Index, Pointer, Value, exp, kernel, minimum, round_up, where
from ..devices import host_tensor
from ..memory import new_result
from ..offsets import Offsets

_VECTORS = 4  # of channels in one sweep: enough independent sums to hide an addition's latency
_RUN = 256  # vectors folded before they join the total, so that rounding error grows slowly
_COLUMN_UNIT = 64  # tasks split the channels at multiples of this
_TASKS_PER_THREAD = 8


class Cell(NamedTuple):
    """One vector of a segment's values."""

    at: Index
    filled: Index | None  # how many lanes, if not all
    lanes: int

    def load(self, values: Pointer) -> Value:
        return values.load(self.at, self.filled, self.lanes)

    def store(self, values: Pointer, value: Value) -> None:
        values.store(self.at, value.broadcast(self.lanes), self.filled)


class Sweep(NamedTuple):
    """Some channels of one segment, along the lanes. With a single channel, its rows are along the lanes."""

    k: Builder
    dtype: torch.dtype
    start: Value
    stop: Value
    channels: Value | None
    own: Cell  # this sweep's place in an array with one row for each segment
    column: Index

    @property
    def length(self) -> Value:
        return (self.stop - self.start).to(self.dtype)

    def cell(self, row: Value) -> Cell:
        assert self.channels is not None
        return self.own._replace(at=row * self.channels + self.column)

    def cells(self, span: tuple[Value, Value] | None = None) -> Iterator[Cell]:
        start, stop = span or (self.start, self.stop)
        if self.channels is None:
            for at, count in self.k.strips(stop - start, self.own.lanes):
                yield Cell(start + at, count, self.own.lanes)
        else:
            with self.k.loop(start, stop) as row:
                yield self.cell(row)

    def fold(self, combine: Callable[[Value, Value], Value], neutral: float, term: Callable[[Cell], Value]) -> Value:
        """Combines `term` over the segment's rows."""
        k, nothing = self.k, self.k.value(neutral, self.dtype, self.own.lanes)
        total, rows = k.variable(nothing), _RUN * (self.own.lanes if self.channels is None else 1)
        with k.blocks(self.start, self.stop, rows) as (start, size):
            run = k.variable(nothing)
            for cell in self.cells((start, start + size)):
                value = term(cell)
                if self.channels is None and cell.filled is not None:
                    value = where(k.first_lanes(cell.filled, cell.lanes), value, nothing)
                run.set(combine(run.get(), value))
            total.set(combine(total.get(), run.get()))
        return total.reduce(combine) if self.channels is None else total.get()

    def sum(self, term: Callable[[Cell], Value]) -> Value:
        return self.fold(Value.__add__, 0.0, term)

    def read(self, rows: Pointer) -> Value:
        return rows[self.own.at] if self.channels is None else self.own.load(rows)

    def write(self, rows: Pointer, value: Value) -> None:
        rows.store(self.own.at, value, self.own.filled)


def sweeps(k: Builder, dtype: torch.dtype, single: bool) -> Iterator[Sweep]:
    """Every sweep of the running thread's tasks. A task is a run of segments and a range of channels."""
    offsets, cuts = k.pointer("offsets", torch.int64), k.pointer("cuts", torch.int64)
    channels, width, parts = map(k.integer, ("channels", "width", "parts"))
    dtype, lanes = compute_dtype(dtype), k.lanes(dtype)
    with k.tasks() as task, k.loop(cuts[task // parts], cuts[task // parts + 1]) as segment:
        start, stop = offsets[segment], offsets[segment + 1]
        if single:
            yield Sweep(k, dtype, start, stop, None, Cell(segment, None, lanes), 0)
            return

        def sweep(column: Index, count: Index | None, lanes: int) -> Sweep:
            return Sweep(k, dtype, start, stop, channels, Cell(segment * channels + column, count, lanes), column)

        first = task % parts * width
        last = minimum(first + width, channels)
        wide_stop = last - (last - first) % (_VECTORS * lanes)
        with k.loop(first, wide_stop, _VECTORS * lanes) as column:
            yield sweep(column, None, _VECTORS * lanes)
        for at, count in k.strips(last - wide_stop, lanes):
            yield sweep(wide_stop + at, count, lanes)


def _larger(a: Value, b: Value) -> Value:
    return where((a > b) | a.differs(a), a, b)  # NaN wins, as in torch


def _smaller(a: Value, b: Value) -> Value:
    return where((a < b) | a.differs(a), a, b)


_FOLDS = {
    "sum": (Value.__add__, 0.0),
    "mean": (Value.__add__, 0.0),
    "max": (_larger, -torch.inf),
    "min": (_smaller, torch.inf),
}


@kernel
def segment_reduce(k: Builder, dtype: torch.dtype, single: bool, how: str) -> None:
    x, out = k.pointer("x", dtype), k.pointer("out", dtype)
    for sweep in sweeps(k, dtype, single):
        result = sweep.fold(*_FOLDS[how], lambda cell: cell.load(x))
        sweep.write(out, result / sweep.length if how == "mean" else result)


@kernel
def segment_spread(k: Builder, dtype: torch.dtype, single: bool, mean: bool) -> None:
    """Copies each segment's row to all of its rows: the gradient of a sum or a mean."""
    rows, out = k.pointer("x", dtype), k.pointer("out", dtype)
    for sweep in sweeps(k, dtype, single):
        share = sweep.read(rows) / sweep.length if mean else sweep.read(rows)
        for cell in sweep.cells():
            cell.store(out, share)


@kernel
def segment_extreme_backward(k: Builder, dtype: torch.dtype, single: bool) -> None:
    """Rows that tie for the extreme share its gradient equally, as in `torch.amax`."""
    grad, x, result, out = (k.pointer(name, dtype) for name in ("grad", "x", "result", "out"))
    for sweep in sweeps(k, dtype, single):
        extreme = sweep.read(result)

        def ties(cell: Cell, extreme: Value = extreme) -> Value:
            return cell.load(x).equals(extreme).to(extreme.dtype)

        share = sweep.read(grad) / sweep.sum(ties)
        for cell in sweep.cells():
            cell.store(out, ties(cell) * share)


@kernel
def segment_softmax(k: Builder, dtype: torch.dtype, single: bool) -> None:
    """The result holds the weights until their sum is known. Where that would round them, they are computed twice."""
    x, out, keeps = k.pointer("x", dtype), k.pointer("out", dtype), dtype == compute_dtype(dtype)
    for sweep in sweeps(k, dtype, single):
        peak = sweep.fold(*_FOLDS["max"], lambda cell: cell.load(x))

        def weight(cell: Cell, peak: Value = peak) -> Value:
            value = exp(cell.load(x) - peak)
            if keeps:
                cell.store(out, value)
            return value

        inverse = 1 / sweep.sum(weight)
        for cell in sweep.cells():
            cell.store(out, (cell.load(out) if keeps else weight(cell)) * inverse)


@kernel
def segment_softmax_backward(k: Builder, dtype: torch.dtype, single: bool) -> None:
    grad, result, out = (k.pointer(name, dtype) for name in ("grad", "result", "out"))
    for sweep in sweeps(k, dtype, single):
        mean = sweep.sum(lambda cell: cell.load(grad) * cell.load(result))
        for cell in sweep.cells():
            cell.store(out, cell.load(result) * (cell.load(grad) - mean))


@kernel
def segment_cumsum(k: Builder, dtype: torch.dtype, single: bool, reverse: bool) -> None:
    """Each row needs the one before, so channels are along the lanes. Sums in fp64, as torch does."""
    x, out = k.pointer("x", dtype), k.pointer("out", dtype)
    for sweep in sweeps(k, dtype, single=False):
        total = k.variable(k.value(0, torch.float64, 1 if single else sweep.own.lanes))
        with k.loop(sweep.start, sweep.stop) as row:
            cell = sweep.cell(sweep.start + sweep.stop - 1 - row if reverse else row)
            cell = Cell(cell.at, None, 1) if single else cell
            total.set(total + cell.load(x).to(torch.float64))
            cell.store(out, total.to(sweep.dtype))


@functools.lru_cache(maxsize=16)
def _plan(offsets: Offsets, threads: int) -> tuple[torch.Tensor, int]:
    """Cuts the segments into runs with equal numbers of rows, and says in how many parts to cut the channels.

    That is more than one only where a single segment would keep the other threads waiting.
    """
    runs = min(threads * _TASKS_PER_THREAD, offsets.count)
    cuts = np.searchsorted(offsets.array, np.arange(runs + 1) * offsets.total // runs)
    cuts[-1] = offsets.count
    return host_tensor(cuts), max(offsets.longest * threads * 2 // max(offsets.total, 1), 1)


_KERNELS: dict[str, tuple[Any, ...]] = {
    **{how: (segment_reduce, how) for how in _FOLDS},
    "spread": (segment_spread, False),
    "spread mean": (segment_spread, True),
    "extreme backward": (segment_extreme_backward,),
    "softmax": (segment_softmax,),
    "softmax backward": (segment_softmax_backward,),
    "cumsum": (segment_cumsum, False),
    "reverse cumsum": (segment_cumsum, True),
}


def sweep(inputs: Sequence[Any], op: str, offsets: Offsets) -> torch.Tensor:
    """The inputs are `x`, `grad` and `result`, each `(rows, channels)` or None."""
    (generator, *constants), channels, dtype = _KERNELS[op], inputs[0].size(1), inputs[0].dtype
    out_rows = offsets.count if op in _FOLDS else offsets.total
    out = new_result((out_rows, channels), dtype)
    if not out.numel():
        return out
    cuts, wanted = _plan(offsets, torch.get_num_threads())
    width = round_up(-(-channels // wanted), _COLUMN_UNIT)
    parts = -(-channels // width)
    generator(dtype, channels == 1, *constants).launch(
        (len(cuts) - 1) * parts,
        2 * offsets.total * channels,
        out=out,
        offsets=offsets.tensor,
        cuts=cuts,
        channels=channels,
        width=width,
        parts=parts,
        **{name: x.contiguous() for name, x in zip(("x", "grad", "result"), inputs, strict=True) if x is not None},
    )
    return out
