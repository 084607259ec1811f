"""The features of an atom, as a linear function of what the nonlinear layers give.

A linear layer is read by calling it on unit vectors, so its normalisation, bias and dependence on the element all come
from the package's own code. Linear layers in a row are multiplied into one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..equivariant.irreps import Irrep, Irreps
from .errors import Unsupported

# A *kind* numbers an atom's element, and the head where a model has several: `head * elements + element`.
Linear = Callable[[torch.Tensor, int], torch.Tensor]  # of fp64 rows in e3nn's layout, and their kind


class Source:
    """A layer that is not linear in the features, and what it reads."""

    def __init__(self, x: Features, irreps: Irreps) -> None:
        self.x, self.irreps = x, irreps

    def features(self) -> Features:
        terms = [(self, irrep) for irrep in dict.fromkeys(irrep for mul, irrep in self.irreps if mul)]

        def affine(kind: int) -> Affine:
            matrices = {term: torch.eye(self.irreps.count(term[1]), dtype=torch.float64) for term in terms}
            return Affine(torch.zeros(self.irreps.dim, dtype=torch.float64), matrices)

        return Features(self.irreps, terms, affine)


Term = tuple[Source, Irrep]


class Affine(NamedTuple):
    bias: torch.Tensor  # a row in e3nn's layout
    matrices: dict[Term, torch.Tensor]  # from the source's channels of the irrep to the features'


class Features:
    def __init__(self, irreps: Any, terms: list[Term], affine: Callable[[int], Affine]) -> None:
        self.irreps, self.terms = Irreps(irreps), terms
        self.affine = functools.lru_cache(maxsize=1)(affine)  # a network reads all its layers for one kind at a time

    @staticmethod
    def constant(irreps: Any, row: Callable[[int], torch.Tensor]) -> Features:
        """Features that depend on the kind alone."""
        return Features(irreps, [], lambda kind: Affine(row(kind).double().flatten(), {}))

    def mapped(self, function: Linear, irreps: Any) -> Features:
        """`function` must be equivariant, and linear but for a bias."""
        irreps = Irreps(irreps)
        terms = [term for term in self.terms if irreps.count(term[1])]
        used = {irrep: _first_components(self.irreps, irrep) for _, irrep in terms}

        def affine(kind: int) -> Affine:
            before = self.affine(kind)
            # Irreps don't mix, so one row can probe a channel of each.
            probes = torch.zeros(2 + max(map(len, used.values()), default=0), self.irreps.dim, dtype=torch.float64)
            probes[1] = before.bias
            for places in used.values():
                probes[2 + torch.arange(len(places)), places] = 1
            found = function(probes, kind).double().reshape(len(probes), irreps.dim)
            responses = found[2:] - found[0]
            own = {ir: responses[: len(places), _first_components(irreps, ir)] for ir, places in used.items()}
            return Affine(found[1].clone(), {term: before.matrices[term] @ own[term[1]] for term in terms})

        return Features(irreps, terms, affine)

    def through(self, layer: Any) -> Features:
        """Of one of e3nn's linear layers."""
        return self.mapped(lambda x, _: layer(x), layer.irreps_out)

    def scaled(self, scale: Callable[[int], Any]) -> Features:
        return self.mapped(lambda x, kind: x * scale(kind), self.irreps)

    def padded(self, before: Irreps, after: Irreps) -> Features:
        """With zeros for these irreps on each side."""
        return self.mapped(
            lambda x, _: torch.nn.functional.pad(x, (before.dim, after.dim)), before + self.irreps + after
        )

    def __add__(self, other: Features) -> Features:
        if self.irreps.simplify() != other.irreps.simplify():
            raise Unsupported(f"it adds features of {self.irreps} to ones of {other.irreps}.")
        terms = list(dict.fromkeys(self.terms + other.terms))

        def affine(kind: int) -> Affine:
            left, right = self.affine(kind), other.affine(kind)
            matrices = left.matrices | right.matrices
            for term in left.matrices.keys() & right.matrices.keys():
                matrices[term] = left.matrices[term] + right.matrices[term]
            return Affine(left.bias + right.bias, matrices)

        return Features(self.irreps, terms, affine)


def _first_components(irreps: Irreps, irrep: Irrep) -> torch.Tensor:
    """Where each channel of an irrep starts in a row of e3nn's layout."""
    entries = [place for place, entry in zip(irreps.slices(), irreps, strict=True) if entry.ir == irrep]
    return torch.cat([torch.arange(place.start, place.stop, irrep.dim) for place in entries])
