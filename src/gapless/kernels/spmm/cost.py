"""Whether a product is faster sparse or dense. It is an estimate, not a timing, so that a run repeats bit for bit.

Costs are in cycles of one core, fitted on Zen 3, Zen 4 and Ice Lake. Those of the matrix units come from the makers'
peak rates.
"""

import functools

import torch

from ...dtypes import compute_dtype
from ..linear import FEW_FOR_BLAS
from .pattern import Pattern
from .plan import plan_of

# Above this density, values are stored with their zeros: one token is then fastest dense, and has no time to
# build a dense matrix. It must not depend on the machine, since it sets the shape of a parameter.
MOST_COMPACT_DENSITY = 0.35
LEAST_SPARSITY = 0.4  # fewer zeros than this gain nothing, and may be there by chance

_DENSE_FMA, _DENSE_BYTE = 0.7, 0.06
_SLOW_DENSE_FMA, _FAST_DENSE_FMA = 1.2, 0.5  # MKL's with AVX-512, on AMD's CPUs and on Intel's
_SPARSE_FMA = {1: 1.3, 2: 1.05, 4: 0.9}  # by the height of a group
_SPARSE_VALUE, _TRANSPOSE, _MOVE = 1.0, 4.0, 3.0
_HALF_RATES = {  # of torch's dense product over fp32's, with the best instructions that the CPU has
    torch.bfloat16: {"amx-bf16": 7.0, "avx512bf16": 2.0, "bf16": 2.0, "avx512bw": 0.7},
    torch.float16: {"amx-fp16": 7.0, "avx512fp16": 1.0, "fullfp16": 2.0},
}
_EMULATED_RATE = 0.2


@functools.cache
def has_slow_blas() -> bool:
    """MKL, which torch calls, leaves much of AVX-512's rate unused on AMD's CPUs."""
    from ...jit.target import current_target

    return current_target().name == "avx512" and current_target().is_zen


def prefers_own_dense(pattern: Pattern, tokens: int) -> bool:
    """Whether fp32 values that are stored with their zeros are fastest in our own dense kernel."""
    if tokens <= FEW_FOR_BLAS:
        return True
    return has_slow_blas() and _is_faster(_DENSE_FMA, pattern, tokens, torch.float32, True)


def prefers_dense(pattern: Pattern, tokens: int, dtype: torch.dtype, stored_dense: bool, groups: int = 1) -> bool:
    """Whether torch's product is faster than the sparse one."""
    return _is_faster(_blas_fma(), pattern, tokens, dtype, stored_dense, groups)


def _blas_fma() -> float:
    from ...jit.target import current_target

    if has_slow_blas():
        return _SLOW_DENSE_FMA
    return _FAST_DENSE_FMA if current_target().is_intel_avx512 else _DENSE_FMA


def _is_faster(
    dense_fma: float, pattern: Pattern, tokens: int, dtype: torch.dtype, stored_dense: bool, groups: int = 1
) -> bool:
    """Counts the move between the two forms, where the values are stored in the other one."""
    from ...jit.target import current_target, host_features

    target = current_target()
    lanes, cells = target.vector_bytes // compute_dtype(dtype).itemsize, pattern.rows * pattern.columns
    rates = _HALF_RATES.get(dtype)
    rate = max((rates[name] for name in host_features() & set(rates)), default=_EMULATED_RATE) if rates else 1.0
    dense = cells * max(tokens / lanes * dense_fma / rate, dtype.itemsize * _DENSE_BYTE)
    vectors, fma = -(-tokens // lanes), _SPARSE_FMA[plan_of(pattern).heights[0]]
    if dtype == torch.bfloat16 and target.multiplies_pairs:
        fma /= _paired_rate(pattern, rate)
    sparse = pattern.count * max(_SPARSE_VALUE, vectors * fma if tokens > 1 else 0)
    sparse += (tokens > 1) * vectors * (pattern.rows + groups * pattern.columns) * _TRANSPOSE
    if stored_dense:
        return dense <= sparse + pattern.count * _MOVE + cells * dtype.itemsize * _DENSE_BYTE
    return dense + pattern.count * _MOVE + 2 * cells * dtype.itemsize * _DENSE_BYTE < sparse


def _paired_rate(pattern: Pattern, dense_rate: float) -> float:
    """Of our own bf16 products over fp32's."""
    from .cpu.tasks import matrix_depth

    if paired := pattern.paired():
        return max(dense_rate / 2, 2.0) if matrix_depth(paired) else 2.0
    return 1.5 if plan_of(pattern).heights[0] > 1 else 1.0
