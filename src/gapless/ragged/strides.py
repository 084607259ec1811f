"""How a dense batch would lie in memory after the same ops. That decides what `contiguous` and `reshape` copy."""

import functools
from typing import Any, NamedTuple

import torch

from ..torch_private import as_plain_tensors, storage_id, unobserved
from .dispatch import Op
from .form import BATCH, STATIC
from .sizes import Length
from .tensor import RaggedTensor


class Strides(NamedTuple):
    """None stands for those of a contiguous tensor."""

    order: tuple[int, ...]  # the dims, from the outermost
    gaps: tuple[int, ...]  # those whose steps are not just the extent of the dim inside them


class _Slice(NamedTuple):
    """Unlike a slice, it can be a key."""

    start: Any
    stop: Any
    step: Any


def typical_shape(x: torch.Tensor) -> tuple[int, ...]:
    """That of a batch in which every item is like the largest."""
    with as_plain_tensors():
        shape = torch.Tensor.size(x)
    if type(x) is not RaggedTensor:
        return tuple(shape)
    (layout, dims), static = x._form, iter(shape[1:])
    return tuple([next(static) if k == STATIC else layout.batch if k == BATCH else layout.largest[k] for k in dims])


@functools.cache
def without_gaps(strides: Strides) -> Strides | None:
    """For a new tensor that keeps its operand's order, as a pointwise op's result does."""
    return None if strides.order == tuple(sorted(strides.order)) else Strides(strides.order, ())


def after_view(op: Op, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Strides | None, ...]:
    """For each result of `op(x, *args, **kwargs)`."""
    keywords = _frozen(tuple(kwargs.items())) if kwargs else ()
    return _after_view(op, getattr(x, "_strides", None), typical_shape(x), _frozen(args), keywords)


@functools.lru_cache(maxsize=4096)
def _after_view(op: Op, strides: Strides | None, shape: Any, args: Any, keywords: Any) -> tuple[Strides | None, ...]:
    try:
        with unobserved():
            result = op(_like(shape, strides), *_thawed(args), **dict(_thawed(keywords)))
    except (RuntimeError, IndexError, TypeError):  # the largest item is no guide to this op
        return ()
    return tuple(map(_of, result if isinstance(result, tuple | list) else [result]))


@functools.lru_cache(maxsize=4096)
def after_reshape(strides: Strides, shape: tuple[int, ...], new: tuple[int, ...]) -> tuple[Strides | None, bool]:
    """The result's strides, and whether it is a copy."""
    try:
        with unobserved():
            like = _like(shape, strides)
            result = like.reshape(new)
    except RuntimeError:
        return None, False
    return _of(result), storage_id(result) != storage_id(like)


def _frozen(tree: Any) -> Any:
    kind = type(tree)
    if kind is int or tree is None:
        return tree
    if kind is slice:
        return _Slice(_frozen(tree.start), _frozen(tree.stop), _frozen(tree.step))
    if isinstance(tree, tuple | list):
        return tuple(map(_frozen, tree))
    if isinstance(tree, torch.Tensor):
        return _frozen(tree.tolist())
    return int(tree) if kind is Length else tree


def _thawed(tree: Any) -> Any:
    if type(tree) is _Slice:
        return slice(*tree)
    return tuple(map(_thawed, tree)) if type(tree) is tuple else tree


def _like(shape: tuple[int, ...], strides: Strides | None) -> torch.Tensor:
    if strides is None:
        return torch.empty(shape, device="meta")
    steps, extent = [0] * len(shape), 1
    for dim in reversed(strides.order):
        steps[dim] = extent + (dim in strides.gaps)
        extent = steps[dim] * max(shape[dim], 1)
    return torch.empty_strided(shape, steps, device="meta")


def _of(like: torch.Tensor) -> Strides | None:
    if like.is_contiguous():
        return None
    order, gaps, extent = sorted(range(like.dim()), key=lambda dim: -like.stride(dim)), [], 1
    for dim in reversed(order):
        if like.size(dim) > 1:
            if like.stride(dim) != extent or not extent:
                gaps.append(dim)
            extent = like.stride(dim) * like.size(dim)
    return Strides(tuple(order), tuple(gaps))
