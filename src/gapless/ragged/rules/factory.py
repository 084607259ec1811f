"""`torch.zeros(B, T)` and its kin: ragged if the sizes have the batch's and a ragged length."""

from collections.abc import Sequence
from typing import Any

from ..dispatch import Op, name_of, named, rule
from ..form import STATIC, Form
from ..sizes import SIZE_RULES, BatchSize, Length, as_int, sizes_from, varies
from ..tensor import RaggedTensor, mark, stored
from ..trees import mapped
from .shape import broadcast_to


@rule("new_zeros new_ones new_empty new_full new_tensor new")
def new(op: Op, x: RaggedTensor, *args: Any, **kwargs: Any) -> Any:
    """With no ragged size, the batch only lends its dtype and device."""
    if varies(*args) or any(isinstance(other, RaggedTensor) for other in args):
        return NotImplemented
    return op(stored(x), *mapped(as_int, args), **mapped(as_int, kwargs))


def _form_of(size: Sequence[int]) -> Form | None:
    ragged = {dim: n.each for dim, n in enumerate(size) if isinstance(n, Length)}
    batch = [dim for dim, n in enumerate(size) if isinstance(n, BatchSize)]
    if not ragged or len(batch) != 1 or any(len(n) != size[batch[0]] or (n < 0).any() for n in ragged.values()):
        return None
    return Form.of(len(size), batch[0], ragged)


def _filled(op: Op, *args: Any, **kwargs: Any) -> Any:
    lender, given = (args[:1], args[1:]) if name_of(op).startswith("new_") else ((), args)
    if "size" in kwargs:
        given = (kwargs.pop("size"), *given)
    is_full = name_of(op).endswith("full")
    size, value = sizes_from(given[:1] if is_full else given), [*given[1:], kwargs.pop("fill_value", None)][0]
    form = _form_of(size)
    if form is None or "out" in kwargs:
        return NotImplemented
    packed = form.layout.total, *(n for n, kind in zip(size, form.dims, strict=True) if kind == STATIC)
    made = mark(op(*lender, packed, *[as_int(value)] * is_full, **kwargs), form)
    if is_full and varies(value):
        made.detach().fill_(value)
    return made


SIZE_RULES.update(
    dict.fromkeys(named("zeros ones empty full rand randn new_zeros new_ones new_empty new_full"), _filled)
)


def _spread_to(op: Op, dense: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`dense.expand(B, T, C)` is ragged, as `dense.expand_as(x)` is."""
    size = sizes_from(args or tuple(kwargs.values()))
    form = _form_of(size)
    return NotImplemented if form is None or dense.dim() > len(size) else broadcast_to(op, dense, form, size)


SIZE_RULES.update(dict.fromkeys(named("expand broadcast_to"), _spread_to))
