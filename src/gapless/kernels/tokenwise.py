"""Token-wise ops for inference, on batches whose size torch's own kernels are slow at.

A packed batch's activations are larger than any that malloc reuses, so an op that allocates its own result spends most
of its time on page faults. With a few tokens, as in decoding, BLAS spends most of its time packing the weights.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from ..torch_private import is_observed, is_plain_inference, is_transformed
from .memory import LARGE_BYTES, new_result
from .operator import FLOATS
from .spmm.cost import FULL_TOKENS

_LEAST_WEIGHTS = 1 << 15  # with fewer, torch's shorter call wins


def is_large_inference(values: torch.Tensor, *others: torch.Tensor | None) -> bool:
    """Whether the ops here apply. They have no gradients."""
    if values.nbytes < LARGE_BYTES or not values.is_cpu or values.dtype not in FLOATS or not values.is_contiguous():
        return False
    tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (values, *others))
    return not (tracked or is_transformed() or is_observed())


def relu(values: torch.Tensor) -> torch.Tensor:
    return torch.clamp_min(values, 0, out=new_result(values.shape, values.dtype))


def scale_and_shift(values: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(shift, values, scale, out=new_result(values.shape, values.dtype))


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear`"""
    if not (is_plain_inference(x, weight, bias) and weight.dim() == 2 and weight.numel() >= _LEAST_WEIGHTS):
        return F.linear(x, weight, bias)
    (rows, columns), tokens = weight.shape, x.numel() // weight.size(1)
    fits = x.shape[-1:] == (columns,) and (bias is None or (bias.shape, bias.stride()) == ((rows,), (1,)))
    is_single = all(each is None or each.dtype == torch.float32 for each in (x, weight, bias))
    if not (fits and is_single and 0 < tokens <= FULL_TOKENS and weight.is_contiguous()):
        return F.linear(x, weight, bias)
    out = x.new_empty((*x.shape[:-1], rows))
    _launch(rows, columns, tokens)(x.contiguous(), weight, bias, out)
    return out


@functools.lru_cache(maxsize=1024)
def _launch(rows: int, columns: int, tokens: int) -> Callable[..., None]:
    from .spmm.cpu.full import full_launch

    return full_launch((rows, columns), tokens, columns, torch.float32, None)
