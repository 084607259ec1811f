"""The kernel of a channel-wise convolution: each bundle of paths takes a whole batch of a node's edges in one call."""

import itertools
from typing import Any

import torch

from ....jit import Builder, Matrix, Pointer, Value, described_kernel, round_up
from ..plan import SAMPLE, Terms
from .batched import Bundle, Wiring, for_each_edge, spare_size, sum_over_edges
from .program import Program, Sample
from .rows import BATCH, Rows, Stream
from .schedule import Place, Schedule
from .staging import clear


@described_kernel
def convolution(k: Builder, schedule: Schedule, dtype: torch.dtype) -> None:
    k.is_tidy = True
    _Convolution(k, schedule, dtype).write()


class _Convolution(Program):
    def __init__(self, k: Builder, schedule: Schedule, dtype: torch.dtype) -> None:
        super().__init__(k, schedule, dtype)
        self._bundles = [list(numbers) for _, numbers in itertools.groupby(range(len(schedule.steps)), self._key)]
        sizes = (spare_size(k, schedule.steps[each[0]].path.terms, len(each), dtype) for each in self._bundles)
        self._spare, self._width = k.scratch(dtype, max(sizes, default=0)), round_up(BATCH, self._lanes)
        self._scalars: dict[Place, Pointer] = {}
        for place in schedule.places:
            if not place.is_result and not place.shape.channel:
                self._scalars[place] = data = k.scratch(dtype, place.shape.dim * self._width)
                clear(k, data, 1, 0, place.shape.dim, self._width, self._width)  # leftovers could be slow denormals

    def run(self, first: Value, count: Value) -> None:
        staged = [place for place in self._schedule.places if not (place.is_direct and place.shape.channel)]
        brief = list(filter(self._schedule.is_brief, staged))
        for numbers in self._bundles:
            opened = [place for place in brief if place.steps[0] in numbers]
            for sample in self._samples(first, count) if opened else ():
                for place in opened:
                    self._open(place, sample)
                    if place in self._scalars:
                        target, source = self._scalars[place] + sample.number, self._view(place, sample)
                        for c in range(place.shape.dim):
                            target[c * self._width] = source.at(c).data[0]
            self._take_batch(numbers, first, count)
            closed = [place for place in brief if place.steps[-1] in numbers and place.is_result]
            for sample in self._samples(first, count) if closed else ():
                for place in closed:
                    self._close(place, sample)

    def _held_by(self, number: int) -> tuple[int, Place]:
        """Which of a step's factors is the held node's, and its result or else its source."""
        step = self._schedule.steps[number]
        places = (result or source for source, result in zip(step.sources, step.results, strict=True))
        return next((n, place) for n, place in enumerate(places) if place and place.rows == self._held)

    def _key(self, number: int) -> object:
        path = self._schedule.steps[number].path
        return self._held_by(number), path.terms, path.channels, [factor.block for factor in path.factors]

    def _take_batch(self, numbers: list[int], first: Value, count: Value) -> None:
        steps, (held, node) = [self._schedule.steps[n] for n in numbers], self._held_by(numbers[0])
        path = steps[0].path
        blocks = {n: factor.block for n, factor in enumerate(path.factors) if n != held}
        order = sorted(blocks, key=lambda n: (not blocks[n].channel, blocks[n].dim > 1))
        sources, results = dict[Place, int](), dict[Place, int]()

        def numbered(places: list[Any], known: dict[Place, int]) -> tuple[int | None, ...]:
            return tuple(places[n] and known.setdefault(places[n], len(known)) for n in order)

        bundle = Bundle(
            tuple(Wiring(numbered(step.sources, sources), numbered(step.results, results)) for step in steps),
            tuple(self._over_batch(place, first, numbers) for place in sources),
            tuple(self._over_batch(place, first, numbers) for place in results),
            tuple(not (place.is_replaced and place.steps[0] in numbers) for place in results),
            tuple(blocks[n].dim for n in order),
        )
        terms = Terms(path.terms.coefficients, tuple(path.terms.picks[n] for n in (*order, held)))
        code = sum_over_edges if node.is_result else for_each_edge
        code(self._k, bundle, self._view(node, Sample(0, self._rows)), terms, path.channels, count, self._spare)

    def _over_batch(self, place: Place, first: Value, numbers: list[int]) -> Rows:
        if place in self._scalars:
            return Rows(Matrix(self._scalars[place], self._width), 1)
        component, description = self._strides(place)[0], self._schedule.contraction
        if not self._schedule.is_brief(place):
            return Rows(self._view(place, Sample(0, self._rows)))
        if not place.is_direct:
            return Rows(Matrix(self._slots + place.slot, component), place.per_sample)
        matrix = Matrix(self._memory(place, 0), component)
        stride, offset = (self._k.value(n, torch.int64) for n in (self._sample_stride(place), place.offset))
        if place.rows != SAMPLE:
            return Rows(matrix, stride, self._others + first)
        size = (description.results if place.is_result else description.operands)[place.number].size
        stream = Stream(size, offset) if place.steps[0] in numbers else None
        return Rows(matrix, stride, self._order + first, place.shape.channels % self._lanes == 0, stream)
