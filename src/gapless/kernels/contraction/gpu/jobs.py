"""Cuts a contraction into jobs that each fit in a thread's registers, and groups those into kernels.

A job owns the blocks of the results that it adds to, so nothing is atomic. Where two jobs add to one block, each has a
copy of the result, and the copies are summed afterwards.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ....jit.gpu import power_of_two, tiles_in
from ..plan import SAMPLE, SHARED, Block, Contraction, Path, Terms

THREADS, _WARP = 128, 32
_LEAST_DOT = 16  # side of an operand of `tl.dot`
_JOB_TERMS, _JOB_SUMS = 1200, 64  # the most in a job: products, and sums that stay in registers to its end
_KERNEL_TERMS = 1200  # the time to compile grows with the square of the code


class View(NamedTuple):
    """A block of a result, with the size of each of its indices."""

    result: int
    block: Block
    sizes: tuple[int, ...]

    @property
    def is_scalar(self) -> bool:
        return not (self.block.channel or self.block.mixed)

    @property
    def is_matrix(self) -> bool:
        return bool(self.block.channel and self.block.mixed)


class Piece(NamedTuple):
    """Some derivatives of some terms of a path."""

    path: Path
    wanted: tuple[int, ...]

    @property
    def terms(self) -> int:
        return len(self.path.terms.coefficients) * len(self.wanted)

    def view(self, factor: int) -> View:
        block, _, result = self.path.factors[factor]
        assert result is not None
        return View(result, block, tuple(size for size, _ in self.path.axes(block)))


@dataclass
class Job:
    """A program has a tile of rows and lanes. A row is one of the `held` kind, and sums all the samples that it has.

    The indices in `spread` (u for channels, v for repeats, w for mixed channels) are shared out among the job's
    instances. A piece loops over its others.
    """

    held: str
    pieces: list[Piece]
    spread: dict[str, int]
    uses_dot: bool = False
    copies: dict[View, int] = field(default_factory=dict)  # which copy of its result each view goes to

    @property
    def terms(self) -> int:
        return sum(piece.terms for piece in self.pieces)

    @property
    def lanes(self) -> int:
        widest = max(max(piece.path.channels, piece.path.mixed) for piece in self.pieces)
        return power_of_two(widest, _LEAST_DOT if self.uses_dot else 1, _WARP)

    def step(self, index: str) -> int:
        return 1 if index == "v" else self.lanes

    def tiles(self, index: str) -> int:
        return tiles_in(self.spread.get(index, 1), self.step(index))

    @property
    def instances(self) -> int:
        return self.tiles("u") * self.tiles("v") * self.tiles("w")

    @property
    def rows(self) -> int:
        """A thread has one entry of each component, or eight of a matrix that each sample has its own of."""
        if self.uses_dot:
            return _LEAST_DOT
        has_matrices = any(piece.path.mixed for piece in self.pieces)
        return max(min(THREADS, 8 * THREADS // self.lanes if has_matrices else THREADS) // self.lanes, 1)

    def views(self) -> list[View]:
        return list(dict.fromkeys(piece.view(n) for piece in self.pieces for n in piece.wanted))

    def width_of(self, view: View) -> int:
        """The copies that it fills: a sum over channels has one for each tile of them."""
        return self.tiles("u") if view.is_scalar else 1


class Plan:
    def __init__(self, contraction: Contraction) -> None:
        self.contraction, fused, alone = contraction, defaultdict(list), defaultdict(list)
        for path in contraction.paths:
            for held, piece in self._passes(path):
                if path.repeats == 1 and not path.mixed:
                    fused[held, path.channels, path.factors[0].block].append(piece)
                else:
                    alone[held, piece.view(piece.wanted[0])].append(piece)
        jobs = [Job(held, run, {"u": size}) for (held, size, _), pieces in fused.items() for run in self._runs(pieces)]
        jobs += [self._owning(held, view, run) for (held, view), pieces in alone.items() for run in self._runs(pieces)]
        self.copies, self.covered = [1] * len(contraction.results), [False] * len(contraction.results)
        for result in range(len(contraction.results)):
            self._share_out(result, jobs)
        self.kernels = list(_kernels(jobs))

    def _passes(self, path: Path) -> Iterator[tuple[str, Piece]]:
        """A pass for each kind of row that is summed into. The samples' own results go along with the first."""
        kinds = {n: self.contraction.results[f.result].rows for n, f in enumerate(path.factors) if f.result is not None}
        passes: dict[Hashable, tuple[str, list[int]]] = {}
        for n, kind in kinds.items():
            if path.repeats > 1 or path.mixed:
                passes[n] = kind, [n]
            else:
                held = next((other for other in kinds.values() if other != SAMPLE), SAMPLE) if kind == SAMPLE else kind
                passes.setdefault(held, (held, []))[1].append(n)
        for held, wanted in passes.values():
            for terms in _parts(path.terms, max(_JOB_TERMS // len(wanted), 1)):
                yield held, Piece(path._replace(terms=terms), tuple(wanted))

    def _runs(self, pieces: list[Piece]) -> Iterator[list[Piece]]:
        """Pieces of the same blocks, as a second derivative has, share their results, so they stay together."""
        alike: dict[Hashable, list[Piece]] = defaultdict(list)
        for piece in pieces:
            alike[tuple(factor.block for factor in piece.path.factors), piece.path.terms].append(piece)
        run: list[Piece] = []
        for unit in alike.values():
            views = {piece.view(n) for piece in run + unit for n in piece.wanted}
            sums = sum(v.block.dim for v in views if v.is_scalar or self.contraction.results[v.result].rows != SAMPLE)
            if run and (sums > _JOB_SUMS or sum(piece.terms for piece in run + unit) > _JOB_TERMS):
                yield run
                run = []
            run += unit
        yield run

    def _owning(self, held: str, view: View, pieces: list[Piece]) -> Job:
        spread = {
            index: size for index, size, stride in zip("uvw", view.sizes[1:], view.block[3:], strict=True) if stride
        }
        matrices = [piece.path.factors[-2].source for piece in pieces if piece.path.mixed]
        return Job(held, pieces, spread, any(self.contraction.operands[n or 0].rows == SHARED for n in matrices))

    def _share_out(self, result: int, jobs: list[Job]) -> None:
        taken: list[tuple[range, int]] = []  # each view's entries, and one past its last copy
        written = 0
        for job, view in ((each, view) for each in jobs for view in each.views() if view.result == result):
            strides = view.block[2:]
            span = 1 + sum((size - 1) * stride for size, stride in zip(view.sizes, strides, strict=True))
            own = range(view.block.offset, view.block.offset + span)
            job.copies[view] = max(
                (end for them, end in taken if them.start < own.stop and own.start < them.stop), default=0
            )
            taken.append((own, job.copies[view] + job.width_of(view)))
            written += span * job.width_of(view) * (span == math.prod(view.sizes))
        self.copies[result] = max((end for _, end in taken), default=1)
        self.covered[result] = written == self.copies[result] * self.contraction.results[result].size


def _parts(terms: Terms, most: int) -> Iterator[Terms]:
    for first in range(0, len(terms.coefficients), most):
        cut = slice(first, first + most)
        yield Terms(terms.coefficients[cut], tuple(picks[cut] for picks in terms.picks))


def _kernels(jobs: list[Job]) -> Iterator[list[Job]]:
    """A kernel has the registers of its largest job, so those with matrices are kept apart."""

    def kind(job: Job) -> tuple[str, bool, bool]:
        return job.held, job.uses_dot, any(piece.path.mixed for piece in job.pieces)

    for _, alike in itertools.groupby(sorted(jobs, key=kind), kind):
        kernel, total = list[Job](), 0
        for job in alike:
            if kernel and total + job.terms > _KERNEL_TERMS:
                yield kernel
                kernel, total = [], 0
            kernel.append(job)
            total += job.terms
        yield kernel
