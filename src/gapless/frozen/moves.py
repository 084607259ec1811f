"""Between tensors and buffers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..ragged import RaggedTensor
from ..ragged.form import BATCH, STATIC, Form
from ..ragged.layout import Layout
from ..ragged.tensor import mark, stored
from .rows import Rows
from .sizes import Values, value_of
from .steps import Import
from .views import Axis, Columns, View, contiguous_strides


def importer(step: Import, rows: Rows) -> Callable[[torch.Tensor], torch.Tensor]:
    """Gives a contiguous tensor with exactly the buffer's cells."""
    out, limit = step.out, step.limit
    shape, full, size = rows.shape(step.shape), rows.shape(step.full), (-1, out.width)
    kept = torch.from_numpy(np.flatnonzero(rows.kept[out.space])) if out.space in rows.kept else None
    is_moved = shape != full or list(step.order) != sorted(step.order)
    cells = rows.count(out.space) * out.width

    def convert(x: torch.Tensor) -> torch.Tensor:
        if isinstance(x, RaggedTensor) and step.order:
            batch = x._form.batch_dim
            x = torch.cat([item.unsqueeze(batch).permute(step.order).reshape(size) for item in x.unbind(batch)])
        elif isinstance(x, RaggedTensor):
            x = stored(x.detach())  # any op brings a copied view up to date
        elif is_moved:
            x = x.reshape(shape).expand(full).permute(step.order)
        if limit is not None:
            x = _checked_ids(x, limit)
        if kept is not None:
            x = x.reshape(size).index_select(0, kept)
        if x.dtype is not out.dtype or not x.is_contiguous() or x.is_neg():
            x = x.to(out.dtype).resolve_neg().contiguous()
        if x.numel() != cells:
            raise RuntimeError(f"a buffer of {cells} cells got a tensor of shape {tuple(x.shape)}.")
        return x

    return convert


def _checked_ids(ids: torch.Tensor, limit: int) -> torch.Tensor:
    """A copy, so that no other thread can change them after the check."""
    array = ids.numpy().astype(np.int64, order="C")
    if array.size and array.view(np.uint64).max() >= limit:
        wrong = array.max() if array.max() >= limit else array.min()
        raise IdOutOfRange(f"the id {wrong} is out of range for an embedding of {limit} rows.")
    return torch.from_numpy(array)


class IdOutOfRange(IndexError):
    """An embedding has no such row."""


def item_rows(step: Import, x: torch.Tensor, values: Values) -> torch.Tensor:
    """Of a tensor that was computed for a batch of one ragged item."""
    shape, full = ([value_of(size, values) for size in sizes] for sizes in (step.shape, step.full))
    return x.reshape(shape).expand(full).permute(step.order).reshape(-1, step.out.width)


def exporter(view: View, rows: Rows) -> Callable[[torch.Tensor], torch.Tensor]:
    """Gives the view of a buffer's tensor, which has all its rows. It is a copy only if dims must be merged."""
    factors, steps = view.factors(), contiguous_strides([*rows.shape(view.buffer.space), view.buffer.stride])
    sizes = rows.shape([factor.size for factor in factors])
    strides = [steps[x.number] if isinstance(x, Axis) else x.stride for x in factors]
    shape = [math.prod(rows.shape([factor.size for factor in dim])) for dim in view.dims]
    start = view.buffer.column + view.offset
    if strides == contiguous_strides(sizes) and math.prod(shape) == rows.count(view.buffer.space) * view.buffer.stride:
        return lambda x: x.view(shape)
    return lambda x: x.as_strided(sizes, strides, x.storage_offset() + start).reshape(shape)


def row_values(view: View, x: torch.Tensor, count: int) -> torch.Tensor:
    """`(rows, *the dims that are no axes)`, for a view in which each axis has a dim to itself."""
    dims: Any = [dim for dim in view.dims if all(isinstance(factor, Columns) for factor in dim)]
    factors = [Columns(count, view.buffer.stride), *(factor for dim in dims for factor in dim)]
    start = x.storage_offset() + view.buffer.column + view.offset
    cells = x.as_strided([factor.size for factor in factors], [factor.stride for factor in factors], start)
    return cells.reshape(count, *(math.prod(factor.size for factor in dim) for dim in dims)).contiguous()


def as_ragged(values: torch.Tensor, view: View, dims: list[int], rows: Rows) -> RaggedTensor:
    """`dims` are those of the axes."""
    kinds = dict(zip(dims, (BATCH, *range(len(dims) - 1)), strict=True))
    layout = Layout.of(*rows.each(view.buffer.space[1:]).T)
    return mark(values.view_as(values), Form(layout, tuple(kinds.get(dim, STATIC) for dim in range(len(view.dims)))))


def in_memory_order(x: torch.Tensor, order: list[int], must_copy: bool) -> torch.Tensor:
    """With the stock result's strides, so that the same views of it work."""
    moved = x if order == sorted(order) else x.permute(order)
    if moved.is_contiguous() and not must_copy:
        return x
    copy = moved.clone(memory_format=torch.contiguous_format)
    return copy.permute([order.index(dim) for dim in range(len(order))])
