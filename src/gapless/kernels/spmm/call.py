"""The checked arguments of the sparse operators, as every back end takes them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..epilogue import Epilogue
from .pattern import Pattern
from .window import Window


class Product(NamedTuple):
    """With `adjoint`, the transposed matrix maps `x` back. `shape` is the result's."""

    x: torch.Tensor
    values: torch.Tensor
    bias: torch.Tensor | None
    pattern: Pattern
    window: Window | None
    shape: Sequence[int]
    adjoint: bool
    channels_last: bool
    epilogue: Epilogue  # with no operands

    @property
    def order(self) -> torch.memory_format:
        return torch.channels_last if self.window and self.channels_last else torch.contiguous_format

    def matrix(self) -> tuple[Pattern, torch.Tensor | None]:
        """The pattern that is multiplied by, and if it is transposed, where each of its values is in `values`."""
        pattern = grouped(self.pattern, self.window)
        return pattern.transposed(self.window.taps if self.window else 1) if self.adjoint else (pattern, None)


def grouped(pattern: Pattern, window: Window | None) -> Pattern:
    return pattern.block_diagonal(window.groups) if window else pattern
