"""Autocast for the rules that call a kernel, which torch's own casting never reaches."""

import torch


def cast_as_autocast(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The operands of a product in the dtype that autocast, if it is on, runs products in."""
    device = tensors[0].device.type
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors)
