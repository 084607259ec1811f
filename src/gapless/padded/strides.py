"""The strides that a tensor made from outputs has in the stock program. They decide what `reshape` copies."""

from collections.abc import Sequence
from typing import Any

import torch

from ..ragged.dispatch import Op, named
from ..ragged.trees import leaves, mapped
from .aliases import stock_like
from .tensor import PaddedTensor

_OWN_LAYOUT = frozenset([*named("einsum"), torch.linalg.solve_triangular])  # even for contiguous operands


def stock_strides(op: Op, args: Sequence[Any], kwargs: dict[str, Any], index: int | None) -> tuple[int, ...] | None:
    """Of an op's result, or of its part `index`. None stands for contiguous."""
    if op not in _OWN_LAYOUT and all(map(_has_dims_in_order, leaves((args, kwargs)))):
        return None
    try:
        result = op(*mapped(_on_meta, args), **mapped(_on_meta, kwargs))
    except (RuntimeError, TypeError):  # its shape depends on the values, and such results are contiguous
        return None
    result = result if index is None else result[index]
    return result.stride() if result.is_meta and not result.is_contiguous() and all(result.stride()) else None


def _has_dims_in_order(x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or (type(x) is PaddedTensor and x._alias is None):
        return True
    like = stock_like(x) if type(x) is PaddedTensor else x
    if like.layout != torch.strided:
        return True
    steps = [step for size, step in zip(like.shape, like.stride(), strict=True) if size > 1 and step]
    return steps == sorted(steps, reverse=True)


def _on_meta(x: Any) -> Any:
    if type(x) is PaddedTensor:
        return stock_like(x)
    if isinstance(x, torch.Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return x
