"""`x.new_zeros(size)` and its kin: ragged if the size has the batch and a ragged length, else dense."""

from collections.abc import Sequence
from typing import Any

import torch

from ..dispatch import Op, named, rule
from ..form import STATIC, Form
from ..sizes import SIZE_RULES, BatchSize, Length, as_int, sizes_from
from ..tensor import RaggedTensor, mark, stored
from ..trees import mapped
from .shape import broadcast_to


@rule("new_zeros new_ones new_empty")
def new(op: Op, x: RaggedTensor, *size: Any, **kwargs: Any) -> torch.Tensor:
    return new_full(op, x, sizes_from(size or (kwargs.pop("size"),)), **kwargs)


@rule("new_full")
def new_full(op: Op, x: RaggedTensor, size: Sequence[int], *args: Any, **kwargs: Any) -> torch.Tensor:
    form = _form_of(size)
    made = from_data(op, x, size if form is None else _packed_size(size, form), *args, **kwargs)
    return _filled(made if form is None else mark(made, form), size, *args, *kwargs.values())


def _filled(made: torch.Tensor, size: Sequence[int], *arguments: Any) -> torch.Tensor:
    """A ragged size among the other arguments is the fill value: each item's own length, if there is a batch dim."""
    batch = [dim for dim, n in enumerate(size) if isinstance(n, BatchSize)]
    for value in arguments:
        if isinstance(value, Length) and len(batch) == 1 and size[batch[0]] == len(value.each):
            made.detach().copy_(value.as_operand(made, len(size), batch[0]))
    return made


def _form_of(size: Sequence[int]) -> Form | None:
    ragged = {dim: n.each for dim, n in enumerate(size) if isinstance(n, Length)}
    batch = [dim for dim, n in enumerate(size) if isinstance(n, BatchSize)]
    if not ragged or len(batch) != 1 or any(len(n) != size[batch[0]] or (n < 0).any() for n in ragged.values()):
        return None
    return Form.of(len(size), batch[0], ragged)


def _packed_size(size: Sequence[int], form: Form) -> tuple[int, ...]:
    return form.layout.total, *(n for n, kind in zip(size, form.dims, strict=True) if kind == STATIC)


def _shaped_like(op: Op, size: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`torch.ones(x.shape)` is ragged like `x`. With sizes listed one by one it is dense, at the longest length."""
    form = _form_of(size) if isinstance(size, torch.Size) and "out" not in kwargs else None
    if form is None:
        return NotImplemented
    return _filled(mark(op(_packed_size(size, form), *args, **kwargs), form), size, *args, *kwargs.values())


SIZE_RULES.update(
    dict.fromkeys((torch.zeros, torch.ones, torch.empty, torch.full, torch.rand, torch.randn), _shaped_like)
)


def _spread_to(op: Op, dense: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`dense.expand(x.shape)` is ragged like `x`, as `dense.expand_as(x)` is."""
    size: Any = next(iter((*args, *kwargs.values())), None)
    form = _form_of(size) if dense is not None and isinstance(size, torch.Size) else None
    return NotImplemented if form is None or dense.dim() > len(size) else broadcast_to(op, dense, form, size)


SIZE_RULES.update(dict.fromkeys(named("expand broadcast_to"), _spread_to))


@rule("new_tensor new")
def from_data(op: Op, x: RaggedTensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return op(stored(x), *mapped(as_int, args), **mapped(as_int, kwargs))
