"""Ops along one dim whose result keeps that dim: softmax, running sums, sorting and reordering."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ...kernels import segment
from ...kernels.operator import FLOATS
from ..dispatch import Op, mixes_items, name_of, rule
from ..form import BATCH, STATIC
from ..rearrange import remap, take_items
from ..segments import Segments
from ..sizes import Length, per_item, sizes_from, varies
from ..tensor import RaggedTensor, mark, stored
from .per_token import along_static
from .reduction import log_sum_exp


@rule("softmax log_softmax softmin")
def softmax(op: Op, x: RaggedTensor, dim: int | None = None, dtype: Any = None, _stacklevel: int = 3) -> torch.Tensor:
    if dim is None:
        raise mixes_items(op, "needs a dim on a ragged batch")
    result = along_static(op, x, dim, dtype=dtype)
    if result is not NotImplemented:
        return result
    segments = Segments(x, [x._form.dim(dim)])
    values = segments.values.to(dtype or x.dtype)
    if name_of(op).endswith("log_softmax") and values.dtype in FLOATS:
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        wide = wide - segments.spread(segments.reduce(wide.detach(), "max"))
        return segments.restored((wide - segments.spread(log_sum_exp(segments, wide))).to(values.dtype))
    return segments.restored(segment.softmax(-values if op is F.softmin else values, segments.offsets))


@rule("cumsum")
def cumsum(op: Op, x: RaggedTensor, dim: int, *, dtype: Any = None) -> Any:
    result = along_static(op, x, dim, dtype=dtype)
    if result is not NotImplemented or (dtype or x.dtype).is_complex:
        return result
    segments = Segments(x, [x._form.dim(dim)])
    values = segments.values.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    if values.is_floating_point():
        return segments.restored(segment.cumsum(values, segments.offsets))
    # Integers are exact, so one long sum less each segment's start is right. With floats it would leak.
    running = F.pad(values.cumsum(0, dtype=values.dtype), (0, 0, 1, 0))
    return segments.restored(running[1:] - segments.spread(running[segments.offsets[:-1]]))


@rule("sort argsort")
def sort(op: Op, x: RaggedTensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    result = along_static(op, x, dim, descending=descending, stable=bool(stable))
    if result is not NotImplemented:
        return result
    segments = Segments(x, [x._form.dim(dim)])
    owners, positions = segments.owners()
    by_value = segments.values.argsort(dim=0, descending=descending, stable=True)
    rows = by_value.gather(0, owners[by_value].argsort(dim=0, stable=True))
    indices = segments.restored(positions[rows])
    if name_of(op) == "argsort":
        return indices
    return torch.return_types.sort((segments.restored(segments.values.gather(0, rows)), indices))


@rule("topk")
def topk(op: Op, x: RaggedTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    result = along_static(op, x, dim, k, largest=largest, sorted=sorted)
    if result is not NotImplemented:
        return result
    values, indices = x.sort(dim=dim, descending=largest)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


@rule("flip")
def flip(op: Op, x: RaggedTensor, *args: Any, dims: Any = None) -> RaggedTensor:
    listed = sizes_from(args or (dims,))
    for dim in x._form.several(listed) if listed else ():
        layout, kind = x._form.layout, x._form.dims[dim]
        if kind == STATIC:
            x = mark(stored(x).flip(x._form.stored_dim(dim)), x._form)
        elif kind == BATCH:
            x = take_items(x, np.arange(layout.batch)[::-1]).clone()
        else:
            lengths = layout.lengths(kind)
            x = remap(x, dim, lengths, lambda items, at, lengths=lengths: lengths[items] - 1 - at)
    return x if listed else x.clone()


@rule("roll")
def roll(op: Op, x: RaggedTensor, shifts: Any, dims: Any = ()) -> RaggedTensor:
    if not sizes_from((dims,)):
        raise mixes_items(op, "with no dims would roll values from one item into the next")
    for shift, dim in zip(sizes_from((shifts,)), map(x._form.dim, sizes_from((dims,))), strict=True):
        layout, kind = x._form.layout, x._form.dims[dim]
        if kind >= 0:
            lengths, by = layout.lengths(kind), per_item(shift, layout.batch)
            x = remap(x, dim, lengths, lambda items, at, n=lengths, by=by: (at - by[items]) % n[items])
        elif isinstance(shift, Length):
            raise mixes_items(op, "by a ragged size works only along a ragged dim")
        elif kind == BATCH:
            x = take_items(x, np.roll(np.arange(layout.batch), shift)).clone()
        else:
            x = mark(stored(x).roll(shift, x._form.stored_dim(dim)), x._form)
    return x


@rule("diff")
def diff(op: Op, x: torch.Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if varies(n):
        return NotImplemented
    if n < 0:
        raise ValueError(f"diff needs an order of 0 or more, not {n}.")
    if n:
        x = torch.cat([part for part in (prepend, x, append) if part is not None], dim)
    if isinstance(x, RaggedTensor) and x._form.dim(dim) == x._form.batch_dim:
        raise mixes_items(op, "along the batch dim would mix the items")
    before = (slice(None),) * (dim % x.dim())
    for _ in range(n):
        later, earlier = x[(*before, slice(1, None))], x[(*before, slice(-1))]
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x if n else x.clone()
