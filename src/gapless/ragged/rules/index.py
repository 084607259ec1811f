"""Indexing with tensors, and assignment."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...kernels.devices import on_device
from ..align import expanded, require_form
from ..dispatch import Op, mixes_items, name_of, rule
from ..form import BATCH, STATIC, Form
from ..layout import require_same_lengths
from ..sizes import Length, per_item, varies
from ..tensor import RaggedTensor, mark, stored
from ..trees import leaves
from .slices import sliced, wrapped, wrapped_items

_ALL = slice(None)
# torch reads a short list that holds one of these as a tuple of indices.
_NOT_ENTRIES = (torch.Tensor, np.ndarray, Sequence, slice, type(None), type(...))


@rule("__getitem__")
def getitem(op: Op, x: torch.Tensor, index: Any) -> Any:
    """Ints, slices and None first, one dim at a time; then the tensors together, as torch does."""
    parts, tensors, dim = _spell_out(x, index), {}, 0
    result = x.view_as(x)
    for part in parts:
        if not isinstance(result, RaggedTensor) and varies(*leaves(part)):
            return NotImplemented
        if isinstance(part, torch.Tensor):
            tensors[dim] = part
            dim += _dims_used(part)
        elif part is None:
            result, dim = result.unsqueeze(dim), dim + 1
        elif not isinstance(part, slice):
            result = result.select(dim, part)
        else:
            if part != _ALL:
                result = (
                    sliced(result, dim, part) if isinstance(result, RaggedTensor) else result[(*[_ALL] * dim, part)]
                )
            dim += 1
    return _by_tensors(result, tensors) if tensors else result


def _dims_used(part: Any) -> int:
    if isinstance(part, torch.Tensor) and part.dtype == torch.bool:
        return part.dim()
    return part is not None and part is not ...


def _spell_out(x: torch.Tensor, index: Any) -> list[Any]:
    """The index with lists as tensors, 0-dim tensors as ints and the ellipsis as slices."""
    parts = []
    is_tuple = isinstance(index, list) and len(index) < 32 and any(isinstance(part, _NOT_ENTRIES) for part in index)
    for part in index if is_tuple or isinstance(index, tuple) else (index,):
        if isinstance(part, list | tuple | range | np.ndarray):
            if varies(*leaves(part)):
                raise mixes_items(
                    "indexing", "with a ragged size in a list is not supported. Index with the size alone"
                )
            part = torch.as_tensor(part) if len(part) else torch.zeros(0, dtype=torch.int64)
        if isinstance(part, torch.Tensor) and part.dtype not in (torch.bool, torch.int64, torch.int32):
            raise IndexError(f"an index must be int64, int32 or bool, not {part.dtype}.")
        part = part.item() if isinstance(part, torch.Tensor) and not part.dim() else part
        if isinstance(part, bool):
            raise mixes_items("indexing", "by a single bool is not supported on a ragged batch")
        parts.append(part)
    spare = x.dim() - sum(map(_dims_used, parts))
    dots = [at for at, part in enumerate(parts) if part is ...]
    if spare < 0 or len(dots) > 1:
        raise IndexError(f"too many indices for tensor of dimension {x.dim()}")
    return [*parts[: dots[0]], *[_ALL] * spare, *parts[dots[0] + 1 :]] if dots else parts


def _by_tensors(x: torch.Tensor, tensors: dict[int, torch.Tensor]) -> torch.Tensor:
    indices: dict[int, torch.Tensor] = {}
    for dim, part in tensors.items():
        if part.dtype == torch.bool:
            indices.update(enumerate(_true_cells(x, dim, part), start=dim))
        else:
            indices[dim] = part
    dims = sorted(indices)
    # The indexed dims are replaced where they stand if they are neighbours, and else at the front.
    at = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    kinds = x._form.dims if isinstance(x, RaggedTensor) else (STATIC,) * x.dim()
    special = {dim for dim, kind in enumerate(kinds) if kind != STATIC}
    spread = torch.broadcast_tensors(*(indices[dim] for dim in dims))
    rank, form = spread[0].dim(), getattr(spread[0], "_form", None)
    if special <= set(dims):
        flat = [stored(index) if form else index for index in spread]
        result = _cells(x, dict(zip(dims, flat, strict=True)))
        if form:
            result = mark(result, form.spliced(rank, rank, x.dim() - len(dims)))
        return result.movedim(list(range(rank)), list(range(at, at + rank)))
    assert isinstance(x, RaggedTensor)
    if form is None and len(dims) == 1 and kinds[at] != STATIC and (rank == 1 or kinds[at] != BATCH):
        return (
            x.index_select(at, spread[0].flatten()).unflatten(at, spread[0].shape)
            if rank > 1
            else x.index_select(at, spread[0])
        )
    if form is None and not special & set(dims):
        values = stored(x).movedim([x._form.stored_dim(dim) for dim in dims], list(range(1, 1 + len(dims))))
        rest = tuple(kind for dim, kind in enumerate(kinds) if dim not in dims)
        result = mark(values[(_ALL, *spread)], Form(x._form.layout, (*[STATIC] * rank, *rest)))
        return result.movedim(list(range(rank)), list(range(at, at + rank)))
    raise mixes_items("indexing", "with tensors must cover the batch dim and every ragged dim, or just one of them")


def _true_cells(x: torch.Tensor, dim: int, mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The indices that a mask stands for. In a dense mask, what lies past an item's end is left out."""
    kinds = x._form.dims[dim : dim + mask.dim()] if isinstance(x, RaggedTensor) else (STATIC,) * mask.dim()
    for at, kind in enumerate(kinds):
        ours, theirs = x.size(dim + at), mask.size(at)
        if isinstance(ours, Length) and isinstance(theirs, Length):
            require_same_lengths("index", ours.each, theirs.each)
        elif theirs < ours if kind >= 0 else ours < theirs if isinstance(theirs, Length) else ours != theirs:
            raise IndexError(f"a mask of shape {tuple(mask.shape)} does not fit dim {dim} on of {tuple(x.shape)}.")
    cells = mask.nonzero(as_tuple=True)
    if isinstance(mask, RaggedTensor) or BATCH not in kinds:
        return cells
    items, real = cells[kinds.index(BATCH)], torch.ones_like(cells[0], dtype=torch.bool)
    for at, kind in enumerate(kinds):
        if kind >= 0:
            real &= cells[at] < on_device(per_item(x.size(dim + at), 0).copy(), mask.device)[items]
    return tuple(index[real] for index in cells)


def _cells(x: torch.Tensor, indices: dict[int, torch.Tensor]) -> torch.Tensor:
    """`(*index shape, *other dims)`, for dense indices of one shape that cover all but static dims."""
    if not isinstance(x, RaggedTensor):
        return x.movedim(list(indices), list(range(len(indices))))[tuple(indices.values())]
    form = x._form
    static = [dim for dim in indices if form.dims[dim] == STATIC]
    values = stored(x).movedim([form.stored_dim(dim) for dim in static], list(range(1, 1 + len(static))))
    return values[(_rows(x, indices), *(indices[dim] for dim in static))]


def _rows(x: RaggedTensor, indices: dict[int, torch.Tensor]) -> torch.Tensor:
    layout, dims = x._form
    on_host = {
        dims[dim]: index.numpy(force=True).astype(np.int64) for dim, index in indices.items() if dims[dim] != STATIC
    }
    items = wrapped_items(on_host[BATCH], layout.batch)
    at = [wrapped(on_host[axis], layout.lengths(axis), items) for axis in range(layout.axes)]
    return on_device(layout.rows(items, at), x.device)


@rule("nonzero argwhere")
def nonzero(op: Op, x: RaggedTensor, *, as_tuple: bool = False) -> Any:
    """Indices into the visible shape, in its row-major order."""
    (layout, dims), (rows, *static) = x._form, stored(x).nonzero().numpy(force=True).T
    items, along = layout.cells
    cells = np.stack(
        [static.pop(0) if k == STATIC else (items if k == BATCH else along[k])[rows] for k in dims], axis=1
    )
    found = on_device(cells[np.lexsort(cells.T[::-1])], x.device)
    return found.unbind(1) if as_tuple else found


@rule("masked_select")
def masked_select(op: Op, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x[mask]


def numbered(x: RaggedTensor) -> RaggedTensor:
    """Each element's place in the packed values, in the shape of `x`."""
    values = stored(x)
    return mark(torch.arange(values.numel(), device=values.device).view(values.shape), x._form)


def _paired(action: str, places: torch.Tensor, value: Any, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Places, and the value broadcast to them, as plain tensors of one shape."""
    value = value if isinstance(value, torch.Tensor) else torch.as_tensor(value, dtype=like.dtype)
    value = value.to(like, copy=True)  # it may be a view of what is written to, as in `x[..., 0] += 1`
    while value.dim() > places.dim() and value.size(0) == 1:
        value = value[0]
    if isinstance(places, RaggedTensor):
        if isinstance(value, RaggedTensor):
            require_form(action, places._form, value)
        value, places = expanded(action, value, places._form), stored(places)
    elif isinstance(value, RaggedTensor):
        raise mixes_items(action, "got a ragged value for dense places")
    return places, value.expand(places.shape)


@rule("__setitem__")
def setitem(op: Op, x: torch.Tensor, index: Any, value: Any) -> None:
    if not isinstance(x, RaggedTensor):
        raise mixes_items("assignment", "would write a ragged batch into a dense tensor")
    is_mask = isinstance(index, torch.Tensor) and index.dtype == torch.bool
    if is_mask and type(value) in (bool, int, float) and x.dim() - x._form.static_tail <= index.dim() <= x.dim():
        x.masked_fill_(index[(..., *[None] * (x.dim() - index.dim()))], value)
    else:
        value = torch.full_like(x, value)[index] if isinstance(value, Length) else value
        stored(x).put_(*_paired("assign", numbered(x)[index], value, stored(x)))


@rule("index_put index_put_")
def index_put(
    op: Op, x: torch.Tensor, indices: Sequence[Any], values: torch.Tensor, accumulate: bool = False
) -> torch.Tensor:
    if not isinstance(x, RaggedTensor):
        raise mixes_items(op, "would write a ragged batch into a dense tensor")
    x = x if name_of(op).endswith("_") else x.clone()
    places = numbered(x)[tuple(_ALL if index is None else index for index in indices)]
    stored(x).put_(*_paired("assign", places, values, stored(x)), accumulate)
    return x
