"""`x.view(B * T, C)`: the packed values, remembering their items so that they can be viewed back."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..torch_private import SHARED_TENSORS, Uncompilable, as_plain_tensors, never_compiled
from .dispatch import RULES, Op, name_of, named
from .form import Form
from .layout import Layout, require_same_lengths
from .sizes import BatchSize, Length, sizes_from, without_sizes
from .tensor import RaggedTensor, mark, stored
from .trees import leaves, mapped

_RESHAPES = frozenset(named("view reshape unflatten view_as reshape_as"))
_SHARED = ("grad", *SHARED_TENSORS)  # results that others hold too, and so must not be retyped
_ENGINE = frozenset((torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad))


class Flattened(torch.Tensor):
    """An ordinary `(total, ...)` tensor in every way but two: it refuses to combine with one of other lengths,
    and `view(B, T, ...)` makes it ragged again. Results that keep its first size keep both traits."""

    _layout: Layout
    _time_major: bool

    __torch_dispatch__: Any = Uncompilable()

    @classmethod
    @never_compiled
    def __torch_function__(cls, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _ENGINE:
            return RULES[op](op, *args, **kwargs)
        operands = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        first, *others = (operand for operand in operands if isinstance(operand, Flattened))
        if op in _RESHAPES and args[0] is first and (sizes := _batch_shape(op, first, (*args[1:], *kwargs.values()))):
            x = mark(stored(first), Form.standard(first._layout, first.dim() - 1))
            return (x.transpose(0, 1) if first._time_major else x).reshape(sizes)
        if RaggedTensor in types:
            return op(*mapped(_forget, args), **mapped(_forget, kwargs))
        for other in others:
            if other._layout.total == first._layout.total and name_of(op) not in ("cat", "concat"):
                require_same_lengths(name_of(op).strip("_"), first._layout.counts, other._layout.counts)
        with as_plain_tensors():
            args, kwargs = without_sizes(op, args, kwargs)
            result = op(*args, **kwargs)

        if not isinstance(result, torch.Tensor | tuple) or isinstance(result, torch.Size) or name_of(op) in _SHARED:
            return result

        def remember(part: Any) -> Any:
            is_new = type(part) is torch.Tensor and not any(part is operand for operand in operands)
            keeps_rows = is_new and part.shape[:1] == (first._layout.total,)
            return flattened(part, first._layout, first._time_major) if keeps_rows else part

        return mapped(remember, result)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(stored(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return stored(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


def flattened(values: torch.Tensor, layout: Layout, time_major: bool) -> torch.Tensor:
    values.__class__ = Flattened
    values._layout, values._time_major = layout, time_major  # type: ignore[attr-defined]
    return values


def _forget(leaf: Any) -> Any:
    return stored(leaf) if isinstance(leaf, Flattened) else leaf


def _batch_shape(op: Op, x: Flattened, args: tuple[Any, ...]) -> Sequence[int] | None:
    """The sizes that a reshape asks for, if they bring the batch dim back."""
    shape, layout, batch_dim = stored(x).shape, x._layout, int(x._time_major)
    if isinstance(args[0], torch.dtype):
        return None
    if name_of(op) == "unflatten":
        sizes = [*args[1], *shape[1:]] if args[0] % len(shape) == 0 else []
    else:
        sizes = list(args[0].shape) if name_of(op).endswith("_as") else sizes_from(args)
    if any(isinstance(size, BatchSize | Length) for size in sizes):
        return sizes
    if len(sizes) < 2 or sizes[batch_dim] != layout.batch:
        return None
    rows_kept = sizes[0] in (-1, layout.total) and (batch_dim or layout.total == layout.batch)
    return sizes if not rows_kept or math.prod(sizes[2:]) == math.prod(shape[1:]) else None
