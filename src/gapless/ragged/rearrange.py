"""Moves a batch's rows, and turns dims from static to ragged and back."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..kernels.devices import on_device
from ..kernels.offsets import Integers
from .align import expanded
from .form import BATCH, STATIC, Form
from .layout import Layout
from .sizes import Length
from .tensor import RaggedTensor, in_order, mark, stored


def take_rows(x: RaggedTensor, rows: Integers) -> torch.Tensor:
    values = stored(x)
    return values.index_select(0, on_device(rows, values.device))


def remap(x: RaggedTensor, dim: int, lengths: Integers, source: Callable[..., Integers]) -> RaggedTensor:
    """Gives ragged `dim` new lengths. Position `p` of item `i` comes from position `source(i, p)`."""
    old, dims = x._form
    new = old.resized(dims[dim], lengths)
    items, positions = new.cells
    origins = [source(items, p) if axis == dims[dim] else p for axis, p in enumerate(positions)]
    return mark(take_rows(x, old.rows(items, origins)), Form(new, dims))


def take_items(x: RaggedTensor, items: Integers) -> RaggedTensor:
    """The batch of these items. Consecutive items are a view."""
    old, dims = x._form
    new = Layout.of(*old.sizes[items].T)
    if len(items) and (np.diff(items) == 1).all():
        return mark(stored(x).narrow(0, int(old.starts[items[0]]), new.total), Form(new, dims))
    return mark(take_rows(x, old.rows(items[new.cells[0]], new.cells[1])), Form(new, dims))


def without_axes(values: torch.Tensor, layout: Layout, dims: Sequence[int]) -> torch.Tensor:
    """Wraps `(rows, *static)` values whose `dims` name only some axes of `layout`. With none, it is dense."""
    kept = sorted(kind for kind in dims if kind >= 0)
    if not kept:
        return values.movedim(0, list(dims).index(BATCH))
    return mark(values, Form(layout.select(kept), tuple(kept.index(kind) if kind >= 0 else kind for kind in dims)))


def make_static(x: RaggedTensor, dim: int, size: int) -> torch.Tensor:
    """The same values with ragged `dim`, in which every item has length `size`, as a static dim."""
    layout, dims = x._form
    others = [axis for axis in range(layout.axes) if axis != dims[dim]]
    x = in_order(x, (*others, dims[dim]))
    rows = layout.select(others).total if others else layout.batch
    values = stored(x).unflatten(0, (rows, size)).movedim(1, x._form.stored_dim(dim))
    return without_axes(values, x._form.layout, (*x._form.dims[:dim], STATIC, *x._form.dims[dim + 1 :]))


def make_ragged(x: torch.Tensor, dims: Sequence[int], batch_dim: int = 0) -> RaggedTensor:
    """The same values with `dims` ragged too, and all ragged axes in their visible order.

    A dense tensor's batch is its `batch_dim`.
    """
    if not isinstance(x, RaggedTensor):
        form = Form.of(x.dim(), batch_dim, {dim: np.full(x.size(batch_dim), x.size(dim)) for dim in dims})
        return mark(stored(x.permute(form.dense_order()).flatten(0, len(dims))), form)
    layout, kinds = x._form
    lengths = {dim: np.full(layout.batch, x.size(dim)) for dim in dims if kinds[dim] == STATIC}
    return cut_to("rearrange", x, lengths, x._form.batch_dim) if lengths else in_order(x, x._form.axes)


def cut_to(action: str, x: torch.Tensor, lengths: dict[int, Integers], batch_dim: int) -> RaggedTensor:
    """`x` with these static dims ragged: each item keeps their leading entries, as it does in broadcasting.

    A dense `x` has its batch, or a size of 1, in `batch_dim`. If that is -1, it gets a batch dim in front.
    """
    known = {dim: size.each for dim, size in enumerate(x.shape) if isinstance(size, Length)} | lengths
    added = batch_dim < 0
    form = Form.of(x.dim() + added, batch_dim + added, {dim + added: each for dim, each in known.items()})
    return mark(stored(expanded(action, x, form)), form)


def with_static(x: RaggedTensor, dims: Sequence[int], spare: int) -> RaggedTensor:
    """Makes each of `dims` static if it is ragged with one length for all. If none would be left, `spare` is.

    `pack` makes an item's dim 0 ragged by default, even where it holds channels or heads.
    """
    for dim in dims:
        layout, kinds = x._form
        if kinds[dim] >= 0 and spare < len(kinds) and (layout.lengths(kinds[dim]) == layout.longest[kinds[dim]]).all():
            if layout.axes == 1 and kinds[spare] == BATCH:
                break
            result = make_static(make_ragged(x, [spare]) if layout.axes == 1 else x, dim, layout.longest[kinds[dim]])
            assert isinstance(result, RaggedTensor)
            x = result
    return x
