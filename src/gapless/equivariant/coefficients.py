"""Clebsch-Gordan coefficients in e3nn's real basis."""

import functools
import itertools
from math import comb, sqrt

import numpy as np
import torch


def clebsch_gordan(l1: int, l2: int, l3: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The `(2 l1 + 1, 2 l2 + 1, 2 l3 + 1)` tensor of norm 1 that rotations leave alone: e3nn's `wigner_3j`."""
    if not (all(type(n) is int for n in (l1, l2, l3)) and abs(l1 - l2) <= l3 <= l1 + l2):
        raise ValueError(
            f"degrees {l1}, {l2} and {l3} don't couple. They must be integers with |l1 - l2| <= l3 <= l1 + l2."
        )
    return torch.tensor(real_coefficients(l1, l2, l3), dtype=dtype or torch.get_default_dtype())


@functools.cache
def real_coefficients(l1: int, l2: int, l3: int) -> np.ndarray:
    found = np.einsum("abc,ai->ibc", _complex_coefficients(l1, l2, l3), _basis(l1))
    found = (_basis(l2).T @ found @ _basis(l3).conj()).real
    found[np.abs(found) < 1e-14 * np.abs(found).max()] = 0
    return found / np.linalg.norm(found)


def _complex_coefficients(l1: int, l2: int, l3: int) -> np.ndarray:
    """Up to a positive factor. In this form of Racah's formula the alternating sum is of integers, and so exact."""
    found, (a, b, c) = np.zeros((2 * l1 + 1, 2 * l2 + 1, 2 * l3 + 1)), (l1 + l2 - l3, l3 + l1 - l2, l3 - l1 + l2)
    for m1, m2 in itertools.product(range(-l1, l1 + 1), range(-l2, l2 + 1)):
        if abs(m1 + m2) <= l3:
            steps = range(min(a, l1 - m1, l2 + m2) + 1)
            total = sum((-1) ** n * comb(a, n) * comb(b, l1 - m1 - n) * comb(c, l2 + m2 - n) for n in steps)
            scale = comb(2 * l1, l1 - m1) * comb(2 * l2, l2 - m2) * comb(2 * l3, l3 - m1 - m2)
            found[l1 + m1, l2 + m2, l3 + m1 + m2] = sqrt(total**2 / scale) * (1 if total > 0 else -1)
    return found


def _basis(degree: int) -> np.ndarray:
    """Each real harmonic as a column of complex ones: sines first, cosines last. The phase makes couplings real."""
    m = np.arange(-degree, degree + 1)
    sign = np.where(m > 0, (-1.0) ** m, 1) / sqrt(2)
    basis = np.zeros((len(m), len(m)), dtype=complex)
    basis[degree + m, degree - abs(m)] = 1j * np.sign(m) * sign
    basis[degree + m, degree + abs(m)] = np.where(m == 0, 1, sign)
    return basis * (1, -1j, -1, 1j)[degree % 4]
