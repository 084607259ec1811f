"""The specification of an int8 product. Each token is rounded to 256 levels between its own extremes."""

import torch
import torch.nn.functional as F

from ..quantised import BLOCK, Quantised, padded, rotated


def rounded(x: torch.Tensor, is_rotated: bool) -> torch.Tensor:
    """The fp32 tokens that the product sees in place of these."""
    inputs = x.size(-1)
    x = rotated(x.float()) if is_rotated else F.pad(x.float(), (0, padded(inputs) - inputs))
    low, high = x.aminmax(dim=-1, keepdim=True)
    step = (high - low).clamp(min=1e-30) / 255
    x = low + step * ((x - low) / step).round()
    return (rotated(x) / BLOCK if is_rotated else x)[..., :inputs]


def multiply(x: torch.Tensor, weight: Quantised, bias: torch.Tensor | None) -> torch.Tensor:
    """It is exact where the inputs are whole blocks. Otherwise the kernel also has the padding's rounding."""
    bias = None if bias is None else bias.float()
    return F.linear(rounded(x, weight.pattern is None), weight.matrix(), bias).to(x.dtype)
