"""Ops that rearrange the cells of one tensor. Whatever moves a cell moves its mark of being unknown too."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...ragged.dispatch import Op, getters
from ...ragged.trees import leaves, mapped
from ..rows import Rows
from ..table import MAYBE_VIEWS, MOVES, ON_KNOWN, VIEWS, rule
from ..values import Dense, Packed, as_dense, data_of, from_rows, partly_known, unknown_of


def moved(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the op on all the cells, and again on the mask. No other argument may have unknown cells."""
    if unknown_of(x) is None or any(unknown_of(other) is not None for other in leaves((args, kwargs))):
        return NotImplemented
    x, (args, kwargs) = as_dense(x), mapped(data_of, (args, kwargs))
    result, unknown = op(x.data, *args, **kwargs), op(x.unknown.expand(x.shape), *args, **kwargs)
    if isinstance(result, torch.Tensor):
        return partly_known(result, unknown, compress=True)
    return tuple(partly_known(part, mask, compress=True) for part, mask in zip(result, unknown, strict=True))


rule("unfold diagonal", among=[MOVES, VIEWS])(moved)
rule("flip roll tril triu tile take diag_embed", among=[MOVES])(moved)


def hashable(arguments: Any) -> Any:
    """Sizes and dims as tuples of ints."""
    if isinstance(arguments, list | tuple):
        return tuple(map(hashable, arguments))
    return operator.index(arguments) if isinstance(arguments, torch.Tensor) else arguments


@functools.lru_cache(maxsize=4096)
def _tried(op: Op, shape: tuple[int, ...], args: tuple[Any, ...], kwargs: tuple[Any, ...]) -> torch.Tensor:
    """The op's result for a contiguous tensor of this shape, on the meta device."""
    return op(torch.empty(shape, device="meta"), *args, **dict(kwargs))


def _result(op: Op, shape: tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    return _tried(op, shape, hashable(args), hashable(tuple(kwargs.items())))


@rule("view unflatten squeeze unsqueeze", among=[MOVES, VIEWS, ON_KNOWN])
@rule("reshape flatten ravel", among=[MOVES, MAYBE_VIEWS, ON_KNOWN])
def reshape(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    if "dtype" in kwargs or (args and isinstance(args[0], torch.dtype)):
        return NotImplemented
    return reshaped(x, _result(op, x.shape, args, kwargs).shape)


def reshaped(x: Any, shape: torch.Size) -> Any:
    if isinstance(x, Packed) and shape.numel() and (dims := _dims_after(x.shape, x.dims, shape)):
        sizes = tuple(shape[dim] for dim in dims)
        rows = x.rows if sizes == x.rows.mask.shape else Rows.of(x.rows.mask.reshape(sizes))
        rest = [size for dim, size in enumerate(shape) if dim not in dims]
        return Packed(x.data.reshape(rows.count, *rest), rows, dims, shape)
    x = as_dense(x)
    if x.unknown is None or not shape.numel():
        return Dense(x.data.reshape(shape))
    before, after = _mask_shapes(x.shape, x.unknown.shape, shape)
    return Dense(x.data.reshape(shape), x.unknown.expand(before).reshape(after))


def _blocks(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The smallest groups of old dims and of new dims that hold the same cells. Dims of size 1 are in none."""
    ends = [list(itertools.accumulate(shape, operator.mul)) for shape in (old, new)]
    shared = sorted({1} | (set(ends[0]) & set(ends[1])))
    blocks = []
    for low, high in itertools.pairwise(shared):
        before = [dim for dim, size in enumerate(old) if size > 1 and low < ends[0][dim] <= high]
        after = [dim for dim, size in enumerate(new) if size > 1 and low < ends[1][dim] <= high]
        blocks.append((before, after))
    return blocks


@functools.lru_cache(maxsize=4096)
def _dims_after(old: torch.Size, dims: tuple[int, ...], new: torch.Size) -> tuple[int, ...] | None:
    """The dims that the rows cover after a reshape; None if it merges them with others, or out of their order."""
    found: list[int] = []
    rest = list(dims)
    by_first = {before[0]: (before, after) for before, after in _blocks(old, new)}
    while rest:
        before, after = by_first.get(rest[0], ([], []))
        if not before or rest[: len(before)] != before:
            return None
        found, rest = found + after, rest[len(before) :]
    return tuple(found)


@functools.lru_cache(maxsize=4096)
def _mask_shapes(old: torch.Size, mask: torch.Size, new: torch.Size) -> tuple[list[int], list[int]]:
    """What to expand a mask to, and then to reshape it to, so that it stays as small as it can."""
    expanded, result = [1] * len(old), [1] * len(new)
    for before, after in _blocks(old, new):
        if any(mask[dim] > 1 for dim in before):
            for dim in before:
                expanded[dim] = old[dim]
            for dim in after:
                result[dim] = new[dim]
    return expanded, result


@rule("permute transpose swapaxes swapdims movedim moveaxis t", *getters("T mT"), among=[MOVES, VIEWS])
def permute(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(x, Dense):
        return Dense(op(x.data, *args, **kwargs), op(x.unknown, *args, **kwargs))
    order = _result(op, tuple(range(2, 2 + x.dim())), args, kwargs).shape  # each size names the dim it came from
    data_order, dims, shape = _permuted(x.shape, x.dims, order)
    return Packed(x.data.permute(data_order), x.rows, dims, shape)


@functools.lru_cache(maxsize=4096)
def _permuted(shape: torch.Size, dims: tuple[int, ...], sizes: torch.Size) -> tuple[Any, ...]:
    order = [size - 2 for size in sizes]
    others = [dim for dim in range(len(shape)) if dim not in dims]
    data_order = (0, *(1 + others.index(dim) for dim in order if dim not in dims))
    return data_order, tuple(map(order.index, dims)), torch.Size(shape[dim] for dim in order)


@rule("expand broadcast_to", among=[MOVES, VIEWS])
def expand(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    shape = _result(op, x.shape, args, kwargs).shape
    if isinstance(x, Dense):
        return partly_known(x.data.expand(shape), x.unknown)
    x = reshaped(x, torch.Size((1,) * (len(shape) - x.dim()) + x.shape))
    rest = [size for dim, size in enumerate(shape) if dim not in x.dims]
    return Packed(x.data.expand(-1, *rest), x.rows, x.dims, shape)


@rule("repeat", among=[MOVES])
def repeat(op: Op, x: Any, *args: Any) -> Any:
    times = hashable(args[0] if isinstance(args[0], list | tuple) else args)
    if isinstance(x, Packed) and len(times) == x.dim() and all(times[dim] == 1 for dim in x.dims):
        return x.with_data(x.data.repeat(1, *(n for dim, n in enumerate(times) if dim not in x.dims)))
    return moved(op, x, times)


@rule("repeat_interleave", among=[MOVES])
def repeat_interleave(op: Op, x: Any, repeats: Any, dim: int | None = None, **kwargs: Any) -> Any:
    if isinstance(x, Packed) and dim is not None and x.data_dim(dim) and unknown_of(repeats) is None:
        return x.with_data(op(x.data, data_of(repeats), x.data_dim(dim), **kwargs))
    return moved(op, x, repeats, dim, **kwargs)


@rule(F.pad)
def pad(op: Op, x: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    if not any(pad):
        return x.with_data(x.data.clone())
    if isinstance(x, Packed) and mode == "constant" and x.has_whole_tail(len(pad) // 2):
        return x.with_data(op(x.data, pad, mode, value))
    x = as_dense(x)
    sizes = list(x.unknown.shape)
    for dim in range(len(pad) // 2):
        if pad[2 * dim] or pad[2 * dim + 1]:
            sizes[-1 - dim] = x.shape[-1 - dim]
    unknown = op(x.unknown.expand(sizes).float(), pad, mode) > 0
    return partly_known(op(x.data, pad, mode, value), unknown)


@rule("as_strided", among=[MOVES, VIEWS, ON_KNOWN])
def as_strided(op: Op, x: Any, size: Sequence[int], stride: Sequence[int]) -> Any:
    """A padded tensor says that it is contiguous, so that is what the strides were worked out from."""
    x = as_dense(x)
    data = op(x.data.clone(memory_format=torch.contiguous_format), size, stride)
    if x.unknown is None:
        return Dense(data)
    return partly_known(data, op(x.unknown.expand(x.shape).contiguous().clone(), size, stride), compress=True)


def picked(numbers: Any, dims: Sequence[int], shape: Sequence[int], data: torch.Tensor) -> Any:
    """The value whose positions along `dims` hold these rows of `data`, and are unknown where the number is -1."""
    known = numbers >= 0
    if not math.prod(shape):
        return Dense(data.new_empty(tuple(shape)))
    chosen = torch.from_numpy(numbers[known].reshape(-1)).to(data.device)
    return from_rows(data.index_select(0, chosen), Rows.of(known), dims, shape)
