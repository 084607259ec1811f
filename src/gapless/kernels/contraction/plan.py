"""Describes a sparse contraction. Every tensor product, and every derivative of one, is such a description.

A contraction is one number: a sum over samples, paths, channels and terms of a coefficient times one entry of each
factor. It is linear in each factor, and a kernel computes its derivatives by the factors that name a result.
A product's output is the derivative by a factor that has no values at all.
"""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ...cached import cached_property

# What an operand has a row for. On a graph, a sample is an edge, and picks the rows of its two nodes.
SAMPLE, SENDER, RECEIVER, SHARED = KINDS = ("sample", "sender", "receiver", "shared")
_FORMAT = 1  # of the text, which exported programs hold
MOST_COMPONENTS = 2**16
_NEGLIGIBLE = 1e-14  # beside a path's largest coefficient: rounding left where there should be zero
Edges = tuple[torch.Tensor, torch.Tensor]  # senders and receivers
Tree = Any  # a coefficient, or a dict from the next factor's components to trees


class OutOfRange(IndexError):
    """An edge names a node that doesn't exist."""


class Operand(NamedTuple):
    rows: str
    size: int


class Block(NamedTuple):
    """Where a factor's entries are in a row. A stride of 0 means that the factor lacks that index."""

    offset: int
    dim: int  # the components, which the terms pick
    component: int
    channel: int = 0  # the index that lies along the lanes
    repeat: int = 0  # a second multiplicity, which is looped over
    mixed: int = 0  # the output channel of a path whose weights mix channels


class Factor(NamedTuple):
    block: Block
    source: int | None  # the operand that holds its values
    result: int | None  # where the derivative by it is added


@dataclass(frozen=True)
class Terms:
    """The nonzero coefficients, and for each factor the component that each of them picks."""

    coefficients: tuple[float, ...]
    picks: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(dense: np.ndarray) -> Terms:
        """From an array with an axis for each factor."""
        picks = np.nonzero(np.abs(dense) > _NEGLIGIBLE * np.abs(dense).max(initial=0))
        return Terms(tuple(dense[picks].tolist()), tuple(tuple(pick.tolist()) for pick in picks))

    def without(self, factor: int) -> Terms:
        return Terms(self.coefficients, self.picks[:factor] + self.picks[factor + 1 :])

    def nested(self, order: Sequence[int]) -> Tree:
        """Groups the terms by the components of each of these factors in turn, as in Horner's rule."""
        tree: dict[int, Any] = {}
        terms = zip(self.coefficients, *(self.picks[n] for n in order), strict=True)
        for coefficient, *picks in sorted(terms, key=lambda term: term[1:]):
            branch = tree
            for pick in picks[:-1]:
                branch = branch.setdefault(pick, {})
            branch[picks[-1]] = branch.get(picks[-1], 0.0) + coefficient
        return tree


class Path(NamedTuple):
    """With `mixed` channels, the last two factors are the matrix `(channel, mixed)` and what it maps to."""

    factors: tuple[Factor, ...]
    terms: Terms
    channels: int
    repeats: int = 1
    mixed: int = 0

    def axes(self, block: Block) -> list[tuple[int, int]]:
        """The size and the stride of each index of a block, in the order of its fields."""
        sizes = (block.dim, self.channels, self.repeats, self.mixed)
        return [(size if stride else 1, stride) for size, stride in zip(sizes, block[2:], strict=True)]

    def span(self, block: Block) -> int:
        return 1 + sum((size - 1) * stride for size, stride in self.axes(block))


@dataclass(frozen=True, eq=False)
class Contraction:
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]
    paths: tuple[Path, ...]

    @cached_property
    def text(self) -> str:
        """All of it in a string, which is how the operator takes it."""
        numbers = {terms: n for n, terms in enumerate(dict.fromkeys(path.terms for path in self.paths))}
        paths = [path._replace(terms=numbers[path.terms]) for path in self.paths]  # type: ignore[arg-type]
        tables = [(terms.coefficients, terms.picks) for terms in numbers]
        return json.dumps([_FORMAT, self.operands, self.results, paths, tables], separators=(",", ":"))

    def __repr__(self) -> str:
        """Different for each content, since it keys the kernel cache."""
        return f"Contraction({hashlib.sha256(self.text.encode()).hexdigest()[:32]})"

    @cached_property
    def on_graph(self) -> bool:
        return any(operand.rows in (SENDER, RECEIVER) for operand in self.operands + self.results)

    def factors(self) -> Iterator[tuple[Path, Factor]]:
        return ((path, factor) for path in self.paths for factor in path.factors)

    def derivative(self, given: Sequence[bool], wanted: Sequence[bool]) -> Contraction:
        """The gradients of the `wanted` operands. It takes the operands, then the `given` results' gradients."""
        seeds = {r: len(self.operands) + n for n, r in enumerate(_true(given))}
        outputs = {operand: n for n, operand in enumerate(_true(wanted))}
        paths = []
        for path, seeded in ((each, n) for each in self.paths for n in range(len(each.factors))):
            if (result := path.factors[seeded].result) in seeds:
                factors = [Factor(f.block, f.source, outputs.get(f.source)) for f in path.factors]  # type: ignore[arg-type]
                factors[seeded] = Factor(factors[seeded].block, seeds[result], None)
                paths.append(path._replace(factors=tuple(factors)))
        operands = self.operands + tuple(self.results[r] for r in seeds)
        return _pruned(operands, tuple(self.operands[n] for n in outputs), paths)

    def keeping(self, wanted: Sequence[bool]) -> Contraction:
        """The same with only some of its results."""
        kept = {result: n for n, result in enumerate(_true(wanted))}
        paths = [
            path._replace(factors=tuple(f._replace(result=kept.get(f.result)) for f in path.factors))  # type: ignore[arg-type]
            for path in self.paths
        ]
        return _pruned(self.operands, tuple(self.results[r] for r in kept), paths)


def _true(flags: Sequence[bool]) -> list[int]:
    return [n for n, flag in enumerate(flags) if flag]


def _pruned(operands: tuple[Operand, ...], results: tuple[Operand, ...], paths: list[Path]) -> Contraction:
    return Contraction(operands, results, tuple(p for p in paths if any(f.result is not None for f in p.factors)))


@functools.cache
def parse(text: str) -> Contraction:
    """The one checked object for this text."""
    try:
        version, operands, results, paths, tables = json.loads(text)
        if version != _FORMAT:
            raise ValueError(f"it has format {version}, and this gapless reads {_FORMAT}")
        terms = [Terms(tuple(map(float, values)), tuple(map(tuple, picks))) for values, picks in tables]
        found = Contraction(
            tuple(Operand(*operand) for operand in operands),
            tuple(Operand(*result) for result in results),
            tuple(
                Path(tuple(Factor(Block(*block), *ends) for block, *ends in factors), terms[number], *sizes)
                for factors, number, *sizes in paths
            ),
        )
        _check(found)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(f"this is not the text of a contraction: {error}.") from None
    return found


def _check(contraction: Contraction) -> None:
    """Kernels take their addresses from the description, so it must stay inside the operands."""
    if not all(rows in KINDS and _are_counts(size) for rows, size in contraction.operands + contraction.results):
        raise ValueError("an operand has no kind or size")
    for path in contraction.paths:
        blocks, count = [factor.block for factor in path.factors], len(path.terms.coefficients)
        sound = _are_counts(path.channels - 1, path.repeats - 1, path.mixed, count - 1, len(blocks) - 2)
        for (block, source, result), picks in zip(path.factors, path.terms.picks, strict=True):
            sound &= _are_counts(*block, *picks) and len(picks) == count and max(picks) < block.dim <= MOST_COMPONENTS
            sound &= block.component > 0 and (source is not None or _is_only_result(path, result))
            for number, among in ((source, contraction.operands), (result, contraction.results)):
                if number is not None:
                    sound &= _are_counts(number) and block.offset + path.span(block) <= among[number].size
        if path.mixed:
            *blocks, matrix, target = blocks
            sound &= matrix.dim == matrix.mixed == 1 and matrix.channel > 0 and path.factors[-2].source is not None
            sound &= target.mixed > 0 and not target.channel and not target.repeat
        if not sound or any(block.mixed for block in blocks):
            raise ValueError("a path reaches outside its operands")


def _are_counts(*numbers: object) -> bool:
    return all(type(number) is int and 0 <= number < 2**31 for number in numbers)


def _is_only_result(path: Path, result: int | None) -> bool:
    return result is not None and sum(factor.result is not None for factor in path.factors) == 1
