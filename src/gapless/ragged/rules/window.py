"""Convolution and pooling. A window never reaches from one item into the next."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ...kernels import window
from ...kernels.devices import host_tensor, on_device
from ...kernels.offsets import Integers
from ...kernels.operator import FLOATS, cast_as_autocast
from ..dispatch import Op, mixes_items, name_of, rule
from ..form import Form
from ..layout import Layout
from ..sizes import Length, per_item, varies
from ..spatial import as_spatial, per_axis
from ..tensor import RaggedTensor, mark, stored
from ..trees import leaves


def _axes(op: Op) -> int:
    return next(int(letter) for letter in name_of(op) if letter.isdigit())


def _result_layout(op: Op, x: RaggedTensor, sizes: Integers) -> Layout:
    """An empty item stays empty. Any other must be large enough for one window, as it must be alone."""
    layout = x._form.layout
    for item in np.flatnonzero((sizes < 1).any(axis=1) & (layout.counts > 0))[:1]:
        raise ValueError(
            f"{name_of(op)} would give item {item}, of size {layout.sizes[item].tolist()}, the size "
            f"{sizes[item].tolist()}. Pad that item, or leave it out."
        )
    return Layout.of(*np.where(layout.sizes > 0, sizes.clip(0), 0).T)


def _settings(axes: int, *given: Any) -> list[Integers]:
    """Size, stride, padding and dilation."""
    size, stride, padding, dilation = (np.array(per_axis(setting, axes), dtype=np.int64) for setting in given)
    if varies(*leaves(given)):
        raise mixes_items("a window", "can't have a ragged size, stride or padding")
    if min(size.min(), stride.min(), dilation.min()) < 1 or padding.min() < 0:
        raise ValueError(f"size, stride and dilation must be positive, and padding not negative, but they are {given}.")
    return [size, stride, padding, dilation]


def _geometry(cells: Layout, windows: Layout, settings: list[Integers]) -> window.Geometry:
    size, stride, padding, dilation = (setting.tolist() for setting in settings)
    sizes = host_tensor(cells.sizes), host_tensor(windows.sizes)
    return window.Geometry(*sizes, size, stride, padding, dilation, cells.total, windows.total)


def _operands(op: Op, x: Any, weight: torch.Tensor, bias: Any, groups: int, channels: int) -> Any:
    """The input, its values, the weight as `(groups, outputs, taps, channels)` and the bias; or None."""
    x = as_spatial(op, x, _axes(op))
    if x is None or x.dtype not in FLOATS or isinstance(weight, RaggedTensor) or isinstance(bias, RaggedTensor):
        return None
    if weight.dim() != x.dim() or groups < 1 or len(weight) % groups or x.size(1) != channels:
        raise ValueError(
            f"{name_of(op)} got {x.size(1)} channels for a weight of shape {tuple(weight.shape)} in {groups} groups."
        )
    values, weight = cast_as_autocast(stored(x), weight)
    if values.dtype != weight.dtype:
        raise TypeError(f"{name_of(op)} got an input of {values.dtype} and a weight of {weight.dtype}.")
    return x, values, weight.flatten(2).mT.unflatten(0, (groups, -1)), None if bias is None else bias.to(weight.dtype)


@rule("conv1d conv2d conv3d")
def convolution(
    op: Op, x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    operands = _operands(op, x, weight, bias, groups, weight.size(1) * groups)
    if operands is None:
        return NotImplemented
    x, values, grouped, bias = operands
    settings = _settings(_axes(op), weight.shape[2:], stride, 0 if isinstance(padding, str) else padding, dilation)
    size, step, before, spacing = settings
    reach, after = spacing * (size - 1), before
    if padding == "same" and (step == 1).all():
        before, after = reach // 2, reach - reach // 2
    elif isinstance(padding, str) and padding != "valid":
        raise ValueError(f"padding must be numbers, 'valid', or 'same' with a stride of 1, not {padding!r}.")
    cells = x._form.layout
    windows = _result_layout(op, x, (cells.sizes + before + after - reach - 1) // step + 1)
    result = window.convolve(values, grouped, _geometry(cells, windows, [size, step, before, spacing]))
    return mark(result if bias is None else result + bias, Form(windows, x._form.dims))


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed_convolution(
    op: Op,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    operands = _operands(op, x, weight, bias, groups, len(weight))
    if operands is None or varies(*leaves(output_padding)):
        return NotImplemented
    x, values, grouped, bias = operands
    size, step, trim, spacing = settings = _settings(_axes(op), weight.shape[2:], stride, padding, dilation)
    windows, extra = x._form.layout, np.array(per_axis(output_padding, _axes(op)))
    cells = _result_layout(op, x, (windows.sizes - 1) * step - 2 * trim + spacing * (size - 1) + extra + 1)
    result = window.convolve_transposed(values, grouped, _geometry(cells, windows, settings))
    return mark(result if bias is None else result + bias, Form(cells, x._form.dims))


def _pool(op: Op, x: RaggedTensor, settings: list[Integers], ceil_mode: bool, fill: float, reduce: Any) -> RaggedTensor:
    (size, stride, padding, dilation), cells, values = settings, x._form.layout, stored(x)
    if (2 * padding > dilation * (size - 1) + 1).any():
        raise ValueError(f"padding {padding.tolist()} must be at most half of the window, {size.tolist()}.")
    counts = (cells.sizes + 2 * padding - dilation * (size - 1) - 1 + (stride - 1) * ceil_mode) // stride + 1
    windows = _result_layout(op, x, counts - (ceil_mode & ((counts - 1) * stride >= cells.sizes + padding)))
    geometry = _geometry(cells, windows, settings)
    # Backward through a run of windows costs as much as through all, so only inference works in runs.
    runs = [None] if values.requires_grad and torch.is_grad_enabled() else window.chunks(values, geometry)
    pooled = torch.cat([reduce(window.unfold(values, geometry, fill, rows)) for rows in runs])
    return mark(pooled, Form(windows, x._form.dims))


@rule("max_pool1d max_pool2d max_pool3d")
def max_pool(
    op: Op,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    x = as_spatial(op, x, _axes(op))
    if x is None or return_indices or x.dtype not in FLOATS:
        return NotImplemented
    if _covers_each_item(op, x, kernel_size, padding):
        return getattr(F, f"adaptive_{name_of(op)}")(x, 1)
    settings = _settings(_axes(op), kernel_size, stride or kernel_size, padding, dilation)
    # `max` gives a tie's whole gradient to the first, as pooling does; `amax` is faster.
    return _pool(op, x, settings, ceil_mode, -math.inf, lambda t: t.max(1).values if t.requires_grad else t.amax(1))


@rule("avg_pool1d avg_pool2d avg_pool3d")
def average_pool(
    op: Op,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    x = as_spatial(op, x, _axes(op))
    if x is None or x.dtype not in FLOATS:
        return NotImplemented
    if _covers_each_item(op, x, kernel_size, padding) and divisor_override is None:
        return getattr(F, f"adaptive_{name_of(op)}")(x, 1)
    settings = _settings(_axes(op), kernel_size, stride or kernel_size, padding, 1)
    sums = _pool(op, x, settings, ceil_mode, 0.0, lambda taps: taps.sum(1, dtype=taps.dtype))
    if divisor_override is not None:
        return sums / divisor_override
    (items, positions), counts = sums._form.layout.cells, 1
    for axis, (size, step, pad, _) in enumerate(zip(*settings, strict=True)):
        start, margin = positions[axis] * step - pad, pad * count_include_pad
        end = np.minimum(start + size, x._form.layout.lengths(axis)[items] + margin)
        counts = counts * (end - np.maximum(start, -margin))
    return mark(stored(sums) / on_device(np.asarray(counts), x.device)[:, None], sums._form)


@rule("lp_pool1d lp_pool2d lp_pool3d")
def power_pool(op: Op, x: Any, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False) -> Any:
    if norm_type == 0 or math.isinf(norm_type):
        return NotImplemented
    means = getattr(F, f"avg_pool{_axes(op)}d")(x.pow(norm_type), kernel_size, stride, 0, ceil_mode)
    return (means.sign() * means.abs().relu() * math.prod(per_axis(kernel_size, _axes(op)))).pow(1 / norm_type)


def _covers_each_item(op: Op, x: RaggedTensor, kernel_size: Any, padding: Any) -> bool:
    """Whether this is global pooling written as `F.max_pool1d(x, x.size(2))`."""
    sizes = per_axis(kernel_size, _axes(op))
    if not any(isinstance(size, Length) for size in sizes):
        return False
    each = np.stack([per_item(size, len(x)) for size in sizes], axis=1)
    if any(per_axis(padding, _axes(op))) or not np.array_equal(each, x._form.layout.sizes):
        raise mixes_items(op, "takes a ragged size as its window only to pool each whole item")
    return True
