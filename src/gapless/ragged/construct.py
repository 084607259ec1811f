"""The ways to make a ragged batch."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from ..kernels import segment
from ..kernels.devices import on_device
from ..kernels.offsets import Integers, checked
from ..torch_private import never_compiled, only_inlined
from .compiler import load_support
from .form import Form
from .layout import Layout
from .tensor import RaggedTensor, mark, moves_by_kernel, stored
from .time_order import time_order


@never_compiled
def pack(items: Iterable[torch.Tensor], ragged_dims: int | Sequence[int] | None = None) -> RaggedTensor:
    """Copies tensors of one rank into a batch of shape `(batch, ...)`. Differentiable.

    Args:
        items: tensors of one rank, dtype and device; or a `torch.nested` tensor, or a `PackedSequence`.
        ragged_dims: the items' dims that are ragged; the others must match. By default dim 0, even if all
            its sizes are equal, and every other dim whose sizes differ.
    """
    if isinstance(items, PackedSequence):
        return _from_time_order(items)
    if isinstance(items, torch.Tensor) and items.is_nested:
        if items.layout == torch.jagged and ragged_dims is None:
            return _from_jagged(items)
        items = items.unbind()
    items = list(items)
    _require_alike(items)
    rank, sizes = items[0].dim(), np.array([item.shape for item in items], dtype=np.int64)
    differing = np.flatnonzero((sizes != sizes[0]).any(axis=0)).tolist()
    ragged = sorted({0, *differing}) if ragged_dims is None else _named_dims(ragged_dims, rank)
    for dim in set(differing) - set(ragged):
        item = int(np.argmax(sizes[:, dim] != sizes[0, dim]))
        raise ValueError(
            f"cannot pack with ragged_dims={ragged_dims}: in dim {dim}, item {item} has size {sizes[item, dim]} "
            f"and item 0 has {sizes[0, dim]}. Add {dim} to ragged_dims."
        )
    if ragged != [0]:
        order = ragged + [dim for dim in range(rank) if dim not in ragged]
        items = [item.permute(order).flatten(0, len(ragged) - 1) for item in items]
    return mark(torch.cat(items), Form.of(1 + rank, 0, {1 + dim: sizes[:, dim] for dim in ragged}))


@never_compiled
def from_padded(padded: torch.Tensor, lengths: torch.Tensor | Sequence[int]) -> RaggedTensor:
    """Copies the real part of a `(batch, length, ...)` tensor. Differentiable.

    Args:
        padded: the dense batch.
        lengths: `(batch,)` lengths of right-padded items; or `(batch, n)` lengths for its first `n` dims after
            the batch; or a boolean `(batch, length)` mask that is True at the real positions, wherever they are.
    """
    _require_dense("padded", padded, rank=2)
    given = lengths.numpy(force=True) if isinstance(lengths, torch.Tensor) else np.asarray(lengths)
    if given.dtype == np.bool_:
        if given.shape != padded.shape[:2]:
            raise ValueError(f"the mask has shape {given.shape}, but the batch needs {tuple(padded.shape[:2])}.")
        layout, cells = Layout.of(given.sum(axis=1)), np.nonzero(given) if (given[:, 1:] > given[:, :-1]).any() else ()
    else:
        layout, cells = Layout.of(*_checked_lengths(given, padded.shape).T), ()
    if not cells and moves_by_kernel(padded, layout):
        values = segment.unpad(padded.unsqueeze(-1).flatten(2), layout.offsets, layout.total)
        return mark(values.view(layout.total, *padded.shape[2:]), Form.standard(layout, padded.dim() - 2))
    if padded.is_contiguous():
        grid = tuple(padded.shape[: 1 + layout.axes])
        places = on_device(np.flatnonzero(given), padded.device) if cells else layout.places_in(grid, padded)
        values = padded.flatten(0, layout.axes).index_select(0, places)
    else:
        cells = cells or (layout.cells[0], *layout.cells[1])
        values = padded[tuple(on_device(index, padded.device) for index in cells)]
    return mark(values, Form.standard(layout, values.dim() - 1))


@only_inlined
def from_packed(values: torch.Tensor, offsets: torch.Tensor | Sequence[int]) -> RaggedTensor:
    """Views `(total, ...)` values as a batch in which item `i` is `values[offsets[i]:offsets[i + 1]]`."""
    if torch.compiler.is_dynamo_compiling():
        load_support()
    return from_packed_eagerly(values, offsets)


@never_compiled
def from_packed_eagerly(values: torch.Tensor, offsets: torch.Tensor | Sequence[int]) -> RaggedTensor:
    _require_dense("values", values, rank=1)
    layout = Layout.of(checked(torch.as_tensor(offsets, device="cpu"), len(values)).lengths)
    x = mark(stored(values), Form.standard(layout, values.dim() - 1))
    x._link = getattr(values, "_link", None)
    return x


def _from_jagged(nested: Any) -> Any:
    """A view, unless the nested tensor skips some of its values."""
    dim = next(dim for dim, size in enumerate(nested.shape) if not isinstance(size, int))
    values, offsets = nested.values().movedim(dim - 1, 0), nested.offsets()
    if nested.lengths() is not None or offsets[0] != 0 or offsets[-1] != len(values):
        return pack(nested.unbind(), dim - 1)
    return from_packed(values, offsets).movedim(1, dim)


def _from_time_order(sequence: PackedSequence) -> Any:
    sizes = sequence.batch_sizes.numpy()
    layout = Layout.of(np.searchsorted(-sizes, -np.arange(sizes[0])))
    places = on_device(time_order(layout).places, sequence.data.device)
    x = mark(sequence.data.index_select(0, places), Form.standard(layout, sequence.data.dim() - 1))
    return x if sequence.unsorted_indices is None else x[sequence.unsorted_indices]


def _require_dense(name: str, tensor: object, rank: int) -> None:
    if not isinstance(tensor, torch.Tensor) or isinstance(tensor, RaggedTensor):
        raise TypeError(f"{name} must be a dense tensor, not a {type(tensor).__name__}.")
    if hasattr(tensor, "_is_borrowed"):
        raise TypeError(f"{name} was made from a ragged size, and so is a tensor for each item. Use x.max_length.")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not a nested or sparse one.")
    if tensor.dim() < rank:
        raise ValueError(f"{name} needs at least {rank} dims, but has shape {tuple(tensor.shape)}.")


def _require_alike(items: list[torch.Tensor]) -> None:
    if not items:
        raise ValueError("cannot pack no items: their shape and dtype are unknown. Use from_packed(values, [0]).")
    first = items[0]
    for number, item in enumerate(items):
        _require_dense(f"item {number}", item, rank=0 if number else 1)
        for trait in ("ndim", "dtype", "device"):
            if getattr(item, trait) != getattr(first, trait):
                raise ValueError(
                    f"cannot pack items of different {'rank' if trait == 'ndim' else trait}: item {number} has "
                    f"{getattr(item, trait)} (shape {tuple(item.shape)}) and item 0 has {getattr(first, trait)} "
                    f"(shape {tuple(first.shape)}). Convert them first."
                )


def _named_dims(dims: int | Sequence[int], rank: int) -> list[int]:
    listed = [operator.index(dim) for dim in (dims if isinstance(dims, Iterable) else [dims])]
    if not listed or not all(-rank <= dim < rank for dim in listed):
        raise ValueError(f"ragged_dims must name at least one of the items' {rank} dims, not {dims}.")
    return sorted({dim % rank for dim in listed})


def _checked_lengths(given: np.ndarray, shape: torch.Size) -> Integers:
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"lengths must be integers or a boolean mask, not {given.dtype}. For a mask, use .bool().")
    if given.shape == shape[:2] and given.size and set(np.unique(given)) <= {0, 1}:
        raise TypeError("lengths looks like a mask of zeros and ones. Pass mask.bool().")
    lengths = (given[:, None] if given.ndim == 1 else given).astype(np.int64)
    if lengths.ndim != 2 or len(lengths) != shape[0] or not 0 < lengths.shape[1] < len(shape):
        raise ValueError(
            f"lengths of shape {given.shape} don't fit a batch of shape {tuple(shape)}: give one for each item."
        )
    for item, axis in np.argwhere((lengths < 0) | (lengths > shape[1 : 1 + lengths.shape[1]])):
        raise ValueError(
            f"item {item} has length {lengths[item, axis]}, outside 0 to the padded size {shape[1 + axis]}."
        )
    return lengths
