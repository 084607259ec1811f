"""Picking along one dim: an index, a range, a list of indices, or all the parts."""

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from ...kernels.offsets import Integers
from ..dispatch import Op, mixes_items, name_of, rule
from ..form import BATCH, STATIC
from ..layout import Layout, require_same_batch
from ..rearrange import make_ragged, make_static, remap, take_items, take_rows, without_axes
from ..sizes import Length, as_int, at_most, per_item, varies
from ..tensor import RaggedTensor, items_of, mark, stored
from ..trees import leaves, mapped

_FAR = 2**62  # past any item's end, and still an int64


def wrapped(index: Integers, lengths: Integers, items: Integers) -> Integers:
    """Indices into `lengths[items]`, with negative ones counted from each item's own end."""
    sizes = lengths[items]
    outside = (index < -sizes) | (index >= sizes)
    if outside.any():
        item, bad = (np.broadcast_to(array, outside.shape)[outside][0] for array in (items, index))
        raise IndexError(
            f"index {bad} is out of range for item {item}, which has length {lengths[item]}. "
            "Use a slice to take what each item has, or .padded() to index the padding too."
        )
    return index + (index < 0) * sizes


def wrapped_items(index: Integers, batch: int) -> Integers:
    if index.size and not -batch <= index.min() <= index.max() < batch:
        raise IndexError(f"index {index.flat[np.abs(index).argmax()]} is out of range for a batch of {batch} items.")
    return index + (index < 0) * batch


def _each(size: int, layout: Layout) -> Integers:
    values = per_item(size, layout.batch)
    require_same_batch("index", layout.batch, len(values))
    return values


def take_positions(x: RaggedTensor, dim: int, index: Integers) -> torch.Tensor:
    """Positions `index[item]` of ragged `dim`, which becomes static."""
    layout = x._form.layout
    index = wrapped(index, layout.lengths(x._form.dims[dim]), np.arange(layout.batch)[:, None])
    if layout.axes == 1:
        rows = take_rows(x, (layout.starts[:-1, None] + index).reshape(-1)).unflatten(0, index.shape)
        dims = (*x._form.dims[:dim], STATIC, *x._form.dims[dim + 1 :])
        return without_axes(rows.movedim(1, x._form.stored_dim(dim)), layout, dims)
    taken = remap(x, dim, np.full(layout.batch, index.shape[1]), lambda items, at: index[items, at])
    return make_static(taken, dim, index.shape[1])


@rule("select")
def select(op: Op, x: RaggedTensor, dim: int, index: int) -> torch.Tensor:
    form, dim = x._form, x._form.dim(dim)
    if form.dims[dim] == BATCH:
        return items_of(take_items(x, wrapped_items(np.array([operator.index(index)]), form.layout.batch)))[0]
    if form.dims[dim] != STATIC:
        return take_positions(x, dim, _each(index, form.layout)[:, None]).squeeze(dim)
    if isinstance(index, Length):
        return make_ragged(x, [dim]).select(dim, index)
    return mark(stored(x).select(form.stored_dim(dim), index), form.spliced(dim, dim + 1, 0))


def sliced(x: RaggedTensor, dim: int, part: slice) -> RaggedTensor:
    """`part` of `dim`. Along a ragged dim it is measured against each item's own length, and copies."""
    form, step = x._form, 1 if part.step is None else operator.index(part.step)
    if step <= 0:
        raise ValueError("step must be greater than zero")
    if form.dims[dim] == BATCH:
        return take_items(x, np.arange(form.layout.batch)[part])
    if form.dims[dim] == STATIC:
        if isinstance(part.start, Length) or isinstance(part.stop, Length):
            return sliced(make_ragged(x, [dim]), dim, part)
        return mark(stored(x)[(*[slice(None)] * form.stored_dim(dim), part)], form)
    lengths = form.layout.lengths(form.dims[dim])

    def bound(given: int | None, default: Integers) -> Integers:
        if given is None:
            return default
        if type(given) is int:
            return np.minimum(lengths, min(given, _FAR)) if given >= 0 else np.maximum(lengths + max(given, -_FAR), 0)
        at = _each(given, form.layout)
        return np.clip(np.where(at < 0, at + lengths, at), 0, lengths)

    start, stop = bound(part.start, 0 * lengths), bound(part.stop, lengths)
    kept = np.maximum(-((start - stop) // step), 0)
    if np.array_equal(kept, lengths):
        return mark(stored(x), form)
    return remap(x, dim, kept, lambda items, at: start[items] + at * step)


@rule("narrow narrow_copy")
def narrow(op: Op, x: RaggedTensor, dim: int, start: int, length: int) -> torch.Tensor:
    """A ragged dim that is narrowed to one length for all becomes static."""
    dim, layout = x._form.dim(dim), x._form.layout
    size = x.size(dim)
    begin: Any = start + size if start < 0 else start if isinstance(start, int) else operator.index(start)
    first, count, sizes = (_each(n, layout) for n in (begin, length, size))
    outside = (first < 0) | (count < 0) | (first + count > sizes)
    if outside.any():
        item = outside.argmax()
        raise IndexError(f"cannot take {count[item]} entries from {first[item]} on: item {item} has {sizes[item]}.")
    result: torch.Tensor = sliced(x, dim, slice(begin, begin + length))
    if x._form.dims[dim] >= 0 and not isinstance(length, Length):
        result = make_static(result, dim, length)  # type: ignore[arg-type]
    return result.clone() if name_of(op) == "narrow_copy" else result


@rule("index_select")
def index_select(op: Op, x: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    if not isinstance(x, RaggedTensor) or isinstance(index, RaggedTensor) or index.dim() > 1:
        raise mixes_items(op, "needs a dense index of one dim. To index with a ragged one, write x[index]")
    form, dim = x._form, x._form.dim(dim)
    if form.dims[dim] == STATIC:
        return mark(stored(x).index_select(form.stored_dim(dim), index), form)
    if index.dtype not in (torch.int64, torch.int32):
        raise IndexError(f"an index must be int64 or int32, not {index.dtype}.")
    chosen = index.numpy(force=True).astype(np.int64).reshape(-1)
    if form.dims[dim] == BATCH:
        return take_items(x, wrapped_items(chosen, form.layout.batch)).clone()
    return take_positions(x, dim, np.broadcast_to(chosen, (form.layout.batch, len(chosen))))


@rule("unbind")
def unbind(op: Op, x: RaggedTensor, dim: int = 0) -> tuple[torch.Tensor, ...]:
    form, dim = x._form, x._form.dim(dim)
    if form.dims[dim] == BATCH:
        return items_of(x)
    if form.dims[dim] != STATIC:
        raise mixes_items(
            op, f"along ragged dim {dim} has no one number of parts. The items are along dim {form.batch_dim}"
        )
    return tuple(mark(part, form.spliced(dim, dim + 1, 0)) for part in stored(x).unbind(form.stored_dim(dim)))


@rule("split split_with_sizes chunk tensor_split unsafe_split unsafe_chunk")
def split(op: Op, x: RaggedTensor, *args: Any, dim: int = 0, **kwargs: Any) -> tuple[torch.Tensor, ...]:
    given, *rest = *args, *kwargs.values()
    form, dim = x._form, x._form.dim(rest[0] if rest else dim)
    how: Any = given.tolist() if isinstance(given, torch.Tensor) else given
    size, name = x.size(dim), name_of(op).removeprefix("unsafe_")
    if isinstance(how, int) and varies(how) and name != "split":
        raise mixes_items(op, "into a ragged number of parts would give each item its own number of results")
    if form.dims[dim] == STATIC and varies(*leaves(how)):
        return split(op, make_ragged(x, [dim]), how, dim)
    if form.dims[dim] == STATIC:
        return tuple(mark(part, form) for part in op(stored(x), how, form.stored_dim(dim)))
    if name.startswith("split") and isinstance(how, Sequence):
        if not np.array_equal(_each(sum(how), form.layout), _each(size, form.layout)):
            raise mixes_items(op, f"needs sizes that add up to each item's own, such as [1, x.size({dim}) - 1]")
        return tuple(x.narrow(dim, end - count, count) for end, count in zip(accumulate(how), how, strict=True))
    if name == "split" and varies(how):
        if how.each.min() < 1:
            raise ValueError(f"split needs a positive size, but that of item {how.each.argmin()} is {how.each.min()}.")
        count = int((-(-_each(size, form.layout) // how.each)).max(initial=1))
    else:
        count = len(op(torch.empty(int(size), device="meta"), mapped(as_int, how)))
    if name == "tensor_split" and not isinstance(how, int):
        edges = [0, *how, None]
    elif name == "tensor_split":
        longer = size % how
        edges = [n * (size // how) + at_most(longer, n) for n in range(count + 1)]
    else:
        # A shorter item may fill more chunks than the longest does, so a ragged dim gives all that were asked for.
        count = how if name == "chunk" and form.dims[dim] >= 0 else count
        edges = [n * ((size + how - 1) // how if name == "chunk" else how) for n in range(count)] + [None]
    return tuple(sliced(x, dim, slice(edges[n], edges[n + 1])) for n in range(count))


@rule(torch.Tensor.unfold)
def frames(op: Op, x: RaggedTensor, dimension: int, size: int, step: int) -> Any:
    """Overlapping slices, as in cutting a sound into frames. Along a ragged dim they are a copy."""
    form, dim, rank = x._form, x._form.dim(dimension), x.dim()
    if varies(size, step):
        return NotImplemented
    size, step = operator.index(as_int(size)), operator.index(as_int(step))
    if form.dims[dim] == STATIC:
        return mark(stored(x).unfold(form.stored_dim(dim), size, step), form.spliced(rank, rank, 1))
    if form.dims[dim] == BATCH or size < 1 or step < 1:
        raise mixes_items(op, "needs a dim other than the batch's, and a positive size and step")
    x.narrow(dim, size, 0)  # names any item that is too short for one frame
    lengths = ((form.layout.lengths(form.dims[dim]) - size) // step + 1) * size
    spread = remap(x, dim, lengths, lambda _, at: at // size * step + at % size)
    return spread.unflatten(dim, (spread.size(dim) // size, size)).movedim(dim + 1, -1)
