"""Convolutions and pooling. Pixels are rows and channels are columns, whatever the tensor's order of dims."""

import math
from typing import Any

import torch

from ...kernels.linear import DTYPES
from ..graph import Node
from ..lowering import Lowering, rule
from ..steps import Channelwise, Grid, Product, Unfold, Window
from ..views import Buffer, View, new_view
from ..weights import Sparse
from .products import has_constant_weights

_MOST_TAPS = 1024  # a thread lists those of many windows in its scratch memory


def _windows(low: Lowering, node: Node, x: Node, axes: int, *settings: Any) -> tuple[View, View, Window] | None:
    """The input, the result, and the window of this size, stride, padding and dilation."""
    if len(x.shape) != axes + 2 or x.dtype not in DTYPES or type(node.shape[1]) is not int or 0 in x.shape:
        return None
    lists = [list(setting) * axes if len(setting) == 1 else list(setting) for setting in settings]
    if not all(type(n) is int for setting in lists for n in setting) or math.prod(lists[0]) > _MOST_TAPS:
        return None
    rows = [0, *range(2, axes + 2)]
    view = low.arranged(x, rows, [1], in_order=True)
    if view is None:
        return None
    result = new_view(node.shape, rows, [1], node.dtype)
    cells, windows = (Grid(v.buffer.space, x.shape[0], each.shape[2:]) for v, each in ((view, x), (result, node)))
    return low.in_a_row(view, [1]), result, Window(cells, windows, *lists)


@rule("conv1d conv2d conv3d")
def convolution(
    low: Lowering, node: Node, x: Node, weight: Node, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> View | None:
    if type(groups) is not int or not has_constant_weights(low, node, x, weight, bias):
        return None
    size = weight.shape[2:]
    if isinstance(padding, str):
        spacing = dilation * len(size) if len(dilation) == 1 else dilation
        padding = [(n - 1) * step // 2 if padding == "same" else 0 for n, step in zip(size, spacing, strict=True)]
    if (found := _windows(low, node, x, len(size), size, stride, padding, dilation)) is None:
        return None
    (view, result, window), bias = found, bias and low.constant(bias).contiguous()
    if groups == x.shape[1] == node.shape[1]:
        weights = low.constant(weight).flatten(1).T.contiguous()
        low.steps.append(Channelwise(result.buffer, view.buffer, view.offset, window, "weigh", weights, bias=bias))
        return result
    matrix = low.matrix(weight, groups)
    if all(n == 1 for n in (*window.size, *window.stride)) and not any(window.padding):
        result = View(Buffer(view.buffer.space, node.shape[1], node.dtype), view.with_dim(1, result.dims[1]).dims)
        low.steps.append(Product(result.buffer, view.buffer, view.offset, None, [matrix], bias=bias))
    elif isinstance(matrix, Sparse):
        taps, cells = Buffer(result.buffer.space, matrix.shape.depth, node.dtype), low.copied(view, [1])
        low.steps += [Unfold(taps, cells.buffer, window), Product(result.buffer, taps, 0, None, [matrix], bias=bias)]
    else:
        low.steps.append(Product(result.buffer, view.buffer, view.offset, window, [matrix], bias=bias))
    return result


@rule("max_pool1d max_pool2d max_pool3d")
def max_pool(low: Lowering, node: Node, x: Node, size: Any, stride: Any, padding: Any, dilation: Any, _: bool) -> Any:
    found = (
        _windows(low, node, x, int(node.name[-2]), size, stride or size, padding, dilation) if x in low.views else None
    )
    if found is None:
        return None
    view, result, window = found
    low.steps.append(Channelwise(result.buffer, view.buffer, view.offset, window, "max", None))
    return result


@rule("avg_pool1d avg_pool2d avg_pool3d")
def average_pool(
    low: Lowering,
    node: Node,
    x: Node,
    size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> View | None:
    """Where all windows have one divisor."""
    if x not in low.views or (divisor is None and (ceil_mode or (any(padding) and not counts_padding))):
        return None
    if (found := _windows(low, node, x, int(node.name[-2]), size, stride or size, padding, [1])) is None:
        return None
    view, result, window = found
    scale = torch.full((node.shape[1],), 1 / (divisor or math.prod(window.size)), dtype=torch.float32)
    low.steps.append(Channelwise(result.buffer, view.buffer, view.offset, window, "sum", None, scale=scale))
    return result
