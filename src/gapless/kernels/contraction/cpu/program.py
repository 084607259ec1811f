"""The kernel: it walks the samples, or the edges node by node, and takes each batch of them through the steps."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ....jit import (
    CACHE_LINE,
    Builder,
    Index,
    Matrix,
    Pointer,
    Value,
    Variable,
    described_kernel,
    maximum,
    minimum,
    round_up,
)
from ..plan import RECEIVER, SAMPLE, SENDER, SHARED
from .edges import Sorted
from .immediates import Use, with_immediates
from .mixing import Batch, Mixer
from .schedule import Place, Schedule, Step, inner_terms
from .staging import carry, clear, copy_in, copy_out
from .table import Table, with_table

_MOST_PREFETCHED = 8192  # bytes: a longer block is a stream of its own
_RUN = 127  # edges times repeats, about, that are summed in the working precision


class Sample(NamedTuple):
    number: Index  # in its batch
    rows: dict[str, Index]  # of each kind of operand
    ahead: Index = 0  # the sample that takes its place in the next batch


@described_kernel
def contraction(k: Builder, schedule: Schedule, dtype: torch.dtype) -> None:
    Program(k, schedule, dtype).write()


class Program:
    task: Value

    def __init__(self, k: Builder, schedule: Schedule, dtype: torch.dtype) -> None:
        self._k, self._schedule, self._lanes, self._rows = k, schedule, k.lanes(dtype), dict[str, Index]()
        description, self._held = schedule.contraction, schedule.settings.held
        if self._held:
            edges = Sorted(k)
            self._bounds, self._starts = edges.bounds, edges.starts
            self._order, self._others = edges.order, edges.others
        else:
            self._bounds = k.pointer("bounds", torch.int64)
        self._operands = [
            Matrix(k.pointer(f"operand{n}", dtype), k.integer(f"stride{n}")) for n in range(len(description.operands))
        ]
        self._results = [
            (Matrix(k.pointer(f"result{n}", dtype), result.size), k.integer(f"copy{n}"))
            for n, result in enumerate(description.results)
        ]
        self._table = Table(*map(k.pointer, Table._fields, (torch.int32, torch.uint16, dtype)))
        self._slots, paths = k.scratch(dtype, schedule.scratch), description.paths
        self._spare = k.scratch(dtype, max((len(path.terms.coefficients) for path in paths), default=0))
        self._mixer = Mixer(k, dtype, paths, schedule.settings.batch)

    def write(self) -> None:
        """A task is a run of samples or of nodes. What several tasks add to has a copy for each: nothing is atomic."""
        k, held, bounds = self._k, self._held, self._bounds
        with k.tasks() as self.task:
            for _ in self.holding(SHARED, 0):
                if held:
                    with k.loop(bounds[self.task], bounds[self.task + 1]) as node:
                        self.sum_edges(held, node, self._starts[node], self._starts[node + 1])
                else:
                    with k.blocks(bounds[self.task], bounds[self.task + 1], self._schedule.settings.batch) as batch:
                        self.run(*batch)

    def holding(self, kind: str, row: Index) -> Iterator[None]:
        """Loads or clears the blocks of one row before the caller's loop body, and writes its results after it."""
        self._rows[kind] = row
        places, sample = [place for place in self._schedule.places if place.rows == kind], Sample(0, self._rows)
        for place in places:
            self._open(place, sample)
        yield
        for place in places:
            self._close(place, sample)

    def sum_edges(self, kind: str, node: Value, start: Value, stop: Value) -> None:
        """A node with many edges is summed in runs, whose totals are added in fp64: rounding then grows slowly."""
        k, batch, description = self._k, self._schedule.settings.batch, self._schedule.contraction
        run = round_up(_RUN // max((path.repeats for path in description.paths), default=1) + 1, batch)
        results = zip(description.results, self._results, strict=True)
        rows = [(matrix.at(node).data, size) for (rows, size), (matrix, _) in results if rows == kind]
        totals = [k.scratch(torch.float64, round_up(size, self._lanes)) for _, size in rows]
        with k.loop(start, maximum(stop, start + 1), run) as at:
            for _ in self.holding(kind, node):
                with k.blocks(at, minimum(at + run, stop), batch) as (first, count):
                    self.run(first, count)
            with k.when(stop - start > run):
                for (row, size), total in zip(rows, totals, strict=True):
                    carry(k, row, total, k.value(size, torch.int64), at > start, at + run >= stop)

    def run(self, first: Value, count: Value) -> None:
        """Takes one batch of samples through all the paths."""
        brief = [place for place in self._schedule.places if self._schedule.is_brief(place)]
        for number, step in enumerate(self._schedule.steps):
            opened = [place for place in brief if place.steps[0] == number]
            closed = [place for place in brief if place.steps[-1] == number]
            if step.shares_matrix:
                self._share_matrix(number, first, count, opened, closed)
                continue
            for sample in self._samples(first, count):
                for place in opened:
                    self._open(place, sample)
                with self._k.loop(0, step.path.repeats) as repeat:
                    self._apply(number, sample, repeat)
                for place in closed:
                    self._close(place, sample)

    def _share_matrix(self, number: int, first: Value, count: Value, opened: list[Place], closed: list[Place]) -> None:
        """The repeats are outermost, so that each slice of the weights serves all of the batch while it is in cache."""
        k, step = self._k, self._schedule.steps[number]
        for sample in self._samples(first, count) if opened else ():
            for place in opened:
                self._open(place, sample)
        targets = step.sources[-1], step.results[-1]
        with k.loop(0, step.path.repeats) as repeat:
            if step.skipped or self._held or any(place and place.rows != SAMPLE for place in targets):
                stale = k.variable(k.value(1, torch.bool))
                for sample in self._samples(first, count):
                    is_needed = k.value(1, torch.bool)
                    if step.skipped:
                        is_needed = self._view(step.skipped, sample, repeat).data[0].differs(0)
                    with k.when(is_needed):
                        self._apply(number, sample, repeat, stale)
            else:
                *_, matrix, target = self._uses(number, Sample(0, self._rows | {SAMPLE: first}), repeat)
                batch = Batch(count, *map(self._sample_stride, targets))
                self._mixer.transpose(step.path, matrix)
                self._mixer.pull(step.path, target, batch)
                for sample in self._samples(first, count):
                    stand_in = self._mixer.stand_in(step.path, sample.number)
                    self._contract(step, (*self._uses(number, sample, repeat)[:-2], stand_in))
                self._mixer.push(step.path, matrix, target, batch)
        for sample in self._samples(first, count) if closed else ():
            for place in closed:
                self._close(place, sample)

    def _samples(self, first: Value, count: Value) -> Iterator[Sample]:
        with self._k.loop(0, count) as n:
            at = first + n
            if self._held:
                other = RECEIVER if self._held == SENDER else SENDER
                ahead = self._order[at + self._schedule.settings.batch]
                yield Sample(n, self._rows | {SAMPLE: self._order[at], other: self._others[at]}, ahead)
            else:
                yield Sample(n, self._rows | {SAMPLE: at}, at + count)

    def _memory(self, place: Place, row: Index) -> Pointer:
        """Where the block is in its operand or result."""
        if not place.is_result:
            return self._operands[place.number].at(row, place.offset).data
        matrix, copy = self._results[place.number]
        found = matrix.at(row, place.offset).data
        return found if place.rows in (SAMPLE, self._held) else found + self.task * copy

    def _strides(self, place: Place) -> tuple[int, int]:
        """Of the components and of the repeats, where the place is worked on."""
        shape, width = place.shape, place.shape.width(self._lanes)
        return (shape.component, shape.repeat) if place.is_direct else (width, shape.dim * width * (shape.repeat > 0))

    def _sample_stride(self, place: Place | None) -> Index:
        if place and place.is_direct:
            return (self._results[place.number][0] if place.is_result else self._operands[place.number]).row
        return place.per_sample if place else 0

    def _view(self, place: Place, sample: Sample, repeat: Index = 0) -> Matrix:
        """Where the block is worked on, with a row for each component."""
        component, stride = self._strides(place)
        if place.is_direct:
            return Matrix(self._memory(place, sample.rows[place.rows]) + repeat * stride, component)
        return Matrix(self._slots + (place.slot + sample.number * place.per_sample + repeat * stride), component)

    def _open(self, place: Place, sample: Sample) -> None:
        """Copies an operand's block into scratch memory or clears a result's, and prefetches the next batch's."""
        k, shape = self._k, place.shape
        if place.is_result and not place.is_replaced and not (place.is_direct and place.is_added):
            component, repeat = self._strides(place)
            width = shape.width(self._lanes)
            clear(k, self._view(place, sample).data, shape.repeats, repeat, shape.dim, component, width)
        elif not place.is_result and not place.is_direct:
            copy_in(k, self._view(place, sample).data, self._memory(place, sample.rows[place.rows]), shape)
        span = shape.dim * shape.repeats * shape.channels
        if place.rows == SAMPLE and span * self._slots.dtype.itemsize <= _MOST_PREFETCHED:
            # Edges come in any order, and paths jump about in a row: too much for a hardware prefetcher.
            ahead = self._memory(place, sample.ahead)
            with k.loop(0, span, CACHE_LINE // ahead.dtype.itemsize, unroll=4) as at:
                ahead.prefetch(at, level=2)

    def _close(self, place: Place, sample: Sample) -> None:
        """Copies a result's block out of scratch memory."""
        if place.is_result and not place.is_direct:
            block, slot = self._memory(place, sample.rows[place.rows]), self._view(place, sample).data
            copy_out(self._k, block, slot, place.shape, place.is_added)

    def _apply(self, number: int, sample: Sample, repeat: Index, stale: Variable | None = None) -> None:
        """One path, for one sample and one repeat. A matrix is transposed anew unless `stale` is false."""
        step, uses = self._schedule.steps[number], self._uses(number, sample, repeat)
        if not step.path.mixed:
            return self._contract(step, uses)
        *inner, matrix, target = uses
        stale = self._k.variable(self._k.value(1, torch.bool)) if stale is None else stale
        with self._k.when(stale):
            self._mixer.transpose(step.path, matrix)
        stale.set(0)
        self._mixer.pull(step.path, target, None)
        self._contract(step, (*inner, self._mixer.stand_in(step.path, 0)))
        self._mixer.push(step.path, matrix, target, None)

    def _uses(self, number: int, sample: Sample, repeat: Index) -> tuple[Use, ...]:
        step, uses = self._schedule.steps[number], list[Use]()
        for (block, _, _), source, result in zip(step.path.factors, step.sources, step.results, strict=True):
            views = (self._view(place, sample, repeat) if place else None for place in (source, result))
            add = result is not None and not (result.is_replaced and result.steps[0] == number)
            twin = step.results.index(result) if result else len(uses)
            uses.append(Use(next(views), next(views), block.dim, bool(block.channel), add, twin))
        return tuple(uses)

    def _contract(self, step: Step, uses: tuple[Use, ...]) -> None:
        width = round_up(step.path.channels, self._lanes)
        if step.tables is None:
            with_immediates(self._k, uses, inner_terms(step.path), width, self._spare)
        for by, starts in (step.tables or {}).items():
            table = Table(*(array + start for array, start in zip(self._table, starts, strict=True)))
            with_table(self._k, uses, by, table, width)
