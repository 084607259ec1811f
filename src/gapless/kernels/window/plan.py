"""Where a sliding window's taps fall, in items of different sizes."""

import math
from typing import NamedTuple

import torch


class Geometry(NamedTuple):
    """Tap `t` of window `w` reads cell `w * stride - padding + t * dilation`, along each axis."""

    cells: torch.Tensor  # (batch, axes): each item's size, on the host
    windows: torch.Tensor  # (batch, axes): how many windows it has along each axis
    size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    total_cells: int
    total_windows: int

    @property
    def taps(self) -> int:
        return math.prod(self.size)
