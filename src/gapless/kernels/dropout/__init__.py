"""Dropout that stores no mask."""

from typing import Any

import torch

from ...torch_private import is_transformed
from ..operator import FLOATS, Operator, require_alike


def new_seed() -> torch.Tensor:
    """Draws from torch's CPU generator, so `manual_seed` and activation checkpointing govern the masks."""
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device="cpu")


def dropout(x: torch.Tensor, p: float) -> torch.Tensor:
    """Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`."""
    if not x.is_cpu or x.dtype not in FLOATS or is_transformed():
        return torch.nn.functional.dropout(x, p)  # already fused on GPUs
    return _dropout(x, new_seed(), float(p))


def _run(x: torch.Tensor, seed: torch.Tensor, p: float) -> torch.Tensor:
    from . import cpu

    require_alike("dropout", x=x)
    return cpu.run(x, seed, p)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.p = inputs[2]


_dropout = Operator("dropout(Tensor x, Tensor seed, float p) -> Tensor", _run, lambda x, *_: x.new_empty(x.shape))
_dropout.differentiate(_save, lambda ctx, grad: (_dropout(grad, *ctx.saved_tensors, ctx.p), None, None))
