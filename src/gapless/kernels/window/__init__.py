"""Sliding windows over items of different sizes: `values` is `(total cells, channels)`, row-major in each item."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ...jit import compute_dtype
from ..memory import new_result
from ..operator import Operator, needs_reference, require_alike
from . import cpu, reference
from .plan import Geometry

__all__ = ["Geometry", "chunks", "convolve", "convolve_transposed", "pointwise", "unfold"]
_CHUNK_BYTES = 8 << 20  # of gathered windows at a time: they stay in cache, and malloc reuses the block
_LARGEST = 2**31  # of any size or setting, so that no product in the kernel overflows


def unfold(values: torch.Tensor, geometry: Geometry, fill: float = 0.0, rows: range | None = None) -> torch.Tensor:
    """`(windows, taps, channels)`, for all windows or some consecutive `rows`. Taps outside an item read `fill`."""
    rows = range(_count(geometry.windows)) if rows is None else rows
    if needs_reference("window", values):
        return reference.unfold(values, geometry, fill, rows.start, rows.stop)
    return _unfold(values, *geometry, fill, rows.start, rows.stop)


def fold(taps: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """The adjoint of `unfold`: each cell is the sum of the taps that fall on it."""
    total = _count(geometry.cells)
    return reference.fold(taps, geometry, total) if needs_reference("window", taps) else _fold(taps, *geometry, total)


def convolve(values: torch.Tensor, weight: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """`(windows, groups * outputs)` for a weight of `(groups, outputs, taps, channels in a group)`."""
    if needs_reference("window", values):
        return _mix(unfold(values, geometry), weight)
    return _Convolution.apply(values, weight, geometry)


def pointwise(values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """A convolution whose windows are the cells themselves: one product with `(outputs, channels)`."""
    return F.linear(values, weight)


def convolve_transposed(values: torch.Tensor, weight: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """The adjoint of `convolve`, from windows to cells. It multiplies no inserted zeros."""
    groups, outputs, taps, channels = weight.shape
    spread = values.reshape(len(values), groups, outputs).transpose(0, 1) @ weight.flatten(2)
    return fold(spread.unflatten(2, (taps, channels)).permute(1, 2, 0, 3).flatten(2), geometry)


def chunks(values: torch.Tensor, geometry: Geometry) -> Iterator[range]:
    """Runs of windows that are worth gathering at once. There is at least one."""
    total = _count(geometry.windows)
    step = max(_CHUNK_BYTES // max(geometry.taps * values.size(1) * values.itemsize, 1), 256)
    return (range(first, min(first + step, total)) for first in range(0, max(total, 1), step))


def _by_group(taps: torch.Tensor, groups: int) -> torch.Tensor:
    """`(groups, windows, taps * channels in a group)`"""
    return taps.unflatten(2, (groups, taps.size(2) // groups)).permute(2, 0, 1, 3).flatten(2)


def _mix(taps: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    groups, outputs, _, channels = weight.shape
    if outputs == channels == 1:  # depthwise: a product of matrices would have one column
        return (taps * weight.flatten(1).T.contiguous()).sum(1, dtype=taps.dtype)
    return (_by_group(taps, groups) @ weight.flatten(2).mT).transpose(0, 1).flatten(1)


class _Convolution(torch.autograd.Function):
    """Saves the input, not its windows, which are `taps` times as large."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, weight: torch.Tensor, geometry: Geometry) -> torch.Tensor:
        ctx.save_for_backward(values, weight)
        ctx.geometry, (groups, outputs, *_) = geometry, weight.shape
        out, weight = new_result((_count(geometry.windows), groups * outputs), values.dtype), weight.contiguous()
        for rows in chunks(values, geometry):
            taps, part = unfold(values, geometry, rows=rows), out[rows.start : rows.stop]
            if groups == 1:
                torch.mm(taps.flatten(1), weight[0].flatten(1).T, out=part)
            else:
                part.copy_(_mix(taps, weight))
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None, None]:
        (values, weight), geometry = ctx.saved_tensors, ctx.geometry
        grad = grad.as_subclass(torch.Tensor)
        values_grad = convolve_transposed(grad, weight, geometry) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return values_grad, None, None
        grouped = grad.reshape(len(grad), *weight.shape[:2]).permute(1, 2, 0)
        total = weight.new_zeros((), dtype=compute_dtype(weight.dtype))
        for rows in chunks(values, geometry):
            part = grouped[..., rows.start : rows.stop] @ _by_group(unfold(values, geometry, rows=rows), len(weight))
            total = total + part.to(total.dtype)
        return values_grad, total.to(weight.dtype).view(weight.shape), None


def _count(sizes: torch.Tensor) -> int:
    return int(sizes.numpy().prod(axis=1).sum())


def _checked(x: torch.Tensor, arguments: tuple[Any, ...], cells: int, taps: bool) -> Geometry:
    geometry = Geometry(*arguments)
    require_alike("a window operator", values=x)
    sizes, (size, stride, padding, dilation) = geometry[:2], geometry[2:]
    sound = (
        all(s.dtype == torch.int64 and s.dim() == 2 and s.shape == sizes[0].shape for s in sizes)
        and all(0 < len(setting) == sizes[0].size(1) for setting in geometry[2:])
        and all(0 <= s.numpy().min(initial=0) <= s.numpy().astype(float).prod(axis=1).sum() < 2**53 for s in sizes)
        and all(0 < n < _LARGEST for n in (*size, *stride, *dilation))
        and all(abs(n) < _LARGEST for n in padding)
    )
    expected = (_count(geometry.windows), geometry.taps) if sound and taps else (cells,)
    if not sound or cells != _count(geometry.cells) or x.shape[:-1] != expected:
        raise ValueError(
            f"windows of size {size}, stride {stride}, padding {padding} and dilation {dilation} don't fit values "
            f"of shape {tuple(x.shape)} and the items' sizes. Sizes, strides and dilations must be positive."
        )
    return geometry


def _run_unfold(values: torch.Tensor, *arguments: Any) -> torch.Tensor:
    geometry, (fill, first, last) = _checked(values, arguments[:6], len(values), taps=False), arguments[6:]
    if not 0 <= first <= last <= _count(geometry.windows):
        raise ValueError(f"there are no windows {first} to {last} among {_count(geometry.windows)}.")
    out = new_result((last - first, geometry.taps, values.size(1)), values.dtype)
    cpu.run(values, out, geometry, first, fill, adjoint=False)
    return out


def _run_fold(taps: torch.Tensor, *arguments: Any) -> torch.Tensor:
    geometry, dtype = _checked(taps, arguments[:6], arguments[6], taps=True), compute_dtype(taps.dtype)
    out = new_result((arguments[6], taps.size(2)), dtype)
    cpu.run(taps.to(dtype), out, geometry, 0, 0.0, adjoint=True)
    return out.to(taps.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.geometry, ctx.rows = Geometry(*inputs[1:7]), inputs[8:]


def _differentiate_unfold(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    first, missing = ctx.rows[0], _count(ctx.geometry.windows) - ctx.rows[1]
    return fold(F.pad(grad, (0, 0, 0, 0, first, missing)) if first or missing else grad, ctx.geometry), *[None] * 9


_GEOMETRY = "Tensor cells, Tensor windows, int[] size, int[] stride, int[] padding, int[] dilation"
_unfold = Operator(
    f"window_unfold(Tensor values, {_GEOMETRY}, float fill, SymInt first, SymInt last) -> Tensor",
    _run_unfold,
    lambda values, *rest: values.new_empty((rest[-1] - rest[-2], Geometry(*rest[:6]).taps, values.size(1))),
)
_fold = Operator(
    f"window_fold(Tensor taps, {_GEOMETRY}, SymInt total) -> Tensor",
    _run_fold,
    lambda taps, *rest: taps.new_empty((rest[-1], taps.size(2))),
)
_unfold.differentiate(_save, _differentiate_unfold)
_fold.differentiate(_save, lambda ctx, grad: (unfold(grad, ctx.geometry), *[None] * 7))
