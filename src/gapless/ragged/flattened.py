"""Dense tensors that remember their batch: the view `x[:, 0]`, and `x.view(B * T, C)`, which can be viewed back."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from ..torch_private import SHARED_TENSORS, as_plain_tensors, methods_never_compiled, never_compiled
from .compiler import WatchesForTheCompiler
from .dispatch import Op, mixes_items, name_of, named
from .form import Form
from .layout import Layout, require_same_lengths
from .row_numbers import require_meaningful_rows
from .sizes import BatchSize, Length, as_int, sizes_from
from .tensor import mark, refreshed, stored
from .trees import leaves, mapped
from .watch import state

RESTORES_BATCH = frozenset(named("view reshape unflatten view_as reshape_as"))
_SHARED = ("grad", *SHARED_TENSORS)  # results that others hold too, and so must not be retyped


@methods_never_compiled
class View(torch.Tensor):
    """An ordinary tensor, except that it may be linked to a batch's memory. Ops on it give plain tensors."""

    _link: Any = None
    _strides: Any = None
    _enter: ClassVar[Callable[..., Any]]

    __torch_dispatch__: Any = WatchesForTheCompiler()

    @classmethod
    @never_compiled
    def __torch_function__(cls, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if not state.is_inside:
            return View._enter(op, args, kwargs or {})
        if not all(issubclass(kind, View) or kind is torch.Tensor for kind in types):
            return op(*mapped(_forget, args), **mapped(_forget, kwargs or {}))
        if Flattened in types or RowNumbers in types:
            return _on_rows(op, args, kwargs or {})
        with as_plain_tensors():
            return op(*args, **(kwargs or {}))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(stored(refreshed(self)))

    def __format__(self, spec: str) -> str:
        return format(stored(refreshed(self)), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return stored(refreshed(self)).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


class Flattened(View):
    """The packed values, `(total, ...)`. It refuses to combine with those of other lengths, and `view(B, T, ...)`
    makes it ragged again. Results that keep its first size keep both traits."""

    _layout: Layout
    _time_major: bool


class RowNumbers(View):
    """Integers or booleans that were computed from flattened values. Row numbers among them count real positions."""


def flattened(values: torch.Tensor, layout: Layout, time_major: bool) -> torch.Tensor:
    values.__class__ = Flattened
    values._layout, values._time_major = layout, time_major  # type: ignore[attr-defined]
    return values


def _on_rows(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operands = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    rows = [operand for operand in operands if isinstance(operand, Flattened)]
    first = rows[0] if rows else None
    if first is not None:
        if (
            op in RESTORES_BATCH
            and args[0] is first
            and (sizes := _batch_shape(op, first, (*args[1:], *kwargs.values())))
        ):
            x = mark(stored(first), Form.standard(first._layout, first.dim() - 1))
            return (x.transpose(0, 1) if first._time_major else x).reshape(sizes)
        for other in rows[1:]:
            if other._layout.total == first._layout.total and name_of(op) not in ("cat", "concat"):
                require_same_lengths(name_of(op).strip("_"), first._layout.counts, other._layout.counts)
        if op in RESTORES_BATCH and any(isinstance(n, Length) and not n.is_uniform for n in leaves((args, kwargs))):
            raise mixes_items(
                op, "got a ragged size for flattened values, in a shape that does not restore their batch"
            )
    with as_plain_tensors():
        require_meaningful_rows(op, args, kwargs, Flattened, (Flattened, RowNumbers))
        result = op(*mapped(as_int, args), **mapped(as_int, kwargs))
    if not isinstance(result, torch.Tensor | tuple) or isinstance(result, torch.Size) or name_of(op) in _SHARED:
        return result

    def remember(part: Any) -> Any:
        if type(part) is not torch.Tensor or any(part is operand for operand in operands):
            return part
        if first is not None and part.shape[:1] == (first._layout.total,):
            return flattened(part, first._layout, first._time_major)
        if not part.is_floating_point() and not part.is_complex():
            part.__class__ = RowNumbers
        return part

    return mapped(remember, result)


def _forget(leaf: Any) -> Any:
    return stored(leaf) if isinstance(leaf, View) else leaf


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
