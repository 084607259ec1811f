"""What the GPU kernels need of a pattern, and whether they are worth running on it."""

import math
from typing import Any

import numpy as np
import torch

from ...devices import resident
from ..pattern import Pattern

FEW_TOKENS = 8
_LEAST_BLOCK, _MOST_BLOCK, _MOST_HEIGHT = 16, 64, 4

# Estimates from an H100's data sheet, not timings: multiplications a second, bytes a second, and seconds.
_DENSE = {torch.float64: 25e12, torch.float32: 25e12, torch.float16: 380e12, torch.bfloat16: 380e12}
_DENSE_TF32 = 180e12
_GATHERED = {1: 4.7e12, 2: 8e12, 4: 12e12}  # by the height of a group: L1 delivers 32 activations a cycle
_OF_BLOCKS = 0.5  # their share of the dense rate
_BANDWIDTH, _LAUNCH = 2.5e12, 1e-5


def block_of(pattern: Pattern) -> tuple[int, int]:
    """The blocks that go to tensor cores; or with a width of 1, the height of the groups that share their columns."""
    height, width = (math.gcd(side, size, _MOST_BLOCK) for side, size in zip(pattern.block, pattern.shape, strict=True))
    return (height, width) if min(height, width) >= _LEAST_BLOCK else (min(height, _MOST_HEIGHT), 1)


def height_of(pattern: Pattern) -> int:
    return min(block_of(pattern)[0], _MOST_HEIGHT)


def prefers_dense(pattern: Pattern, tokens: int, dtype: torch.dtype, groups: int | None) -> bool:
    """`groups` is None for a linear layer. The dense route pays for filling its matrix at each call."""
    settings: Any = torch.backends.cudnn.conv if groups else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    rate = _DENSE_TF32 if dtype == torch.float32 and settings.fp32_precision == "tf32" else _DENSE[dtype]
    cells, byte = pattern.rows * pattern.columns, dtype.itemsize / _BANDWIDTH
    dense = 3 * _LAUNCH + (2 * cells + 2 * pattern.count) * byte + cells * tokens / rate
    sparse = _LAUNCH + 2 * pattern.count * byte
    if not groups and block_of(pattern)[1] > 1:
        return dense < sparse + pattern.count * tokens / (_OF_BLOCKS * rate)
    if groups or tokens > FEW_TOKENS:
        sparse += 2 * _LAUNCH + 2 * tokens * (pattern.rows + (groups or 1) * pattern.columns) * byte
    return dense < sparse + pattern.count * tokens / _GATHERED[height_of(pattern)]


def arrays(pattern: Pattern, device: torch.device, *names: str, height: int = 1) -> dict[str, torch.Tensor]:
    """Each goes up once. `order` is the first row of each group of this height, the longest first."""

    def build(name: str) -> np.ndarray[Any, Any]:
        if name == "order":
            return height * np.argsort(-np.diff(pattern.offsets)[::height], kind="stable")
        if name == "corners":
            owners, (down, across) = pattern.row_of_each(), block_of(pattern)
            firsts = np.flatnonzero((owners % down == 0) & (pattern.indices % across == 0))
            return np.stack([owners[firsts], firsts], 1)
        return pattern.row_of_each() if name == "owners" else getattr(pattern, name)

    def upload(name: str) -> torch.Tensor:
        return pattern.derive(
            (name, height * (name == "order"), device), lambda: resident(build(name).astype(np.int32), device)
        )

    return {name: upload(name) for name in names}
