"""Token-wise ops for inference, on batches whose size torch's own kernels are slow at.

A packed batch's activations are larger than any that malloc reuses, so an op that allocates its own result spends most
of its time on page faults.
"""

import torch

from ..torch_private import is_observed, is_transformed
from .memory import LARGE_BYTES, new_result
from .operator import FLOATS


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
