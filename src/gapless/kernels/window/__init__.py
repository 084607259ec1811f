"""Sliding windows over items of different sizes: `values` is `(total cells, channels)`, row-major in each item."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ...dtypes import compute_dtype
from ...torch_private import is_plain_inference
from ..devices import backend, needs_reference, on_gpu
from ..operator import Operator, require_alike
from . import reference
from .plan import Geometry

__all__ = ["Geometry", "chunks", "convolve", "convolve_transposed", "unfold"]
_CHUNK_BYTES = 8 << 20  # of gathered windows at a time: they stay in cache, and malloc reuses the block
_GPU_CHUNK_BYTES = 256 << 20  # there, launches cost more than the cache saves
_LARGEST = 2**31  # of any size or setting, so that no product in the kernel overflows


def unfold(values: torch.Tensor, geometry: Geometry, fill: float = 0.0, rows: range | None = None) -> torch.Tensor:
    """`(windows, taps, channels)`, for all windows or some consecutive `rows`. Taps outside an item read `fill`."""
    first, last = (0, geometry.total_windows) if rows is None else (rows.start, rows.stop)
    if needs_reference(values):
        return reference.unfold(values, geometry, fill, first, last)
    return _unfold(values, *geometry, fill, first, last)


def fold(taps: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """The adjoint of `unfold`: each cell is the sum of the taps that fall on it."""
    return reference.fold(taps, geometry) if needs_reference(taps) else _fold(taps, *geometry)


def convolve(values: torch.Tensor, weight: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """`(windows, groups * outputs)` for a weight of `(groups, outputs, taps, channels in a group)`."""
    if needs_reference(values):
        return _mix(unfold(values, geometry), weight)
    return _convolve(values, *geometry, weight)


def convolve_transposed(values: torch.Tensor, weight: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """The adjoint of `convolve`, from windows to cells. It multiplies no inserted zeros."""
    groups, outputs, taps, channels = weight.shape
    spread = values.reshape(values.size(0), groups, outputs).transpose(0, 1) @ weight.flatten(2)
    return fold(spread.unflatten(2, (taps, channels)).permute(1, 2, 0, 3).flatten(2), geometry)


def chunks(values: torch.Tensor, geometry: Geometry) -> Iterator[range]:
    """Runs of windows that are worth gathering at once. There is at least one."""
    total, size = int(geometry.total_windows), _CHUNK_BYTES if values.is_cpu else _GPU_CHUNK_BYTES
    step = max(size // max(geometry.taps * int(values.size(1)) * values.element_size(), 1), 256)
    return (range(first, min(first + step, total)) for first in range(0, max(total, 1), step))


def _by_group(taps: torch.Tensor, groups: int) -> torch.Tensor:
    """`(groups, windows, taps * channels in a group)`"""
    return taps.unflatten(2, (groups, taps.size(2) // groups)).permute(2, 0, 1, 3).flatten(2)


def _mix(taps: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    groups, outputs, _, channels = weight.shape
    if outputs == channels == 1:  # depthwise: a product of matrices would have one column
        return (taps * weight.flatten(1).T.contiguous()).sum(1, dtype=taps.dtype)
    return (_by_group(taps, groups) @ weight.flatten(2).mT).transpose(0, 1).flatten(1)


def _split(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """An operator's arguments after its first: the geometry, then the rest."""
    return Geometry(*arguments[: len(Geometry._fields)]), *arguments[len(Geometry._fields) :]


def _check(x: torch.Tensor, geometry: Geometry, leading: tuple[int, ...]) -> None:
    require_alike("a window operator", values=x)
    cells, windows, size, stride, padding, dilation, *totals = geometry
    sound = (
        all(s.dtype == torch.int64 and s.dim() == 2 and s.shape == cells.shape for s in (cells, windows))
        and all(0 < len(setting) == cells.size(1) for setting in (size, stride, padding, dilation))
        and all(s.numpy().min(initial=0) >= 0 for s in (cells, windows))
        and [s.numpy().astype(float).prod(axis=1).sum() for s in (cells, windows)] == totals
        and all(0 < n < _LARGEST for n in (*size, *stride, *dilation))
        and all(abs(n) < _LARGEST for n in padding)
    )
    if not sound or x.shape[:-1] != leading:
        raise ValueError(
            f"windows of size {size}, stride {stride}, padding {padding} and dilation {dilation} don't fit values "
            f"of shape {tuple(x.shape)} and the items' sizes. Sizes, strides and dilations must be positive."
        )


def _run_unfold(values: torch.Tensor, *arguments: Any) -> torch.Tensor:
    geometry, fill, first, last = _split(arguments)
    _check(values, geometry, (geometry.total_cells,))
    if not 0 <= first <= last <= geometry.total_windows:
        raise ValueError(f"there are no windows {first} to {last} among {geometry.total_windows}.")
    return backend(__name__, values).unfold(values, geometry, fill, first, last)


def _run_fold(taps: torch.Tensor, *arguments: Any) -> torch.Tensor:
    geometry = Geometry(*arguments)
    _check(taps, geometry, (geometry.total_windows, geometry.taps))
    return backend(__name__, taps).fold(taps, geometry)


def _run_convolve(values: torch.Tensor, *arguments: Any) -> torch.Tensor:
    geometry, weight = _split(arguments)
    _check(values, geometry, (geometry.total_cells,))
    require_alike("a convolution", values=values, weight=weight)
    if weight.dim() != 4 or (weight.size(2), len(weight) * weight.size(3)) != (geometry.taps, values.size(1)):
        raise ValueError(f"a weight of {tuple(weight.shape)} doesn't fit {geometry.taps} taps of {values.size(1)}.")
    if weight.numel() and not on_gpu(values):
        return backend(__name__, values).convolve(values, geometry, weight)
    if weight.numel() and len(weight) == 1:
        return backend(__name__, values).convolve(values, geometry, weight[0])
    return torch.cat([_mix(unfold(values, geometry, rows=rows), weight) for rows in chunks(values, geometry)])


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.geometry, *ctx.rest = _split(inputs[1:])


def _save_convolve(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    """Saves the input, not its windows, which are `taps` times as large."""
    ctx.geometry, weight = _split(inputs[1:])
    ctx.save_for_backward(inputs[0], weight)


def _differentiate_unfold(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    first, missing = ctx.rest[1], ctx.geometry.total_windows - ctx.rest[2]
    whole = F.pad(grad, (0, 0, 0, 0, first, missing)) if first or missing else grad
    return fold(whole, ctx.geometry), *_NO_GRADIENTS, None, None, None


def _differentiate_convolve(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (values, weight), geometry, weight_grad = ctx.saved_tensors, ctx.geometry, None
    is_depthwise = weight.size(1) == weight.size(3) == 1 and weight.numel() > 0
    if is_depthwise and not on_gpu(grad) and is_plain_inference(grad, values, weight) and grad.dtype == values.dtype:
        cpu = backend(__name__, grad)  # these have no gradients of their own
        of_values = cpu.depthwise(grad, geometry, weight, adjoint=True) if ctx.needs_input_grad[0] else None
        of_weight = cpu.depthwise_weight_gradient(grad, geometry, values) if ctx.needs_input_grad[-1] else None
        return of_values, *_NO_GRADIENTS, of_weight
    values_grad = convolve_transposed(grad, weight, geometry) if ctx.needs_input_grad[0] else None
    if ctx.needs_input_grad[-1]:
        grouped = grad.reshape(grad.size(0), *weight.shape[:2]).permute(1, 2, 0)
        total = weight.new_zeros((), dtype=compute_dtype(weight.dtype))
        for rows in chunks(values, geometry):
            part = grouped[..., rows.start : rows.stop] @ _by_group(unfold(values, geometry, rows=rows), len(weight))
            total = total + part.to(total.dtype)
        weight_grad = total.to(weight.dtype).view(weight.shape)
    return values_grad, *_NO_GRADIENTS, weight_grad


_NO_GRADIENTS = [None] * len(Geometry._fields)
_GEOMETRY = (
    "Tensor cells, Tensor windows, int[] size, int[] stride, int[] padding, int[] dilation, "
    "SymInt total_cells, SymInt total_windows"
)
_unfold = Operator(
    f"window_unfold(Tensor values, {_GEOMETRY}, float fill, SymInt first, SymInt last) -> Tensor",
    _run_unfold,
    lambda values, *rest: values.new_empty((rest[-1] - rest[-2], _split(rest)[0].taps, values.size(1))),
)
_fold = Operator(
    f"window_fold(Tensor taps, {_GEOMETRY}) -> Tensor",
    _run_fold,
    lambda taps, *rest: taps.new_empty((Geometry(*rest).total_cells, taps.size(2))),
)
_convolve = Operator(
    f"window_convolve(Tensor values, {_GEOMETRY}, Tensor weight) -> Tensor",
    _run_convolve,
    lambda values, *rest: values.new_empty((_split(rest)[0].total_windows, rest[-1].size(0) * rest[-1].size(1))),
)
_unfold.differentiate(_save, _differentiate_unfold)
_fold.differentiate(_save, lambda ctx, grad: (unfold(grad, ctx.geometry), *_NO_GRADIENTS))
_convolve.differentiate(_save_convolve, _differentiate_convolve)
