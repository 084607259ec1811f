"""Ops that reorder, add, remove or repeat dims. Moving the batch dim or a ragged dim copies nothing."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...kernels.places import places
from ..align import expanded, merged, padded_to
from ..dispatch import Op, getters, mixes_items, name_of, rule
from ..form import BATCH, STATIC, Form
from ..rearrange import make_ragged, make_static, remap, take_items
from ..sizes import Length, per_item, sizes_from
from ..tensor import RaggedTensor, items_of, mark, stored


def permuted(x: RaggedTensor, order: Sequence[int]) -> RaggedTensor:
    layout, dims = x._form
    dims, static = _after_permuting(dims, tuple(order))
    return mark(stored(x).permute(0, *static) if static else stored(x), Form(layout, dims))


@functools.cache
def _after_permuting(dims: tuple[int, ...], order: tuple[int, ...]) -> tuple[tuple[int, ...], list[int] | None]:
    """The new dims, and the new order of the values' static dims if that changes."""
    static = [1 + dims[:dim].count(STATIC) for dim in order if dims[dim] == STATIC]
    return tuple(dims[dim] for dim in order), None if static == sorted(static) else static


@rule("permute")
def permute(op: Op, x: RaggedTensor, *args: Any, dims: Any = None) -> RaggedTensor:
    order = [x._form.dim(dim) for dim in sizes_from(args or (dims,))]
    if sorted(order) != list(range(len(x._form.dims))):
        raise ValueError(f"permute needs each of the {len(x._form.dims)} dims once, not {tuple(order)}.")
    return permuted(x, order)


@rule("transpose swapaxes swapdims")
def transpose(op: Op, x: RaggedTensor, *args: int, **kwargs: int) -> RaggedTensor:
    order, (a, b) = list(range(len(x._form.dims))), map(x._form.dim, (*args, *kwargs.values()))
    order[a], order[b] = b, a
    return permuted(x, order)


@rule(*getters("mT mH T H"), "t adjoint")
def transpose_matrix(op: Op, x: RaggedTensor) -> torch.Tensor:
    if name_of(op) in ("T", "H", "t") and x.dim() != 2:
        raise ValueError(f".{name_of(op)} needs 2 dims, not {x.dim()}. Use .mT or .permute().")
    return x.transpose(-2, -1).conj() if name_of(op) in ("mH", "H", "adjoint") else x.transpose(-2, -1)


@rule("movedim moveaxis")
def movedim(op: Op, x: RaggedTensor, source: Any, destination: Any) -> RaggedTensor:
    origins, places = ([x._form.dim(dim) for dim in sizes_from((dims,))] for dims in (source, destination))
    if not len(origins) == len(places) == len(set(origins)) == len(set(places)):
        raise ValueError(f"movedim needs as many different dims in {destination} as in {source}.")
    moved, others = (dict(zip(places, origins, strict=True)), (d for d in range(len(x._form.dims)) if d not in origins))
    return permuted(x, [moved[dim] if dim in moved else next(others) for dim in range(len(x._form.dims))])


@rule("unsqueeze")
def unsqueeze(op: Op, x: RaggedTensor, dim: int) -> RaggedTensor:
    dim = x._form.dim(dim, extra=1)
    return mark(stored(x).unsqueeze(x._form.stored_dim(dim)), x._form.spliced(dim, dim, 1))


@rule("squeeze")
def squeeze(op: Op, x: RaggedTensor, *args: Any, dim: Any = None) -> torch.Tensor:
    """With no dim it drops static dims only, so that the rank never depends on the batch."""
    form = x._form
    listed = (
        sizes_from(args or (dim,)) if args or dim is not None else [d for d, k in enumerate(form.dims) if k == STATIC]
    )
    result: torch.Tensor = mark(stored(x), form)
    for at in reversed(form.several(listed) if listed else []):
        if not isinstance(result, RaggedTensor):
            result = result.squeeze(at)
        elif (kind := result._form.dims[at]) >= 0:
            if (result._form.layout.lengths(kind) == 1).all():
                result = make_static(result, at, 1).squeeze(at)
        elif result.size(at) == 1:
            result = items_of(result)[0] if kind == BATCH else result.select(at, 0)
    return result


def broadcast_to(op: Op, x: torch.Tensor, form: Form, sizes: Sequence[int]) -> RaggedTensor:
    static = [size for size, kind in zip(sizes, form.dims, strict=True) if kind == STATIC]
    return mark(expanded(name_of(op), x, form).expand(-1, *static), form)


@rule("expand broadcast_to")
def expand(op: Op, x: RaggedTensor, *args: Any, size: Any = None, implicit: bool = False) -> RaggedTensor:
    """A static dim of size 1 that is expanded to a ragged size becomes ragged."""
    sizes = sizes_from(args or (size,))
    if len(sizes) < x.dim():
        raise ValueError(f"cannot expand {x.dim()} dims to the {len(sizes)} sizes {tuple(sizes)}.")
    form, current = padded_to(x._form, len(sizes)), [*[1] * (len(sizes) - x.dim()), *x.shape]
    if form.layout.batch == 1 and sizes[form.batch_dim] not in (-1, 1):
        return expand(
            op,
            take_items(x, np.zeros(sizes[form.batch_dim], np.int64)),
            [-1 if k != STATIC else n for k, n in zip(form.dims, sizes, strict=True)],
        )
    for dim, (kind, now, wanted) in enumerate(zip(form.dims, current, sizes, strict=True)):
        if kind != STATIC and wanted not in (-1, now):
            raise mixes_items(op, f"can't change the size of batch or ragged dim {dim} from {now} to {wanted}")
    if lengths := {dim: wanted.each for dim, wanted in enumerate(sizes) if isinstance(wanted, Length)}:
        if any((each < 0).any() for each in lengths.values()):
            raise ValueError(f"cannot expand to {tuple(sizes)}: a ragged size is negative for some item.")
        form = merged("expand", [form, Form.of(len(sizes), form.batch_dim, lengths)], len(sizes))
    return broadcast_to(op, x, form, sizes)


@rule("expand_as")
def expand_as(op: Op, x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if isinstance(x, RaggedTensor):
        return x.expand(other.shape)
    assert isinstance(other, RaggedTensor)
    return broadcast_to(op, x, other._form, other.shape)


@rule("repeat tile")
def repeat(op: Op, x: RaggedTensor, *args: Any, **kwargs: Any) -> RaggedTensor:
    times = sizes_from(args or tuple(kwargs.values()))
    if name_of(op) == "tile":
        times = [1] * (x.dim() - len(times)) + times
    if len(times) < x.dim() or min(times) < 0:
        raise ValueError(f"cannot repeat {x.dim()} dims {tuple(times)} times.")
    while x.dim() < len(times):
        x = unsqueeze(op, x, 0)
    for dim, count in enumerate(times):
        if isinstance(count, Length) and x._form.dims[dim] == STATIC:
            x = make_ragged(x, [dim])
        layout, kind = x._form.layout, x._form.dims[dim]
        if kind == BATCH and count != 1:
            x = take_items(x, np.tile(np.arange(layout.batch), count))
        elif kind >= 0 and (count != 1 or isinstance(count, Length)):
            lengths = layout.lengths(kind)
            x = remap(x, dim, lengths * per_item(count, layout.batch), lambda items, at, n=lengths: at % n[items])
    static = [count for count, kind in zip(times, x._form.dims, strict=True) if kind == STATIC]
    return mark(stored(x).repeat(1, *static), x._form)


@rule("repeat_interleave")
def repeat_interleave(
    op: Op, x: torch.Tensor, repeats: Any = None, dim: int | None = None, *, output_size: Any = None
) -> Any:
    if not isinstance(x, RaggedTensor) or isinstance(repeats, RaggedTensor | Length) or dim is None:
        raise mixes_items(op, "on a ragged batch needs a dim, and repeats that are the same for every item")
    form, dim = x._form, x._form.dim(dim)
    if form.dims[dim] == STATIC:
        return mark(stored(x).repeat_interleave(repeats, form.stored_dim(dim)), form)
    if form.dims[dim] == BATCH:
        return take_items(x, torch.arange(form.layout.batch).repeat_interleave(repeats).numpy()).clone()
    if not isinstance(repeats, int) or repeats < 0:
        return NotImplemented
    return remap(x, dim, form.layout.lengths(form.dims[dim]) * repeats, lambda _, at: at // repeats)


def positions(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Each element's index along `dim`, in a shape that broadcasts against `x`."""
    if not isinstance(x, RaggedTensor) or x._form.dims[dim] < 0:
        return torch.arange(x.size(dim), device=x.device).view(
            [-1 if d == dim % x.dim() else 1 for d in range(x.dim())]
        )
    layout, dims = x._form
    starts, strides = np.zeros(layout.batch, np.int64), np.eye(layout.axes, dtype=np.int64)[dims[dim]]
    along = places(stored(x), layout.sizes, starts, strides)
    return mark(along.view(layout.total, *[1] * dims.count(STATIC)), x._form)


@rule("tril triu tril_ triu_")
def triangle(op: Op, x: RaggedTensor, diagonal: int = 0) -> torch.Tensor:
    if BATCH in x._form.dims[-2:]:
        raise mixes_items(op, "would treat the batch dim as a matrix's rows or columns")
    ahead = positions(x, -1) - positions(x, -2)
    limit = diagonal.as_operand(ahead, x.dim(), x._form.batch_dim) if isinstance(diagonal, Length) else diagonal
    outside = ahead > limit if name_of(op).startswith("tril") else ahead < limit
    return x.masked_fill_(outside, 0) if name_of(op).endswith("_") else x.masked_fill(outside, 0)


@rule("pixel_shuffle pixel_unshuffle")
def shuffle_pixels(op: Op, x: RaggedTensor, *args: int, **kwargs: int) -> Any:
    (factor,), (*lead, channels, height, width), n = (*args, *kwargs.values()), x.shape, x.dim() - 3
    if BATCH in x._form.dims[-3:] or isinstance(channels, Length):
        return NotImplemented
    if name_of(op) == "pixel_shuffle":
        channels, tiles = channels // factor**2, x.reshape((*lead, -1, factor, factor, height, width))
        return tiles.movedim((n + 1, n + 2), (n + 2, n + 4)).reshape((*lead, channels, height * factor, width * factor))
    height, width = height // factor, width // factor
    tiles = x.reshape((*lead, channels, height, factor, width, factor))
    return tiles.movedim((n + 2, n + 4), (n + 1, n + 2)).reshape((*lead, channels * factor**2, height, width))
