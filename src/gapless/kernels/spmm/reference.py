"""The specification: a sparse product is the dense product, with zeros outside the pattern."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from .pattern import Pattern
from .window import Window

ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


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
    weight = matrix.view(len(matrix), matrix.size(1) // window.taps, *window.size)
    return F.conv2d(x, weight, bias, window.stride, window.padding, window.dilation, window.groups)
