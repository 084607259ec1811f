"""Ops that rearrange, join or index."""

import itertools
import math
from typing import Any

import numpy as np
import torch

from ...kernels.offsets import Integers
from ...ragged import RaggedTensor
from ...ragged.dispatch import Op, getters
from ..batches import from_values, ragged_dims, sizes_of
from .pointwise import shifted
from .table import RESHAPES, Each, Group, require, rule


@rule(*RESHAPES, "view_as reshape_as")
def reshape(op: Op, group: Group, x: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A ragged batch keeps its values if each length stays one dim, with as many elements between them."""
    x = group.every(x)
    require(x.dtype == group.first.metas[0].dtype, "it changes the dtype")
    if not isinstance(x, RaggedTensor):
        return x.reshape(group.size, *group.first.metas[0].shape)
    before, after = sizes_of(x), group.shapes(0)
    old, new = ragged_dims(before), ragged_dims(after)
    keeps = np.array_equal(before[:, old], after[:, new]) and _between(before, old) == _between(after, new)
    require(keeps, "it merges or splits a length")
    return from_values(x.values(), after, new)


def _between(shapes: Integers, ragged: list[int]) -> list[int]:
    ends = itertools.pairwise([-1, *ragged, shapes.shape[1]])
    return [math.prod(shapes[0, start + 1 : stop].tolist()) for start, stop in ends]


@rule("transpose swapaxes swapdims")
def transpose(op: Op, group: Group, x: Each, *dims: int, **named: int) -> torch.Tensor:
    return x.tensor.transpose(*shifted([*dims, *named.values()], x.dim()))


@rule("t", *getters("T mT"))
def transpose_matrix(op: Op, group: Group, x: Each) -> torch.Tensor:
    require(x.dim() <= 2 or op in getters("mT"), "it reverses more than two dims")
    return x.tensor.transpose(-1, -2) if x.dim() > 1 else x.tensor


@rule("permute")
def permute(op: Op, group: Group, x: Each, *order: Any, dims: Any = None) -> torch.Tensor:
    order = dims or (order if isinstance(order[0], int) else order[0])
    return x.tensor.permute(0, *shifted(order, x.dim()))


@rule("cat concat concatenate stack")
def join(op: Op, group: Group, tensors: Any, dim: int = 0) -> torch.Tensor:
    parts = list(map(group.every, tensors))
    at = shifted(dim, len(group.first.metas[0].shape))
    if op is torch.stack and not group.is_uniform:
        return torch.cat([part.unsqueeze(at) for part in parts], at)
    return op(parts, at)


@rule(torch.Tensor.__getitem__)
def index(op: Op, group: Group, x: Any, at: Any) -> torch.Tensor:
    if isinstance(at, Each) and not isinstance(x, Each):
        places = at.tensor
        if isinstance(places, RaggedTensor):
            return from_values(x[places.values()], group.shapes(0), ragged_dims(sizes_of(places)))
        return x[places]
    parts = at if isinstance(at, tuple) else (at,)
    is_basic = all(part is None or part is ... or type(part) in (int, slice) for part in parts)
    require(is_basic and len(group.first.inputs) == 1, "it indexes with tensors or lists")
    require(len({call.constants for call in set(group.calls)}) == 1, "each call has its own index")
    return x.tensor[(slice(None), *parts)]
