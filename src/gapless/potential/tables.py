"""Radial networks as tables of polynomials in the length, each checked against its network."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..kernels.memory import new_result
from ..kernels.potential.plan import DEGREES
from .errors import Unsupported
from .layers import Radial
from .layout import lanes_of, odd_lines

CLOSEST = 1 / 32  # of the cutoff. Tables are not checked under this length
_TOLERANCES = {torch.float32: 3e-5, torch.float64: 1e-8}  # of the slopes' largest error, over their size
_LARGEST_TABLE, _KEPT = 128 << 20, 512 << 20  # bytes
_NEGLIGIBLE = 1e-25  # products with a smaller coefficient could be slow denormals
Function = Callable[[torch.Tensor], torch.Tensor]
Pair = tuple[int, int]  # the receiver's element and the sender's


class Table(NamedTuple):
    data: torch.Tensor  # a row for each interval
    density: float  # intervals for each unit of length


class Tables:
    """One convolution's tables, made as pairs of elements turn up. Pairs with the same functions share one.

    Radial function `n` goes to channel `channels[n]`, times the length to the power `powers[n]`.
    """

    def __init__(
        self, radial: Radial, cutoff: float, channels: dict[int, int], powers: dict[int, int], dtype: torch.dtype
    ) -> None:
        self._radial, self._cutoff, self._dtype = radial, cutoff, dtype
        self._used, self._channels = torch.tensor(list(channels)), torch.tensor(list(channels.values()))
        self._powers = torch.tensor([powers[n] for n in channels])
        self._vectors = max(channels.values()) // lanes_of(dtype) + 1
        self.interval_size = odd_lines(self._vectors * lanes_of(dtype) * (DEGREES[dtype] + 1), dtype)
        self._keys: dict[Pair, int] = {}
        self._tables: dict[int, Table] = {}

    def of(self, pairs: Sequence[Pair]) -> list[Table]:
        for pair in pairs:
            if pair not in self._keys:
                samples = self._function(pair, torch.linspace(0.03, 0.99, 25, dtype=torch.float64) * self._cutoff)
                self._keys[pair] = hash((samples.numpy().tobytes(), self._radial.seam(*pair)))
        wanted = {self._keys[pair]: pair for pair in pairs}
        if sum(table.data.nbytes for table in self._tables.values()) > _KEPT:
            self._tables = {key: table for key, table in self._tables.items() if key in wanted}
        for key, pair in wanted.items():
            if key not in self._tables:
                self._tables[key] = self._build(pair)
        return [self._tables[self._keys[pair]] for pair in pairs]

    def _function(self, pair: Pair, lengths: torch.Tensor) -> torch.Tensor:
        found = self._radial.function(lengths, *pair).double().reshape(len(lengths), -1)[:, self._used]
        return found * lengths[:, None] ** self._powers if self._powers.any() else found

    def _build(self, pair: Pair) -> Table:
        """Shortens the intervals until the slopes are right. One of them always ends at the seam."""
        function, seam = functools.partial(self._function, pair), self._radial.seam(*pair)
        degree, tolerance, density = DEGREES[self._dtype], _TOLERANCES[self._dtype], 64 / self._cutoff
        while density * self._cutoff * self.interval_size * self._dtype.itemsize <= _LARGEST_TABLE:
            density = math.ceil(density * seam) / seam
            coefficients = _fit(function, math.ceil(self._cutoff * density - 1e-9), density, degree)
            error = _slope_error(function, coefficients, density, self._cutoff)
            if error <= tolerance:
                return Table(self._packed(coefficients), density)
            density *= min(4, 1.1 * (error / tolerance) ** (1 / degree))
        raise Unsupported("a radial network is not smooth enough for a table.")

    def _packed(self, coefficients: torch.Tensor) -> torch.Tensor:
        intervals, powers, _ = coefficients.shape
        spread = coefficients.new_zeros(intervals, powers, self._vectors * lanes_of(self._dtype))
        spread[:, :, self._channels] = torch.where(coefficients.abs() < _NEGLIGIBLE, 0, coefficients)
        data = new_result((intervals, self.interval_size), self._dtype)
        data[:, : spread[0].numel()] = spread.unflatten(2, (self._vectors, -1)).transpose(1, 2).flatten(1)
        return data


def _lengths(intervals: int, density: float, places: np.ndarray) -> torch.Tensor:
    """`(intervals, places)`, for places from -1 to 1 in each interval."""
    return torch.from_numpy((np.arange(intervals)[:, None] + (places + 1) / 2) / density)


def _fit(function: Function, intervals: int, density: float, degree: int) -> torch.Tensor:
    """`(intervals, powers, functions)`. It interpolates at both ends of each interval, so the table is continuous."""
    places = -np.cos(np.pi * np.arange(degree + 1) / degree)
    lengths = _lengths(intervals, density, places).clamp(min=1e-6)  # many bases divide by the length
    values = function(lengths.flatten()).unflatten(0, lengths.shape)
    return torch.from_numpy(np.linalg.inv(np.vander(places, increasing=True))) @ values


def _slope_error(function: Function, coefficients: torch.Tensor, density: float, cutoff: float) -> float:
    """Near each interval's ends, where it is largest. Where the functions are flat, it is over their usual slope."""
    places, step = np.array([-0.99, 0.99]), min(1e-6 * cutoff, 0.002 / density)
    lengths = _lengths(len(coefficients), density, places).flatten()
    derivatives = np.polynomial.polynomial.polyval(
        places, np.polynomial.polynomial.polyder(np.eye(coefficients.size(1)))
    )
    found = (torch.from_numpy(derivatives.T) @ coefficients).flatten(0, 1) * (2 * density)
    checked = lengths >= CLOSEST * cutoff - 1 / density
    lengths, found = lengths[checked], found[checked]
    expected = (function(lengths + step) - function(lengths - step)) / (2 * step)
    sizes = expected.norm(dim=1)
    usual = max(float(sizes[lengths > cutoff / 4].mean()), 1e-3 * float(sizes.max()), 1e-30)
    return float(((found - expected).norm(dim=1) / sizes.clamp(min=usual)).nan_to_num(math.inf).max())
