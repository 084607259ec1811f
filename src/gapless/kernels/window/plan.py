"""Where a sliding window's taps fall, in items of different sizes."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ..offsets import Integers, running_sum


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

    def tables(self, rows: range, adjoint: bool) -> tuple[Integers, Integers]:
        """The item of each of a result's `rows`, which are windows or, with `adjoint`, cells; and a row for each item.

        That holds where the item starts in the result and in the source, then its sizes in each.
        """
        own, other = (x.numpy() for x in (self[:2] if adjoint else self[1::-1]))
        starts = running_sum(own.prod(axis=1))
        items = np.repeat(np.arange(len(own)), np.diff(np.clip(starts, rows.start, rows.stop)))
        return items, np.column_stack((starts[:-1], running_sum(other.prod(axis=1))[:-1], own, other))
