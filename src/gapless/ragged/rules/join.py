"""Concatenating, stacking and padding."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ...kernels.devices import on_device
from ..align import expanded, merged
from ..dispatch import Op, mixes_items, rule
from ..form import BATCH, STATIC, Form
from ..layout import Layout, require_same_batch, require_same_lengths
from ..rearrange import make_ragged, remap
from ..sizes import Length, at_most, per_item, varies
from ..tensor import RaggedTensor, mark, stored


@rule("cat concat concatenate")
def cat(op: Op, tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """Along a ragged dim, each item of the result is its parts end to end."""
    parts = [part for part in tensors if isinstance(part, RaggedTensor) or part.shape != (0,)]
    forms = [part._form for part in parts if isinstance(part, RaggedTensor)]
    rank, batch_dim, dim = len(forms[0].dims), forms[0].batch_dim, forms[0].dim(dim)
    if any(part.dim() != rank for part in parts) or any(form.batch_dim != batch_dim for form in forms):
        raise ValueError(f"cat needs one rank and one batch dim, but got shapes {[tuple(p.shape) for p in parts]}.")
    if dim != batch_dim:
        for part in parts:
            require_same_batch("cat", forms[0].layout.batch, part.size(batch_dim))
    if all(form.dims[dim] == STATIC for form in forms):
        form = merged("cat", forms, rank)
        return mark(torch.cat([expanded("cat", part, form) for part in parts], form.stored_dim(dim)), form)

    ragged = sorted({d for form in forms for d, kind in enumerate(form.dims) if kind >= 0})
    batches = [make_ragged(part, ragged, batch_dim) for part in parts]
    layouts, dims = [batch._form.layout for batch in batches], batches[0]._form.dims
    values = torch.cat([stored(batch) for batch in batches])
    if dim == batch_dim:
        return mark(values, Form(Layout.of(*np.concatenate([layout.sizes for layout in layouts]).T), dims))
    axis = dims[dim]
    for layout, other in itertools.product(layouts[1:], set(range(len(ragged))) - {axis}):
        require_same_lengths("cat", layouts[0].lengths(other), layout.lengths(other))
    ends = np.cumsum([layout.lengths(axis) for layout in layouts], axis=0)
    joined, places = layouts[0].resized(axis, ends[-1]), []
    for layout, end in zip(layouts, ends, strict=True):
        items, positions = layout.cells
        start = (end - layout.lengths(axis))[items]
        places.append(joined.rows(items, [at + start if n == axis else at for n, at in enumerate(positions)]))
    rows = np.empty(joined.total, np.int64)
    rows[np.concatenate(places)] = np.arange(joined.total)
    return mark(values.index_select(0, on_device(rows, values.device)), Form(joined, dims))


@rule("stack")
def stack(op: Op, tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    return torch.cat([part.unsqueeze(dim) for part in tensors], dim)


@rule("hstack column_stack vstack row_stack")
def stack_by_name(op: Op, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat(list(tensors), int(op in (torch.hstack, torch.column_stack)))


_BORDERS = {
    "reflect": lambda at, n: (n - 1) - np.abs((n - 1) - np.abs(at)),
    "replicate": lambda at, n: np.clip(at, 0, n - 1),
    "circular": lambda at, n: at % n,
}


@rule(F.pad, torch.constant_pad_nd)
def pad(op: Op, x: RaggedTensor, pad: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    """Each item is padded at its own ends."""
    options = dict(zip(("mode", "value")[op is not F.pad :], args, strict=False)) | kwargs
    mode, value = options.get("mode", "constant"), options.get("value")
    if len(pad) % 2 or len(pad) > 2 * x.dim() or (mode != "constant" and mode not in _BORDERS):
        raise ValueError(f"cannot pad {x.dim()} dims by {tuple(pad)} in mode {mode!r}.")
    if varies(value):
        return NotImplemented
    result = x
    for dim, before, after in zip(reversed(range(x.dim())), pad[::2], pad[1::2], strict=False):
        if before or after or isinstance(before, Length) or isinstance(after, Length):
            if x._form.dims[dim] == BATCH:
                raise mixes_items(op, "along the batch dim would add items of unknown length")
            result = _pad_dim(result, dim, before, after, mode, value or 0)
    return x.clone() if result is x else result


def _pad_dim(x: RaggedTensor, dim: int, before: int, after: int, mode: str, value: float) -> RaggedTensor:
    if x._form.dims[dim] == STATIC and (isinstance(before, Length) or isinstance(after, Length)):
        x = make_ragged(x, [dim])
    (old, dims), values = x._form, stored(x)
    lengths, left, right = (per_item(size, old.batch) for size in (x.size(dim), before, after))
    if mode == "circular" and (np.minimum(left, right) < 0).any():  # it wraps what is left after the cut
        x = _pad_dim(x, dim, at_most(before, 0), at_most(after, 0), "constant", 0)
        return _pad_dim(x, dim, before - at_most(before, 0), after - at_most(after, 0), mode, value)
    reach = {"reflect": lengths - 1, "circular": lengths}.get(mode, np.inf)
    bad = (lengths + left + right < 0) | (np.maximum(left, right) > reach) | ((lengths == 0) & (mode != "constant"))
    if bad.any():
        item = bad.argmax()
        raise ValueError(
            f"cannot pad item {item}, of length {lengths[item]}, by ({left[item]}, {right[item]}) in mode {mode!r}."
        )
    if dims[dim] == STATIC:
        held, size = x._form.stored_dim(dim), x.size(dim)
        if mode == "constant":
            return mark(F.pad(values, [0, 0] * (values.dim() - 1 - held) + [before, after], value=value), x._form)
        index = _BORDERS[mode](np.arange(-before, size + after), size)
        return mark(values.index_select(held, on_device(index, values.device)), x._form)
    if mode != "constant":
        return remap(x, dim, lengths + left + right, lambda items, at: _BORDERS[mode](at - left[items], lengths[items]))
    new = old.resized(dims[dim], lengths + left + right)
    items, positions = new.cells
    at = positions[dims[dim]] - left[items]
    inside = old.rows(items, [at if axis == dims[dim] else p for axis, p in enumerate(positions)])
    rows = np.where((at >= 0) & (at < lengths[items]), inside, old.total)
    values = torch.cat([values, values.new_full((1, *values.shape[1:]), value)])
    return mark(values.index_select(0, on_device(rows, values.device)), Form(new, dims))
