"""Batch, group and instance norm, over real elements only."""

from typing import Any

import torch
import torch.nn.functional as F

from ...kernels import tokenwise
from ..dispatch import Op, mixes_items, rule
from ..form import STATIC
from ..rearrange import with_static
from ..tensor import RaggedTensor, mark, stored


def _channels_first(op: Op, x: RaggedTensor) -> RaggedTensor:
    x = with_static(x, [1], spare=2)
    if x._form.dims[1] != STATIC:
        raise mixes_items(op, "needs the channels in dim 1, which here is the batch or ragged. Transpose the input")
    return x


def _affine(x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor:
    spatial = [1] * (x.dim() - 2)
    x = x if weight is None else x * weight.view(-1, *spatial)
    return x if bias is None else x + bias.view(-1, *spatial)


def _standardised(x: torch.Tensor, dims: list[int], eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
    return (x - mean) * (variance + eps).rsqrt(), mean


@rule(F.batch_norm)
def batch_norm(
    op: Op,
    x: RaggedTensor,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> RaggedTensor:
    x = _channels_first(op, x)
    values, at, parameters = stored(x), x._form.stored_dim(1), (running_mean, running_var, weight, bias)
    usual = all(p is not None and p.shape == values.shape[1:] and p.dtype == values.dtype for p in parameters)
    if not training and usual and values.itemsize >= 4 and tokenwise.is_large_inference(values, *parameters):
        scale = weight * (running_var + eps).rsqrt()
        return mark(tokenwise.scale_and_shift(values, scale, bias - running_mean * scale), x._form)
    return mark(op(values.movedim(at, 1), *parameters, training, momentum, eps).movedim(1, at), x._form)


@rule(F.group_norm)
def group_norm(
    op: Op, x: RaggedTensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    x = _channels_first(op, x)
    if x._form.batch_dim:
        return NotImplemented
    grouped = x.unflatten(1, (num_groups, -1))
    return _affine(_standardised(grouped, list(range(2, grouped.dim())), eps)[0].flatten(1, 2), weight, bias).to(
        x.dtype
    )


@rule(F.instance_norm)
def instance_norm(
    op: Op,
    x: RaggedTensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    x = _channels_first(op, x)
    if not use_input_stats:
        return F.batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    dims = list(range(2, x.dim()))
    if x._form.batch_dim or not dims:
        raise mixes_items(op, "needs a batch dim, then channels, then spatial dims")
    result, mean = _standardised(x, dims, eps)
    with torch.no_grad():
        if running_mean is not None:
            running_mean.lerp_(mean.flatten(1).mean(0).to(running_mean), momentum)
        if running_var is not None:
            running_var.lerp_(x.var(dims).mean(0).to(running_var), momentum)
    return _affine(result, weight, bias).to(x.dtype)
