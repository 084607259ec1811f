"""The kernel of a channel-wise convolution: each path takes a whole batch of a node's edges in one call."""

import torch

from ....jit import Builder, Matrix, Pointer, Value, described_kernel, round_up
from ..plan import SAMPLE
from .batched import BATCH, Rows, Spread, Stream, for_each_edge, spare_size, sum_over_edges
from .program import Program, Sample
from .schedule import Place, Schedule
from .staging import clear


@described_kernel
def convolution(k: Builder, schedule: Schedule, dtype: torch.dtype) -> None:
    _Convolution(k, schedule, dtype).write()


class _Convolution(Program):
    def __init__(self, k: Builder, schedule: Schedule, dtype: torch.dtype) -> None:
        super().__init__(k, schedule, dtype)
        self._batch = round_up(BATCH, self._lanes)
        self._spare = k.scratch(dtype, max((spare_size(k, s.path.terms, dtype) for s in schedule.steps), default=0))
        self._scalars: dict[Place, Pointer] = {}
        for place in schedule.places:
            if not place.is_result and not place.shape.channel:
                self._scalars[place] = data = k.scratch(dtype, place.shape.dim * self._batch)
                clear(k, data, 1, 0, place.shape.dim, self._batch, self._batch)  # leftovers could be slow denormals

    def run(self, first: Value, count: Value) -> None:
        schedule = self._schedule
        brief = [p for p in schedule.places if schedule.is_brief(p) and not (p.is_direct and p.shape.channel)]
        for number in range(len(schedule.steps)):
            opened, closed = ([place for place in brief if place.steps[end] == number] for end in (0, -1))
            for sample in self._samples(first, count) if opened else ():
                for place in opened:
                    self._open(place, sample)
                    for c in range(place.shape.dim) if place in self._scalars else ():
                        self._scalars[place][c * self._batch + sample.number] = self._view(place, sample).at(c).data[0]
            self._take_batch(number, first, count)
            for sample in self._samples(first, count) if any(place.is_result for place in closed) else ():
                for place in closed:
                    self._close(place, sample)

    def _take_batch(self, number: int, first: Value, count: Value) -> None:
        step, factors, held = self._schedule.steps[number], list[Spread](), 0
        for n, (factor, source, result) in enumerate(zip(step.path.factors, step.sources, step.results, strict=True)):
            if any(place and place.rows == self._held for place in (source, result)):
                held, source = n, None if result else source
            values, sums = (self._over_batch(place, first, number) if place else None for place in (source, result))
            add = result is not None and not (result.is_replaced and result.steps[0] == number)
            factors.append(Spread(values, sums, factor.block.dim, bool(factor.block.channel), add))
        code = sum_over_edges if factors[held].result else for_each_edge
        code(self._k, tuple(factors), held, step.path.terms, step.path.channels, count, self._spare)

    def _over_batch(self, place: Place, first: Value, step: int) -> Rows:
        if place in self._scalars:
            return Rows(Matrix(self._scalars[place], self._batch), 1)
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
        stream = Stream(size, offset) if place.steps[0] == step else None
        return Rows(matrix, stride, self._order + first, place.shape.channels % self._lanes == 0, stream)
