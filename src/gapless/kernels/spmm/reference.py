"""The specification: a sparse product is the dense product, with zeros outside the pattern."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch.nn.grad import conv2d_input, conv2d_weight

from .call import Product
from .pattern import Pattern
from .window import Window


def scatter(values: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    return values.new_zeros(pattern.rows * pattern.columns).index_copy(0, pattern.places().to(values.device), values)


def gather(dense: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    return dense.index_select(0, pattern.places().to(dense.device))


def conv2d(
    x: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None, window: Window, after: tuple[int, int]
) -> torch.Tensor:
    """`after` is the padding that follows the last cell."""
    if after != window.padding:
        x = F.pad(x, (0, after[1] - window.padding[1], 0, after[0] - window.padding[0]))
    return F.conv2d(x, _weight(matrix, window), bias, *window[1:])


def product(call: Product) -> torch.Tensor:
    return dense_product(call, scatter(call.values, call.pattern))


def sampled(grad: torch.Tensor, x: torch.Tensor, pattern: Pattern, window: Window | None) -> torch.Tensor:
    return gather(dense_sampled(grad, x, pattern, window), pattern)


def dense_product(call: Product, cells: torch.Tensor) -> torch.Tensor:
    """With all the cells of the matrix in place of its values."""
    x, matrix, window = call.x, cells.view(call.pattern.shape), call.window
    if window is None:
        out = F.linear(x, matrix.T if call.adjoint else matrix, call.bias)
    elif call.adjoint:
        down, across = _lacking(window, call.shape, x.shape)
        padded = (*call.shape[:2], call.shape[2] + down, call.shape[3] + across)
        out = F.pad(conv2d_input(padded, _weight(matrix, window), x, *window[1:]), (0, -across, 0, -down))
        out = out if call.bias is None else out + call.bias[:, None, None]
    else:
        down, across = _lacking(window, x.shape, call.shape)
        out = conv2d(x, matrix, call.bias, window, (window.padding[0] + down, window.padding[1] + across))
    return call.epilogue.apply(out).to(x.dtype).contiguous(memory_format=call.order)


def dense_sampled(grad: torch.Tensor, x: torch.Tensor, pattern: Pattern, window: Window | None) -> torch.Tensor:
    """The gradient of every cell of the matrix."""
    if window is None:
        return (grad.unsqueeze(0).flatten(0, -2).T @ x.unsqueeze(0).flatten(0, -2)).to(x.dtype).flatten()
    (down, across), shape = _lacking(window, x.shape, grad.shape), (pattern.rows, pattern.columns // window.taps)
    padded = F.pad(x, (0, across, 0, down)) if down or across else x
    return conv2d_weight(padded, (*shape, *window.size), grad, *window[1:]).flatten()


def _lacking(window: Window, inputs: Sequence[int], outputs: Sequence[int]) -> list[int]:
    """The cells to add after each axis of the input, or to cut off, for equal padding to give this many windows."""
    found = []
    for cells, windows, size, stride, padding, dilation in zip(inputs[2:], outputs[2:], *window[:4], strict=True):
        lacking = (windows - 1) * stride + (size - 1) * dilation + 1 - cells - 2 * padding
        found.append(0 if -stride < lacking <= 0 else lacking)
    return found


def _weight(matrix: torch.Tensor, window: Window) -> torch.Tensor:
    return matrix.view(len(matrix), matrix.size(1) // window.taps, *window.size)
