"""Adaptive pooling and interpolation. Both work one axis at a time: each new cell mixes a few old ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ...kernels.devices import on_device
from ...kernels.offsets import Integers
from ...kernels.operator import FLOATS
from ..dispatch import Op, name_of, rule
from ..form import Form
from ..rearrange import make_static
from ..sizes import Length, per_item, varies
from ..spatial import as_spatial, per_axis
from ..tensor import RaggedTensor, mark, stored

# From each new cell's position, old length and new length, as columns: its (cells, taps) sources and weights.
Taps = Callable[[Integers, Integers, Integers], tuple[Integers, Any]]


def _resample(op: Op, x: RaggedTensor, axis: int, lengths: Integers, taps: Taps, largest: bool = False) -> RaggedTensor:
    old, values = x._form.layout, stored(x)
    for item in np.flatnonzero((lengths < 0) | ((lengths > 0) != (old.lengths(axis) > 0)))[:1]:
        raise ValueError(f"{name_of(op)} can't resize item {item} from {old.lengths(axis)[item]} to {lengths[item]}.")
    new = old.resized(axis, lengths)
    items, positions = new.cells[0][:, None], [position[:, None] for position in new.cells[1]]
    size = old.lengths(axis)[items]
    sources, weights = taps(positions[axis], size, lengths[items])
    positions[axis] = np.clip(sources, 0, size - 1)
    rows = old.rows(items, positions)
    if largest or weights is None:
        picked = F.embedding(on_device(rows, values.device), values)
        return mark(picked.max(1).values if largest else picked.squeeze(1), Form(new, x._form.dims))
    used = np.broadcast_to(weights != 0, rows.shape)  # leaving the others out keeps a NaN to its own cells
    starts, shares = np.cumsum(used.sum(1)) - used.sum(1), on_device(weights[used], values.device).to(values.dtype)
    flat, starts = on_device(rows[used], values.device), on_device(starts, values.device)
    return mark(F.embedding_bag(flat, values, starts, mode="sum", per_sample_weights=shares), Form(new, x._form.dims))


def _bins(at: Integers, old: Integers, new: Integers) -> tuple[Integers, Any]:
    start, stop = at * old // new, -(-(at + 1) * old // new)
    sources = start + np.arange((stop - start).max(initial=1))
    return np.minimum(sources, stop - 1), (sources < stop) / (stop - start)


def _resized(op: Op, x: RaggedTensor, sizes: list[Any], taps: list[Taps], largest: bool = False) -> torch.Tensor:
    """An axis that gets one size for all items becomes static."""
    result: Any = x
    for axis in reversed(range(len(sizes))):
        if sizes[axis] is not None:
            result = _resample(op, result, axis, per_item(sizes[axis], x.size(0)), taps[axis], largest)
    for dim, size in enumerate(sizes, start=2):
        if size is not None and not isinstance(size, Length):
            result = make_static(result, dim, size)
    return result


@rule(" ".join(f"adaptive_{kind}_pool{axes}d" for kind in ("avg", "max") for axes in (1, 2, 3)))
def adaptive_pool(op: Op, x: Any, output_size: Any, return_indices: bool = False) -> Any:
    axes, largest = int(name_of(op)[-2]), "max" in name_of(op)
    x, sizes = as_spatial(op, x, axes), per_axis(output_size, axes)
    if x is None or return_indices or x.dtype not in FLOATS or op is torch.adaptive_max_pool1d or 0 in sizes:
        return NotImplemented
    if all(type(size) is int and size == 1 for size in sizes):
        return (x.flatten(2).max(2).values if largest else x.mean(list(range(2, x.dim()))))[(..., *[None] * axes)]
    return _resized(op, x, sizes, [_bins] * axes, largest)


def _cubic(distance: np.ndarray, a: float = -0.75) -> np.ndarray:
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, (((distance - 5) * distance + 8) * distance - 4) * a
    return np.where(distance <= 1, near, far)


def _interpolation(mode: str, align_corners: bool, factor: float | None, dtype: Any) -> Taps:
    def taps(at: Integers, old: Integers, new: Integers) -> tuple[Integers, Any]:
        if align_corners:
            place = at.astype(dtype) * ((old - 1).astype(dtype) / np.maximum(new - 1, 1).astype(dtype))
        else:
            scale = dtype(1 / factor) if factor else old.astype(dtype) / new.astype(dtype)
            place = (at.astype(dtype) + dtype(0.5)) * scale - dtype(0.5)
        place = place if mode == "bicubic" else np.maximum(place, 0)
        sources = np.floor(place).astype(np.int64) + (np.arange(-1, 3) if mode == "bicubic" else np.arange(2))
        distance = np.abs(sources - place)
        return sources, _cubic(distance) if mode == "bicubic" else 1 - distance

    return taps


def _nearest(mode: str, factor: float | None, axes: int, dtype: torch.dtype) -> Taps:
    """torch rounds by rules that vary with dtype and rank, so ask it, once for each pair of lengths."""

    def taps(at: Integers, old: Integers, new: Integers) -> tuple[Integers, None]:
        base = int(new.max(initial=0)) + 1
        pairs, which = np.unique(old[:, 0] * base + new[:, 0], return_inverse=True)
        table = np.zeros((len(pairs), base), dtype=np.int64)
        for row, (size, wanted) in zip(table, (divmod(pair, base) for pair in pairs.tolist()), strict=True):
            line, ones = torch.arange(size, dtype=dtype).view(*[1] * (axes + 1), size), [1] * (axes - 1)
            target = {"scale_factor": [*ones, factor]} if factor else {"size": [*ones, wanted]}
            row[:wanted] = F.interpolate(line, mode=mode, **target).flatten().numpy()
        return table[which[:, None], at], None

    return taps


_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


@rule(F.interpolate)
def interpolate(
    op: Op,
    x: Any,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
    antialias: bool = False,
) -> Any:
    axes = x.dim() - 2
    plain = mode in ("nearest", "nearest-exact", "area") and align_corners is None
    x = as_spatial(op, x, axes) if axes > 0 and (plain or _RANKS.get(mode) == axes) else None
    if x is None or antialias or x.dtype not in FLOATS or (size is None) == (scale_factor is None):
        return NotImplemented
    factors, sizes = per_axis(scale_factor, axes), per_axis(size, axes)
    if varies(*factors):
        return NotImplemented
    if size is None:
        scaled = (
            (old, np.floor(old.each * factor).astype(np.int64))
            for old, factor in zip(x.shape[2:], factors, strict=True)
        )
        sizes = [Length(int(each.max(initial=0)), each, old.origin) for old, each in scaled]
    factors = [None] * axes if recompute_scale_factor else factors
    wide = torch.promote_types(x.dtype, torch.float32)
    if mode == "area":
        taps: list[Taps] = [_bins] * axes
    elif plain:
        taps = [_nearest(mode, factor, axes, wide) for factor in factors]
    else:
        real = np.float64 if wide == torch.float64 else np.float32
        taps = [_interpolation(mode, bool(align_corners), factor, real) for factor in factors]
    return _resized(op, x, sizes, taps)
