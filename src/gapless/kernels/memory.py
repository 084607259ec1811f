"""Memory for a kernel's results."""

import ctypes
import functools
import mmap
from collections.abc import Callable, Sequence

import torch

_CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20
LARGE_BYTES = 2 * _HUGE_PAGE


def new_result(shape: Sequence[int], dtype: torch.dtype, order: torch.memory_format | None = None) -> torch.Tensor:
    """An uninitialised CPU tensor. A large one asks Linux for huge pages, as NumPy's arrays do.

    Large blocks come fresh from the system, and faulting them in 4 KiB at a time takes several times
    as long as a memory-bound kernel takes to fill them.
    """
    result = torch.empty(size=shape, dtype=dtype, device=_CPU, memory_format=order)  # by name, it is parsed faster
    if result.nbytes >= LARGE_BYTES and (advise := _madvise()):
        skip = -result.data_ptr() % _HUGE_PAGE
        whole = (result.nbytes - skip) // _HUGE_PAGE * _HUGE_PAGE
        advise(result.data_ptr() + skip, whole, mmap.MADV_HUGEPAGE)  # only advice: failure changes nothing
    return result


def unit_stride(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if its last dim is contiguous, else a copy in which it is."""
    return tensor if tensor.stride(-1) == 1 or tensor.size(-1) <= 1 else tensor.contiguous()


@functools.cache
def _madvise() -> Callable[[int, int, int], int] | None:
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return madvise
