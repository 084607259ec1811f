"""Reads a model's spherical harmonics as polynomials, with its own signs and normalisation."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch

from ..kernels.potential.plan import Harmonic
from .errors import Unsupported


class Harmonics:
    """The first polynomial is the constant 1. `powers` has the power of the length that each entry grows with."""

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor], degrees: list[int]) -> None:
        points = np.random.default_rng(0).standard_normal((8 * (max(degrees) + 1) ** 2, 3))
        points /= np.linalg.norm(points, axis=1, keepdims=True)
        near, far = (function(torch.from_numpy(points * length)).double().numpy() for length in (1, 2))
        polynomials: list[Harmonic] = [(((), 1.0),)]
        self.columns: dict[int | None, range] = {None: range(1)}
        self.powers: dict[int | None, int] = {None: 0}
        for entry, degree in enumerate(degrees):
            first = len(polynomials) - 1
            values, doubled = (each[:, first : first + 2 * degree + 1] for each in (near, far))
            self.columns[entry] = range(1 + first, 2 + first + 2 * degree)
            self.powers[entry] = round(math.log2(np.linalg.norm(doubled) / np.linalg.norm(values)))
            polynomials += _fitted(points, values, degree)
        self.polynomials = tuple(polynomials)


def _fitted(points: np.ndarray, values: np.ndarray, degree: int) -> list[Harmonic]:
    monomials = list(itertools.combinations_with_replacement(range(3), degree))
    basis = np.stack([points[:, list(monomial)].prod(1) for monomial in monomials], 1)
    coefficients = np.linalg.lstsq(basis, values, rcond=None)[0]
    if not np.allclose(basis @ coefficients, values, rtol=0, atol=1e-9):
        raise Unsupported("its edges' attributes are not spherical harmonics.")
    # Rounding makes the kernel's text, and so its key in the cache, the same on each machine.
    return [
        tuple((monomial, value) for monomial, value in zip(monomials, column.round(12).tolist(), strict=True) if value)
        for column in coefficients.T
    ]
