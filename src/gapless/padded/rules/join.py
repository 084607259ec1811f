"""Ops that put several tensors together."""

from collections.abc import Sequence
from typing import Any

import torch

from ...ragged.dispatch import Op
from ..table import apply, rule
from ..values import aligned, as_dense, data_of, partly_known, unknown_of


@rule(torch.cat, torch.concat, torch.concatenate)
def cat(op: Op, tensors: Sequence[Any], dim: int = 0) -> Any:
    parts = [x for x in tensors if x.shape != (0,)]  # which torch skips, and an empty cache starts with
    skipped = [data_of(x) for x in tensors if x.shape == (0,)]
    if len(parts) == 1:
        dtype = torch.cat([*skipped, parts[0].data.new_empty(0)]).dtype
        return parts[0].with_data(parts[0].data.to(dtype, copy=True))
    dim = range(parts[0].dim())[dim]
    if len({(*x.shape[:dim], *x.shape[dim + 1 :]) for x in parts}) > 1:
        return NotImplemented
    if found := aligned(parts, whole=[dim]):
        like, given = found
        given = [x.expand(like.rows.count, *x.shape[1:]) for x in given]
        return like.with_data(torch.cat([*skipped, *given], like.data_dim(dim) or 0))
    data = torch.cat([*skipped, *(data_of(as_dense(x)) for x in parts)], dim)
    masks = [unknown_of(x) for x in parts]
    sizes = [max(mask.size(d) for mask in masks if mask is not None) for d in range(data.dim())]
    pieces = []
    for x, mask in zip(parts, masks, strict=True):
        sizes[dim] = x.shape[dim]
        pieces.append(data.new_zeros(sizes, dtype=torch.bool) if mask is None else mask.expand(sizes))
    return partly_known(data, torch.cat(pieces, dim), compress=True)


@rule(torch.stack)
def stack(op: Op, tensors: Sequence[Any], dim: int = 0) -> Any:
    if len({x.shape for x in tensors}) > 1:
        return NotImplemented
    return cat(torch.cat, [apply(torch.unsqueeze, (x, dim), {}) for x in tensors], dim)
