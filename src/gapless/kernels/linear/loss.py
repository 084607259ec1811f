"""A vocabulary's product fused with the cross entropy. Only a few rows of logits exist at a time."""

from typing import Any

import torch
import torch.nn.functional as F

from ...torch_private import is_observed, is_transformed
from . import linear, matmul

_MOST_LOGITS = 1 << 23  # at a time
_LEAST_ROWS = 128  # likewise: with fewer, the products wait for the weight


def summed_loss(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, labels: torch.Tensor) -> torch.Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias), labels, reduction="sum")`, in fp32 at least. No label is ignored."""
    if x.dtype == torch.float16 or is_transformed() or is_observed():  # fp16's gradients need the loss's scale first
        return _unfused(x, weight, bias, labels)
    return _Loss.apply(x, weight, bias, labels)


def _widened(logits: torch.Tensor) -> torch.Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _unfused(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(_widened(linear(x, weight, bias)), labels, reduction="sum")


class _Loss(torch.autograd.Function):
    """The loss is one number, so the gradients are computed with it, while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, labels: torch.Tensor
    ) -> torch.Tensor:
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        losses, of_x, of_weight, of_bias = [], [], None, None
        parts = max(len(x) // max(_MOST_LOGITS // len(weight), _LEAST_ROWS), 1)
        for rows, own in zip(x.tensor_split(parts), labels[:, None].tensor_split(parts), strict=True):
            logits = _widened(linear(rows, weight, bias))
            picked = logits.sub_(logits.amax(1, keepdim=True)).gather(1, own)
            sums = logits.exp_().sum(1, keepdim=True)
            losses.append((sums.log() - picked).sum())
            logits.div_(sums).scatter_add_(1, own, torch.full_like(picked, -1))
            if needs_bias:
                of_bias = _added(of_bias, logits.sum(0))
            grads, wide = logits.to(x.dtype), logits.dtype
            del logits
            if needs_x:
                of_x.append(matmul(grads, weight, wide))
            if needs_weight:
                of_weight = _added(of_weight, matmul(grads.T, rows, wide))
        ctx.save_for_backward(x, weight, bias, labels, torch.cat(of_x) if needs_x else None, of_weight, of_bias)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, bias, labels, *grads = ctx.saved_tensors
        if torch.is_grad_enabled():  # these gradients will be differentiated
            operands = [None if each is None else each.view_as(each) for each in (x, weight, bias)]
            wanted = [each for each, known in zip(operands, grads, strict=True) if known is not None]
            found = iter(torch.autograd.grad(_unfused(*operands, labels), wanted, grad, create_graph=True))  # type: ignore[call-arg, arg-type]
            return *(None if known is None else next(found) for known in grads), None
        return *(None if known is None else (known * grad).to(x.dtype) for known in grads), None


def _added(total: torch.Tensor | None, part: torch.Tensor) -> torch.Tensor:
    return part if total is None else total.add_(part)
