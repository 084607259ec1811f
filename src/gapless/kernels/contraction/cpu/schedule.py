"""Where each block lives while a kernel works on it, when it moves, and how each path holds its coefficients."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ..plan import SAMPLE, SHARED, Block, Contraction, Path, Terms
from .staging import Shape
from .table import Tables


class Settings(NamedTuple):
    lanes: int
    held: str | None  # the kind of node that edges are sorted by: its blocks stay in scratch memory
    batch: int  # samples that go through each path together
    budget: int  # of FMAs in straight-line code
    is_recast: bool = False  # for the channel-wise convolution's kernel, where a path takes the whole batch at once


@dataclass(eq=False)
class Place:
    """One view of a block of an operand or of a result."""

    number: int
    is_result: bool
    rows: str
    offset: int
    shape: Shape
    is_direct: bool  # worked on where it is
    steps: list[int] = field(default_factory=list)
    slot: int = 0  # where it starts in scratch memory
    per_sample: int = 0  # the distance between the samples' copies there
    is_replaced: bool = False  # by the first step that writes it, so that it needs no clearing
    is_added: bool = False  # to what the result already holds


class Step(NamedTuple):
    path: Path
    sources: list[Place | None]
    results: list[Place | None]
    tables: dict[int, tuple[int, ...]] | None  # for each factor with a result; None for immediates
    shares_matrix: bool  # so that the samples take turns with each part of it
    skipped: Place | None  # one number for each repeat, such as a one-hot vector's: where it is 0, nothing is added


def inner_terms(path: Path) -> Terms:
    """Of a path without its matrix, where the last factor stands for what the matrix maps from."""
    return path.terms.without(len(path.factors) - 2) if path.mixed else path.terms


def inner_wanted(path: Path) -> list[bool]:
    """For each factor of `inner_terms`, whether the derivative by it is needed."""
    wanted = [factor.result is not None for factor in path.factors]
    return [*wanted[:-2], any(wanted[-2:])] if path.mixed else wanted


class Schedule:
    def __init__(self, contraction: Contraction, settings: Settings) -> None:
        self.contraction, self.settings, self.tables = contraction, settings, Tables()
        self._places: dict[tuple[bool, int, int, Shape], Place] = {}
        unrolled = _unrolled(contraction.paths, math.inf if settings.is_recast else settings.budget)
        self.steps = [self._step(n, path, unrolled) for n, path in enumerate(contraction.paths)]
        self.places = sorted(self._places.values(), key=lambda place: place.steps[-1])  # the order of closing
        self._settle_results()
        self.scratch = self._allocate()

    def __repr__(self) -> str:
        return f"Schedule({self.contraction}, {self.settings})"

    def covers(self, result: int) -> bool:
        """Whether the kernel writes all of a result."""
        spans = {f.block.offset: p.span(f.block) for p, f in self.contraction.factors() if f.result == result}
        return sum(spans.values()) == self.contraction.results[result].size

    def is_brief(self, place: Place) -> bool:
        """Whether it is opened and closed for each sample, not for each node or task."""
        return place.rows not in (SHARED, self.settings.held)

    def _step(self, number: int, path: Path, unrolled: set[object]) -> Step:
        sources = [self._place(number, path, f.block, f.source, False) for f in path.factors]
        results = [self._place(number, path, f.block, f.result, True) for f in path.factors]
        tables = None
        if _code_key(path) not in unrolled:
            dims = [factor.block.dim for factor in path.factors]
            dims = dims[:-2] + dims[-1:] if path.mixed else dims
            wanted = [n for n, flag in enumerate(inner_wanted(path)) if flag]
            tables = {n: self.tables.add(inner_terms(path), tuple(dims), n) for n in wanted}
        shares = bool(path.mixed) and all(p.rows == SHARED for p in (sources[-2], results[-2]) if p)
        return Step(path, sources, results, tables, shares, self._skipped(path, sources) if shares else None)

    def _skipped(self, path: Path, sources: list[Place | None]) -> Place | None:
        """An operand with just one number for each repeat, such as a one-hot vector, and no result in this path."""
        for (block, _, result), place in zip(path.factors, sources, strict=True):
            is_single = result is None and block.dim == 1 and not block.channel and not block.mixed
            if place and is_single and 1 < place.shape.repeats == self.contraction.operands[place.number].size:
                return place
        return None

    def _place(self, step: int, path: Path, block: Block, number: int | None, is_result: bool) -> Place | None:
        if number is None:
            return None
        components, channels, repeats, mixed = path.axes(block)
        shape = Shape(*components, *(mixed if block.mixed and not block.channel else channels), *repeats)
        is_matrix, is_scalar = bool(block.mixed and block.channel), not shape.channel
        direct = is_matrix or shape.is_staged_form(self.settings.lanes) or (is_scalar and not is_result)
        rows = (self.contraction.results if is_result else self.contraction.operands)[number].rows
        direct |= self.settings.is_recast and shape.channel == 1 and rows not in (SHARED, self.settings.held)
        place = Place(number, is_result, rows, block.offset, shape, direct)
        place = self._places.setdefault((is_result, number, block.offset, shape), place)
        place.steps.append(step)
        return place

    def _settle_results(self) -> None:
        """Paths may see one block in different shapes. Those are summed apart, and added up as they are closed."""
        views = defaultdict(list)
        for place in self.places:
            if place.is_result:
                views[place.number, place.offset].append(place)
        for same in views.values():
            for place in same:
                step = self.steps[place.steps[0]]
                starts_zero = place.rows not in (SAMPLE, self.settings.held)
                place.is_direct &= len(same) == 1 or starts_zero
                place.is_added = starts_zero or place is not same[0]
                whole = (step.path.repeats == 1 or place.shape.repeat > 0) and not step.skipped
                whole &= bool(place.shape.channel) or not self.settings.is_recast
                place.is_replaced = whole and self.is_brief(place) and not (place.is_direct and starts_zero)

    def _allocate(self) -> int:
        """A slot is reused as soon as it is closed, so that it stays in L1. Returns the elements that all take."""
        end, lanes = 0, self.settings.lanes
        free: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by size: each slot, and the last step to use it
        for place in sorted(self.places, key=lambda place: place.steps[0]):
            if place.is_direct:
                continue
            size = place.shape.repeats * place.shape.dim * place.shape.width(lanes)
            first, last = place.steps[0], place.steps[-1]
            if not self.is_brief(place):
                place.slot, end = end, end + size
                continue
            if first != last or self.steps[first].shares_matrix or self.settings.is_recast:
                place.per_sample, size = size, size * self.settings.batch
            # A recast contraction's neighbouring steps may run as one.
            found = next((entry for entry in free[size] if entry[1] < first and not self.settings.is_recast), None)
            if found:
                free[size].remove(found)
            place.slot, end = (found[0], end) if found else (end, end + size)
            free[size].append((place.slot, last))
        return end


def _code_key(path: Path) -> tuple[Terms, int, tuple[bool, ...]]:
    """Paths that agree on this mostly share their code."""
    return inner_terms(path), path.channels, tuple(inner_wanted(path))


def fits(contraction: Contraction, budget: int) -> bool:
    """Whether all paths get immediates."""
    return _unrolled(contraction.paths, budget) == set(map(_code_key, contraction.paths))


def _unrolled(paths: tuple[Path, ...], budget: float) -> set[object]:
    """The paths that get immediates: the shortest, which gain the most, until the budget is spent."""
    sizes = {_code_key(path): len(path.terms.coefficients) * sum(inner_wanted(path)) for path in paths}
    ordered = sorted(sizes, key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[key] for key in ordered)
    return {key for key, total in zip(ordered, totals, strict=True) if total <= budget}
