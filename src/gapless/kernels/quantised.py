"""A weight in int8, in the form that is the same on every CPU and that files hold.

Each output has a scale. It is chosen so that no sum of 16 bits overflows on CPUs that need those: of the weights
that share such a sum, the positive ones add up to at most 128, and so do the negative ones.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from .offsets import spans
from .spmm import Pattern

BLOCK = 64  # inputs that a rotation mixes. A weight is padded to whole blocks
MOST_INPUTS = 1 << 16
MOST_DENSITY = 0.355  # up to which the sparse kernel is the faster one
_LARGEST_SUM = 128


class Quantised(NamedTuple):
    """With a `pattern`, the `values` are its nonzeros. Otherwise they are `(outputs, padded inputs)`, and rotated."""

    values: torch.Tensor
    scales: torch.Tensor
    inputs: int
    pattern: Pattern | None

    @staticmethod
    def of(weight: torch.Tensor) -> Quantised:
        """Of a finite `(outputs, inputs)`."""
        weight, pattern = weight.detach().float(), None
        if 0 < int(weight.count_nonzero()) <= MOST_DENSITY * weight.numel():
            pattern = Pattern.of(weight)
            values = weight.flatten()[pattern.places()]
        else:
            values = rotated(weight) / BLOCK
        room = _LARGEST_SUM - (1 if pattern else 2)  # rounding adds up to a half for each weight of a sum
        scales = (_largest_sums(values, pattern) / room).clamp(min=torch.finfo(torch.float32).tiny)
        return Quantised((values / _of_each(scales, pattern)).round().to(torch.int8), scales, weight.size(1), pattern)

    def matrix(self) -> torch.Tensor:
        """The `(outputs, inputs)` that it stands for, in fp32."""
        values = self.values * _of_each(self.scales, self.pattern)
        if self.pattern is None:
            return rotated(values)[:, : self.inputs].contiguous()
        cells = values.new_zeros(self.pattern.rows * self.inputs).index_put_((self.pattern.places(),), values)
        return cells.view(self.pattern.shape)

    def can_overflow(self) -> bool:
        return bool((_largest_sums(self.values.float(), self.pattern) > _LARGEST_SUM).any())


def padded(inputs: int) -> int:
    return -(-inputs // BLOCK) * BLOCK


def rotated(x: torch.Tensor) -> torch.Tensor:
    """Each block of the last dim times Hadamard's matrix, which spreads an outlier over its block.

    Twice is the same as a factor of `BLOCK`. So rotating both a weight and its inputs leaves their product as it was.
    """
    blocks = F.pad(x, (0, padded(x.size(-1)) - x.size(-1))).unflatten(-1, (-1, BLOCK))
    return (blocks @ torch.from_numpy(_hadamard()).to(x)).flatten(-2)


@functools.cache
def _hadamard() -> np.ndarray[tuple[int, ...], np.dtype[np.float32]]:
    signs = [[(-1) ** (i & j).bit_count() for j in range(BLOCK)] for i in range(BLOCK)]
    return np.array(signs, np.float32)


def _of_each(scales: torch.Tensor, pattern: Pattern | None) -> torch.Tensor:
    return scales[:, None] if pattern is None else scales[torch.from_numpy(pattern.row_of_each())]


def _largest_sums(values: torch.Tensor, pattern: Pattern | None) -> torch.Tensor:
    """For each output. A sum takes a sparse row's nonzeros in twos; or inputs 0, 1, 4, 5, or 2, 3, 6, 7, of eight."""
    if pattern is None:
        eights = values.unflatten(1, (-1, 8))
        parts = [eights[..., at : at + 3 : 2] for at in (0, 1, 4, 5)]
        total, size = sum(parts[1:], parts[0]), sum((x.abs() for x in parts[1:]), parts[0].abs())
        return (size + total.abs()).amax((1, 2)) / 2
    rows, places = (torch.from_numpy(x) for x in spans(np.diff(pattern.offsets).astype(np.int64)))
    partners = torch.where(places % 2 == 1, values.roll(1), 0)
    sums = (values.abs() + partners.abs() + (values + partners).abs()) / 2
    return values.new_zeros(pattern.rows).scatter_reduce_(0, rows, sums, "amax")
