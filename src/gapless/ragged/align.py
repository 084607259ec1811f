"""Broadcasting: brings ragged, dense and per-item operands to the rows of one layout."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..kernels import segment
from ..kernels.devices import has_kernels
from ..kernels.offsets import Integers
from ..kernels.operator import FLOATS
from .dispatch import mixes_items
from .form import BATCH, STATIC, Form
from .layout import Layout, require_same_batch, require_same_lengths
from .sizes import Length
from .tensor import RaggedTensor, stored


def align(action: str, operands: Sequence[Any]) -> tuple[Form, list[Any]]:
    """The form that the operands broadcast to, and each as a plain operand for its packed values."""
    form = common_form(action, operands)
    like = next(operand for operand in operands if isinstance(operand, RaggedTensor))

    def plain(operand: Any) -> Any:
        if isinstance(operand, Length):
            operand = operand.as_operand(like, len(form.dims), form.batch_dim)
        return conform(action, operand, form) if isinstance(operand, torch.Tensor) else operand

    return form, list(map(plain, operands))


def common_form(action: str, operands: Sequence[Any]) -> Form:
    rank = max(operand.dim() for operand in operands if isinstance(operand, torch.Tensor))
    return merged(action, [operand._form for operand in operands if isinstance(operand, RaggedTensor)], rank)


def merged(action: str, forms: Sequence[Form], rank: int) -> Form:
    """The form that these broadcast to. It is the first of them that has all the ragged dims, if any does."""
    forms = [padded_to(form, rank) for form in forms]
    lengths: dict[int, Integers] = {}
    for form in forms:
        if form.batch_dim != forms[0].batch_dim:
            raise mixes_items(action, f"would pair batch dim {forms[0].batch_dim} with batch dim {form.batch_dim}")
        require_same_batch(action, forms[0].layout.batch, form.layout.batch)
        for dim, axis in enumerate(form.dims):
            if axis >= 0:
                require_same_lengths(
                    action, lengths.setdefault(dim, form.layout.lengths(axis)), form.layout.lengths(axis)
                )
    for form in forms:
        if form.layout.axes == len(lengths):
            return form
    return Form.of(len(forms[0].dims), forms[0].batch_dim, lengths)


def padded_to(form: Form, rank: int) -> Form:
    return form.spliced(0, 0, rank - len(form.dims))


def conform(action: str, operand: torch.Tensor, form: Form) -> torch.Tensor:
    """`operand` as `(total or 1, *static)`, or with fewer dims where that broadcasts.

    Where the operand is static along a ragged dim, each item takes the leading entries.
    """
    layout, dims = form
    if isinstance(operand, RaggedTensor):
        source, missing = operand._form.layout, len(dims) - len(operand._form.dims)
        kinds, values = (padded_to(operand._form, len(dims)).dims, stored(operand)[(slice(None), *[None] * missing)])
        if source is layout and kinds == dims:
            return values
    elif operand.dim() <= form.static_tail:
        return operand
    else:
        _refuse_packed(action, operand, form)
        source, kinds, values = (None, (STATIC,) * len(dims), operand[(None,) * (1 + len(dims) - operand.dim())])

    # `values` has a leading dim of rows, then a dim for each static entry of `kinds`.
    held = [dim for dim, kind in enumerate(kinds) if kind == STATIC]
    special = [dim for dim in held if dims[dim] != STATIC]
    values = values.movedim([1 + held.index(dim) for dim in special], list(range(1, 1 + len(special))))
    sizes = dict(zip(special, values.shape[1:], strict=False))
    spanned = {dims[dim]: size for dim, size in sizes.items() if size != 1}
    for kind, size in spanned.items():
        _require_cover(action, kind, size, layout)
        if source is not None and kind != BATCH:
            _refuse_broadcast_of_some(action, size, layout.lengths(kind))
    values = values.flatten(0, len(special))
    if source is None and not spanned:
        return values
    if source is None and list(spanned) == [BATCH] and values.dtype in FLOATS and has_kernels(values):
        return segment.spread(values.reshape(len(values), values.shape[1:].numel()), layout.offsets, layout.total).view(
            layout.total, *values.shape[1:]
        )
    axes = () if source is None else tuple(dims[kinds.index(axis)] for axis in range(source.axes))

    def steps() -> tuple[Integers, Integers]:
        starts, strides = np.zeros(layout.batch, np.int64), np.zeros_like(layout.sizes)
        if source is not None:
            starts, strides[:, axes] = source.starts[:-1], source.strides
        for kind, size in spanned.items():
            starts, strides = starts * size, strides * size
            if kind == BATCH:
                starts += np.arange(layout.batch)
            else:
                strides[:, kind] += 1
        return starts, strides

    return values.index_select(0, layout.index(("conform", axes, *spanned.items()), values, steps))


def expanded(action: str, operand: torch.Tensor, form: Form) -> torch.Tensor:
    """As `conform`, but always with a row for each of the layout's."""
    values, rank = conform(action, operand, form), 1 + form.dims.count(STATIC)
    return values[(None,) * (rank - values.dim())].expand(form.layout.total, *[-1] * (rank - 1))


def _require_cover(action: str, kind: int, size: int, layout: Layout) -> None:
    if kind == BATCH and size != layout.batch:
        raise ValueError(
            f"cannot {action} a batch of {layout.batch} items and an operand of size {size} in the batch dim."
        )
    if kind != BATCH and size < layout.longest[kind]:
        raise ValueError(
            f"cannot {action}: item {layout.lengths(kind).argmax()} has length {layout.longest[kind]}, but the other "
            f"operand has only {size} entries in that dim. It needs one for each position of the longest item."
        )


def _refuse_broadcast_of_some(action: str, size: int, lengths: Integers) -> None:
    """Alone, an item of length 1 would be repeated to this size. Read by position, it would stay at 1."""
    if (lengths == 1).any() and ((lengths == 1) | (lengths == size)).all():
        raise ValueError(
            f"cannot {action}: item {lengths.argmin()} has length 1 in a ragged dim where another batch has the size "
            f"{size}, and a ragged dim can't broadcast for some items only. Expand those items before packing them."
        )


def _refuse_packed(action: str, operand: torch.Tensor, form: Form) -> None:
    """Packed values would pass for a long table of positions, and give a wrong answer silently."""
    layout, dims = form
    first = dims[-operand.dim()]
    is_table = first >= 0 and layout.axes == 1 and BATCH not in dims[-operand.dim() :]
    if is_table and len(operand) == layout.total > layout.longest[first]:
        raise ValueError(
            f"cannot {action}: a dense operand with {layout.total} rows may be packed values or a table of "
            "positions. Wrap values with from_packed(values, x.offsets()), or cut a table to table[:x.size(1)]."
        )


def require_form(action: str, form: Form, operand: RaggedTensor) -> None:
    """Raises unless the operand's batch dim and ragged dims are among those of `form`, with equal lengths."""
    if len(operand._form.dims) > len(form.dims) or merged(action, [form, operand._form], len(form.dims)) != form:
        raise mixes_items(action, "got operands whose ragged dims don't correspond")
