"""Writes a formula's loops. A reduction is a loop of its own, which recomputes its operand from rows that are in L1."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator

import torch

from ...jit import Builder, Index, Launch, Pointer, Value, described_kernel, exp, maximum, minimum, where
from ...jit.maths import larger, smaller, sqrt, tanh
from ..linear.cpu.finish import ACTIVATIONS
from . import REDUCTIONS, Formula, Recipe

_WIDE = torch.float32
_TASK_CELLS = 4096
_CHAINS = 4  # partial results of a reduction, so that no addition waits for the one before
_POOLED_VECTORS = 8  # of a task
_POOLED_ROWS = 256  # that are summed before they join the total, which keeps the rounding of a long item small
_POINTWISE: dict[str, Callable[..., Value]] = {
    **{name: function for name, function in ACTIVATIONS.items() if name},
    "add": Value.__add__,
    "sub": Value.__sub__,
    "mul": Value.__mul__,
    "div": Value.__truediv__,
    "neg": Value.__neg__,
    "abs": Value.__abs__,
    "maximum": larger,
    "minimum": smaller,
    "sqrt": sqrt,
    "exp": exp,
    "tanh": tanh,
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "where": lambda condition, a, b: where(condition.differs(0), a, b),
}
_COMBINE: dict[str, tuple[float, Callable[[Value, Value], Value]]] = {
    "sum": (0.0, Value.__add__),
    "amax": (-math.inf, larger),
}


class Operands:
    """Declares a recipe's operands."""

    def __init__(self, k: Builder, recipe: Recipe) -> None:
        self._recipe = recipe
        self._data = [k.pointer(f"x{n}", operand.dtype) for n, operand in enumerate(recipe.operands)]
        self._rows = [
            k.pointer(f"rows{n}", torch.int64) if x.is_indexed else None for n, x in enumerate(recipe.operands)
        ]

    def at(self, row: Value, places: list[Value]) -> list[Pointer]:
        """Where each one's line starts, at these places along all dims but the last."""
        found = []
        for operand, data, rows in zip(self._recipe.operands, self._data, self._rows, strict=True):
            data += (row if rows is None else rows[row]) * operand.row
            for place, stride in zip(places, operand.strides, strict=False):
                data += place * stride
            found.append(data)
        return found


class Line:
    """Computes along the last dim."""

    def __init__(self, k: Builder, recipe: Recipe, starts: list[Pointer]) -> None:
        self._k, self._recipe, self._starts, self._lanes = k, recipe, starts, k.lanes(_WIDE)
        self._reduced: dict[Formula, Value] = {}

    def reduce_all(self, formula: Formula) -> None:
        for operand in formula.operands:
            self.reduce_all(operand)
        if formula.op in REDUCTIONS and formula not in self._reduced:
            self._reduced[formula] = self._reduction(formula)

    def _reduction(self, formula: Formula) -> Value:
        k, (neutral, combine) = self._k, _COMBINE[formula.op]
        totals = [k.variable(k.vector(neutral, _WIDE)) for _ in range(_CHAINS)]
        for n, _, count, value in self.vectors(formula.operands[0], formula.value, _CHAINS):
            if count is not None:
                value = where(k.first_lanes(count, self._lanes), value, neutral)
            totals[n].set(combine(totals[n], value))
        total = totals[0].get()
        for other in totals[1:]:
            total = combine(total, other)
        return total.reduce(combine).broadcast(self._lanes)

    def vectors(self, formula: Formula, size: int, together: int) -> Iterator[tuple[int, Index, int | None, Value]]:
        """Each vector's number within a step of the loop, its place, its size if it isn't whole, and its value."""
        lanes, step = self._lanes, together * self._lanes
        cuts = sorted({0, size, *(min(max(x.value, 0), size) for x in formula.parts() if x.op == "cat")})
        for start, stop in itertools.pairwise(cuts):
            whole = stop - (stop - start) % step
            if whole > start:
                with self._k.loop(start, whole, step) as at:
                    for n in range(together):
                        yield n, at + n * lanes, None, self.value(formula, start, at + n * lanes, None, {})
            for n, place in enumerate(range(whole, stop, lanes)):
                count = stop - place if stop - place < lanes else None
                yield n, place, count, self.value(formula, start, place, count, {})

    def value(self, formula: Formula, start: int, at: Index, count: Index | None, known: dict[Formula, Value]) -> Value:
        """`start` is on the same side of every "cat" as `at`."""
        if formula in known:
            return known[formula]
        if formula.op in REDUCTIONS:
            return self._reduced[formula]
        if formula.op == "number":
            return self._k.vector(formula.value, _WIDE)
        if formula.op == "cat":
            return self.value(formula.operands[start >= formula.value], start, at, count, known)
        if formula.op == "read":
            known[formula] = self._read(formula.value, at, count)
        else:
            known[formula] = _POINTWISE[formula.op](*(self.value(x, start, at, count, known) for x in formula.operands))
        return known[formula]

    def _read(self, number: int, at: Index, count: Index | None) -> Value:
        k, data, stride = self._k, self._starts[number], self._recipe.operands[number].strides[-1]
        if stride == 0:
            return k.vector(data[0], _WIDE)
        if stride == 1:
            return data.load(at, count)
        mask = k.first_lanes(self._lanes if count is None else count, self._lanes)
        return (data + at * stride).gather(k.iota(self._lanes) * stride, mask)


@described_kernel
def rowwise(k: Builder, recipe: Recipe) -> None:
    operands, out = Operands(k, recipe), k.pointer("out", recipe.dtype)
    rows, share = k.integer("rows"), _rows_of_a_task(recipe)
    with k.tasks() as task, k.loop(task * share, minimum((task + 1) * share, rows)) as row:
        with contextlib.ExitStack() as loops:
            places = [loops.enter_context(k.loop(0, size)) for size in recipe.shape[:-1]]
            target = out + row * recipe.row
            for dim, place in enumerate(places):
                target += place * math.prod(recipe.shape[dim + 1 :])
            line = Line(k, recipe, operands.at(row, places))
            line.reduce_all(recipe.formula)
            for _, at, count, value in line.vectors(recipe.formula, recipe.shape[-1], 2):
                target.store(at, value, count)


@described_kernel
def rowwise_pool(k: Builder, recipe: Recipe, how: str) -> None:
    """The "sum", "mean" or "amax" over each item's rows, of a pointwise formula on rows of one dim."""
    operands, out, offsets = Operands(k, recipe), k.pointer("out", recipe.dtype), k.pointer("offsets", torch.int64)
    (neutral, combine), lanes = _COMBINE["amax" if how == "amax" else "sum"], k.lanes(_WIDE)
    width, parts = recipe.shape[0], k.integer("parts")

    def pool(item: Value, starts: list[Value], count: Value | None) -> None:
        first, last = offsets[item], offsets[item + 1]
        totals = [k.variable(k.vector(neutral, _WIDE)) for _ in starts]
        with k.blocks(first, last, _POOLED_ROWS) as (block, size):
            partials = [k.variable(k.vector(neutral, _WIDE)) for _ in starts]
            with k.loop(block, block + size) as row:
                line = Line(k, recipe, operands.at(row, []))
                for at, partial in zip(starts, partials, strict=True):
                    partial.set(combine(partial, line.value(recipe.formula, 0, at, count, {})))
            for total, partial in zip(totals, partials, strict=True):
                total.set(combine(total, partial))
        for at, total in zip(starts, totals, strict=True):
            result = total / (last - first).to(_WIDE) if how == "mean" else total.get()
            (out + item * recipe.row).store(at, result, count)

    with k.tasks() as task:
        item, start = task // parts, task % parts * _POOLED_VECTORS * lanes
        is_whole = start + _POOLED_VECTORS * lanes <= width
        with k.when(is_whole):
            pool(item, [start + n * lanes for n in range(_POOLED_VECTORS)], None)
        with k.when(~is_whole), k.blocks(start, maximum(start, width), lanes) as (at, count):
            pool(item, [at], count)


def _rows_of_a_task(recipe: Recipe) -> int:
    return max(_TASK_CELLS // math.prod(recipe.shape), 1)


def rowwise_launch(recipe: Recipe, rows: int) -> Launch:
    """It takes the recipe's `arguments`."""
    tasks, work = -(-rows // _rows_of_a_task(recipe)), 4 * rows * math.prod(recipe.shape)
    return Launch(rowwise(recipe), tasks, work, recipe.arguments, rows=rows)


def pool_launch(recipe: Recipe, how: str, offsets: torch.Tensor) -> Launch:
    code = rowwise_pool(recipe, how)
    parts = -(-recipe.shape[0] * _WIDE.itemsize // (_POOLED_VECTORS * code.target.vector_bytes))
    tasks, work = (len(offsets) - 1) * parts, 4 * int(offsets[-1]) * recipe.shape[0]
    return Launch(code, tasks, work, recipe.arguments, offsets=offsets, parts=parts)
