"""How a dense batch would lie in memory after the same ops. That decides what `contiguous` and `reshape` copy."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from ..torch_private import as_plain_tensors, storage_id, unobserved
from .dispatch import BROADCASTING, Op, named
from .form import BATCH, STATIC, inverse
from .sizes import Each, Length
from .stand_ins import Separate
from .tensor import RaggedTensor

# These can't be tried, since that would draw random numbers.
_RANDOM = frozenset(named("dropout alpha_dropout rrelu bernoulli poisson normal rand_like randn_like randint_like"))
# Their results have the channels last if their input has.
_ON_IMAGES = frozenset(
    named("batch_norm group_norm interpolate conv2d conv3d conv_transpose2d conv_transpose3d")
    + named("max_pool2d max_pool3d avg_pool2d avg_pool3d adaptive_avg_pool2d adaptive_max_pool2d")
)
_CHANNELS_LAST = ((0, 2, 3, 1), (0, 2, 3, 4, 1))
# With the pointwise ops, those whose results need not be contiguous.
_FOLLOW_OPERANDS = frozenset(
    named("type float double half bfloat16 long int short char byte bool clone zeros_like ones_like empty_like")
    + named("full_like einsum flip roll sort argsort avg_pool1d adaptive_avg_pool1d adaptive_max_pool1d")
    + named("normalize glu prelu mse_loss l1_loss pad cat concat")
    + named("scaled_dot_product_attention to type_as")
    + [torch.fft.fft, torch.fft.ifft, torch.fft.rfft, torch.fft.irfft]
)


class Strides(NamedTuple):
    """None stands for those of a contiguous tensor."""

    order: tuple[int, ...]  # the dims, from the outermost
    gaps: tuple[int, ...]  # those whose steps are not just the extent of the dim inside them
    expanded: tuple[int, ...]  # those whose steps are 0


class _Slice(NamedTuple):
    """Unlike a slice, it can be a key."""

    start: Any
    stop: Any
    step: Any


class _Small(NamedTuple):
    """An operand with no size above 2, which is enough to show the order of a result's dims."""

    shape: tuple[int, ...]
    strides: Strides | None
    dtype: torch.dtype


def typical_shape(x: torch.Tensor) -> tuple[int, ...]:
    """That of a batch in which every item is like the largest."""
    with as_plain_tensors():
        shape = torch.Tensor.size(x)
    if type(x) is not RaggedTensor:
        return tuple(shape)
    (layout, dims), static = x._form, iter(shape[1:])
    return tuple([next(static) if k == STATIC else layout.batch if k == BATCH else layout.largest[k] for k in dims])


def after_op(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Strides | None:
    """For the new tensors that `op(*args, **kwargs)` gives."""
    if op in _ON_IMAGES:
        strides = getattr(args[0], "_strides", None)
        return Strides(strides.order, (), ()) if strides and strides.order in _CHANNELS_LAST else None
    if op is torch.Tensor.__getitem__:
        entries = args[1] if isinstance(args[1], tuple) else (args[1],)
        return _after_op(op, (_small(args[0]), tuple(map(_small_index, entries))), ())
    if op in _RANDOM:
        op, args, kwargs = torch.clone, args[:1], {}
    elif op not in BROADCASTING and op not in _FOLLOW_OPERANDS:
        return None
    return _after_op(op, _small(args), _small(tuple(kwargs.items())) if kwargs else ())


def laid_out(x: torch.Tensor, strides: Strides | None) -> torch.Tensor:
    """A dense tensor with these strides, which is a copy unless it has them."""
    if strides is None:
        return x.contiguous()
    return x.permute(strides.order).contiguous().permute(inverse(strides.order))


def _small(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        x: Any = leaf._parts[0] if type(leaf) is Separate else leaf
        with as_plain_tensors():
            strides = x._strides if type(x) is RaggedTensor or getattr(x, "_link", None) else _of(x)
            return _Small(tuple([min(size, 2) for size in typical_shape(x)]), strides, x.dtype)
    if isinstance(leaf, tuple | list):
        return tuple(map(_small, leaf))
    if isinstance(leaf, torch.device) or (isinstance(leaf, str) and leaf.startswith("cuda")):
        return "cpu"
    if isinstance(leaf, float):
        return float(bool(leaf))  # at rates of 0 and 1, dropout draws nothing
    return 1.0 if isinstance(leaf, Each | np.ndarray) else 2 if type(leaf) is Length else leaf


def _small_index(entry: Any) -> Any:
    if isinstance(entry, slice):
        return _Slice(None, None, None)
    if isinstance(entry, list | tuple | range | np.ndarray):
        return _Small((2,), None, torch.int64)
    return 0 if isinstance(entry, int) else _small(entry)


def _made(tree: Any) -> Any:
    if type(tree) is _Slice:
        return slice(*tree)
    if type(tree) is _Small:
        like = _like(tree.shape, tree.strides)
        fill = torch.zeros if tree.dtype == torch.int64 else torch.ones  # an index must be in range
        return fill(like.untyped_storage().size(), dtype=tree.dtype, device="cpu").as_strided(like.shape, like.stride())
    return tuple(map(_made, tree)) if type(tree) is tuple else tree


@functools.lru_cache(maxsize=4096)
def _after_op(op: Op, args: Any, keywords: Any) -> Strides | None:
    try:
        with unobserved():
            result = op(*_made(args), **dict(_made(keywords)))
    except (RuntimeError, IndexError, TypeError, ValueError):  # an argument does not fit sizes of 2
        return None
    first = result[0] if isinstance(result, tuple) else result
    return _of(first) if isinstance(first, torch.Tensor) else None


def is_contiguous(x: RaggedTensor) -> bool:
    return x._strides is None or _is_contiguous(x._strides, tuple([min(size, 2) for size in typical_shape(x)]))


@functools.lru_cache(maxsize=4096)
def _is_contiguous(strides: Strides, shape: tuple[int, ...]) -> bool:
    with unobserved():
        return _like(shape, strides).is_contiguous()


def after_permuting(op: Op, x: RaggedTensor, dims: tuple[int, ...]) -> Strides | None:
    """As `after_view`, for a transpose. Sizes of 1 are ordered like any other, and ignored where strides are used."""
    return _after_view(op, x._strides, (2,) * len(x._form.dims), dims, ())[0]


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
        if dim not in strides.expanded:
            steps[dim] = extent + (dim in strides.gaps)
            extent = steps[dim] * max(shape[dim], 1)
    return torch.empty_strided(shape, steps, device="meta")


def _of(like: torch.Tensor) -> Strides | None:
    if like.is_contiguous():
        return None
    steps, gaps, extent = like.stride(), [], 1
    order = sorted(range(like.dim()), key=lambda dim: -steps[dim])
    expanded = [dim for dim in order if like.size(dim) > 1 and not like.stride(dim)]
    for dim in reversed(order):
        if like.size(dim) > 1 and dim not in expanded:
            if like.stride(dim) != extent:
                gaps.append(dim)
            extent = like.stride(dim) * like.size(dim)
    return Strides(tuple(order), tuple(gaps), tuple(expanded))
