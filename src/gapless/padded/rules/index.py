"""Reading and writing parts of a tensor."""

import operator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ...ragged.dispatch import Op
from ...ragged.trees import leaves, mapped
from ..table import IN_SCRATCH, MOVES, VIEWS, rule
from ..values import Dense, Packed, Value, aligned, as_dense, data_of, harmless, on_rows, partly_known, unknown_of
from .pointwise import may_decide
from .shape import moved, picked

_ALL = slice(None)


def is_basic(index: Any) -> bool:
    """Whether indexing with it gives a view."""
    for entry in index if isinstance(index, tuple) else (index,):
        if isinstance(entry, torch.Tensor | Value):
            if entry.dim() or entry.dtype == torch.bool:
                return False
        elif isinstance(entry, bool) or not isinstance(entry, int | np.integer | slice | type(None) | type(...)):
            return False
    return True


@rule("__getitem__", among=[MOVES])
def getitem(op: Op, x: Any, index: Any) -> Any:
    if isinstance(index, Packed) and unknown_of(x) is None and index.dtype in (torch.int32, torch.int64):
        return index.with_data(data_of(x)[index.data])
    if any(unknown_of(entry) is not None for entry in leaves(index)):
        return NotImplemented
    index = mapped(data_of, index)
    entries = index if isinstance(index, tuple) else (index,)
    if isinstance(x, Packed) and is_basic(index):
        return _sliced(x, entries)
    if isinstance(x, Packed) and x.dims == tuple(range(len(x.dims))) and _picks_rows(entries, len(x.dims)):
        numbers = torch.from_numpy(x.rows.numbers)[tuple(entry.cpu() for entry in entries)].numpy()
        return picked(numbers, range(numbers.ndim), (*numbers.shape, *x.data.shape[1:]), x.data)
    return moved(op, x, index)


def _picks_rows(entries: tuple[Any, ...], covered: int) -> bool:
    if not all(isinstance(entry, torch.Tensor) for entry in entries):
        return False
    return sum(entry.dim() if entry.dtype == torch.bool else 1 for entry in entries) <= covered


def _sliced(x: Packed, entries: tuple[Any, ...]) -> Any:
    given = sum(entry is not None and entry is not ... for entry in entries)
    at = next((n for n, entry in enumerate(entries) if entry is ...), len(entries))
    entries = (*entries[:at], *[_ALL] * (x.dim() - given), *entries[at + 1 :])
    of_data: list[Any] = [_ALL]
    of_rows: dict[int, slice | int] = {}  # by the old dim
    places: dict[int, int] = {}  # the new dim of each old one that the rows still cover
    old = new = 0
    for entry in entries:
        if entry is not None and old in x.dims:
            if isinstance(entry, slice):
                of_rows[old], places[old] = slice(*entry.indices(x.shape[old])), new
            else:
                of_rows[old] = operator.index(entry)
        else:
            of_data.append(entry)
        old += entry is not None
        new += entry is None or isinstance(entry, slice)
    data, dims = x.data[tuple(of_data)], tuple(places[dim] for dim in x.dims if dim in places)
    if all(of_rows[dim] == slice(0, x.shape[dim], 1) for dim in x.dims):
        return on_rows(data, x.rows, dims)
    numbers = torch.from_numpy(x.rows.numbers)[tuple(of_rows[dim] for dim in x.dims)].numpy()
    shape = list(data.shape[1:])
    for dim, size in sorted(zip(dims, numbers.shape, strict=True)):
        shape.insert(dim, size)
    return picked(numbers, dims, shape, data)


def _along(x: Any, dim: int, entry: Any) -> Any:
    return getitem(torch.Tensor.__getitem__, x, (*[_ALL] * range(x.dim())[dim], entry))


@rule("select", among=[MOVES, VIEWS])
def select(op: Op, x: Any, dim: int, index: int) -> Any:
    return _along(x, dim, index)


@rule("narrow", among=[MOVES, VIEWS])
def narrow(op: Op, x: Any, dim: int, start: int, length: int) -> Any:
    op(torch.empty(x.shape, device="meta"), dim, int(start), length)  # for its errors
    start = start + x.shape[dim] if start < 0 else start
    return _along(x, dim, slice(start, start + length))


@rule("split chunk tensor_split split_with_sizes", among=[MOVES, VIEWS])
def split(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    dim = args[1] if args[1:] else kwargs.pop("dim", 0)
    if isinstance(x, Packed) and x.data_dim(dim):
        return tuple(map(x.with_data, op(x.data, *args[:1], **kwargs, dim=x.data_dim(dim))))
    positions = op(torch.arange(x.shape[dim], device="cpu"), *args[:1], **kwargs)
    starts = [int(part[0]) if len(part) else 0 for part in positions]
    return tuple(_along(x, dim, slice(at, at + len(part))) for at, part in zip(starts, positions, strict=True))


@rule("unbind", among=[MOVES, VIEWS])
def unbind(op: Op, x: Any, dim: int = 0) -> Any:
    return tuple(_along(x, dim, n) for n in range(x.shape[dim]))


@rule("index_select", among=[MOVES])
def index_select(op: Op, x: Any, dim: int, index: Any) -> Any:
    if isinstance(x, Packed) and x.data_dim(dim) and unknown_of(index) is None:
        return x.with_data(op(x.data, x.data_dim(dim), data_of(index)))
    if isinstance(x, Dense) and x.unknown is not None and unknown_of(index) is None:
        unknown = x.unknown if x.unknown.size(dim) == 1 else op(x.unknown, dim, data_of(index))
        return partly_known(op(x.data, dim, data_of(index)), unknown)
    return moved(op, x, dim, index)


rule("masked_select", among=[MOVES])(moved)


@rule(F.embedding, F.one_hot)
def look_up(op: Op, ids: Any, *args: Any, **kwargs: Any) -> Any:
    """Some settings make one row's result depend on the ids of the others."""
    if op is F.one_hot:
        is_shared = (args[0] if args else kwargs.get("num_classes", -1)) < 0
    else:
        is_shared = kwargs.get("max_norm") is not None or kwargs.get("scale_grad_by_freq")
    if is_shared or any(unknown_of(other) is not None for other in (*args, *kwargs.values())):
        return NotImplemented
    args, kwargs = mapped(data_of, (args, kwargs))
    if isinstance(ids, Packed):
        return ids.with_data(op(ids.data, *args, **kwargs))
    return Dense(op(harmless(ids), *args, **kwargs), ids.unknown[..., None])


@rule("gather")
def gather(op: Op, x: Any, dim: int, index: Any) -> Any:
    result = _within_rows(op, dim, x, index)
    return moved(op, x, dim, index) if result is NotImplemented else result


@rule("take_along_dim")
def take_along_dim(op: Op, x: Any, indices: Any, dim: int | None = None) -> Any:
    result = NotImplemented if dim is None else _within_rows(lambda x, dim, at: op(x, at, dim), dim, x, indices)
    return moved(op, x, indices, dim) if result is NotImplemented else result


@rule("scatter scatter_add")
def scatter(op: Op, x: Any, dim: int, index: Any, src: Any = None, *, value: Any = None) -> Any:
    result = _within_rows(op, dim, x, index, value if src is None else src)
    if result is not NotImplemented or op.__name__ != "scatter_add" or unknown_of(index) is None:
        return result
    # Adding zero at an unknown place changes nothing: that is how a mixture counts its experts' real tokens.
    if unknown_of(x) is not None or unknown_of(src) is not None or src.shape != index.shape or not may_decide(src):
        return NotImplemented
    if (index.unknown & (data_of(src) != 0)).any():
        return NotImplemented
    return op(data_of(x), dim, harmless(index), data_of(src))


def _within_rows(op: Op, dim: int, x: Any, *others: Any) -> Any:
    """`op(x, dim, *others)`, for operands of one rank, along a dim that the rows don't cover."""
    operands = [x, *others]
    found = aligned(operands, whole=[dim])
    if not found:
        return NotImplemented
    like, given = found
    for n, operand in enumerate(operands):
        if isinstance(operand, Value | torch.Tensor):
            if operand.dim() != like.dim() or any(operand.shape[d] != like.shape[d] for d in like.dims):
                return NotImplemented
            given[n] = given[n].expand(like.rows.count, *given[n].shape[1:])
    return like.with_data(op(given[0], like.data_dim(dim), *given[1:]))


def assigned(x: torch.Tensor, index: Any, source: Any) -> torch.Tensor:
    """`x[index] = source`, on a copy."""
    x = x.clone(memory_format=torch.contiguous_format)
    x[index] = source
    return x


def written(x: torch.Tensor, view: Op, source: torch.Tensor) -> torch.Tensor:
    """`view(x).copy_(source)`, on a copy."""
    x = x.clone(memory_format=torch.contiguous_format)
    view(x).copy_(source)
    return x


@rule(assigned, among=[IN_SCRATCH])
def assign(op: Op, x: Any, index: Any, source: Any) -> Any:
    if any(unknown_of(entry) is not None for entry in leaves(index)):
        return NotImplemented
    index, x, source = mapped(data_of, index), as_dense(x), as_dense(source)
    if not (x.is_scratch and x.tokens and x.unknown is not None):
        x = Dense(x.data.clone(memory_format=torch.contiguous_format), _whole_mask(x).contiguous().clone())
    x.data[index] = data_of(source)
    x.unknown[index] = False if unknown_of(source) is None else _whole_mask(source).clone()
    result = Dense(x.data, x.unknown if unknown_of(source) is not None or x.unknown.any() else None)
    result.is_scratch = True
    return result


@rule(written)
def write(op: Op, x: Any, view: Op, source: Any) -> Value:
    x, source = as_dense(x), as_dense(source)
    return partly_known(op(x.data, view, data_of(source)), op(_whole_mask(x), view, _whole_mask(source)), compress=True)


def _whole_mask(x: Any) -> torch.Tensor:
    unknown = unknown_of(x)
    if unknown is None:
        unknown = data_of(x).new_zeros((), dtype=torch.bool)
    return unknown.expand(x.shape)
