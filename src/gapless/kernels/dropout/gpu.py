"""The random generator for Triton kernels that drop. Dropout itself is already fused in torch on GPUs."""

import triton
import triton.language as tl

from .reference import MULTIPLIERS

_FIRST, _SECOND = map(tl.constexpr, MULTIPLIERS)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x *= _FIRST
    return (x ^ x >> 15) * _SECOND


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = _scramble(x ^ x >> 16)
    return x ^ x >> 16


@triton.jit
def dropout_factor(
    row: tl.tensor, column: tl.tensor, seed: tl.tensor, threshold: tl.tensor, gain: tl.tensor
) -> tl.tensor:
    """What each cell is multiplied by. The masks are those of `reference.keeps`, and so of the CPU."""
    low, high = seed.to(tl.uint32), (seed.to(tl.int64) >> 32).to(tl.uint32)
    row_key, column_key = _mix(_mix(row.to(tl.uint32) + low) ^ high), _mix(_mix(column.to(tl.uint32) + high) + low)
    return tl.where(_scramble(row_key ^ column_key).to(tl.int32, bitcast=True) >= threshold, gain, 0.0)
