"""What each route's kernels are specialised on, and small arguments of such a kind for their first run."""

from typing import Any

import torch

from ...epilogue import Epilogue
from ...first_run import Draw
from ..call import Product, grouped
from ..pattern import Pattern
from ..window import Window
from .plan import block_of

Block = tuple[int, int]
Size = tuple[int, int] | None  # of a window


def kind_of_product(product: Product) -> tuple[Any, ...]:
    size, block = product.window and product.window.size, block_of(product.matrix()[0])
    settings = product.adjoint, product.channels_last, product.bias is not None, product.epilogue.activation
    return product.x.dtype, block, size, *settings


def kind_of_sampled(grad: torch.Tensor, x: torch.Tensor, pattern: Pattern, window: Window | None) -> tuple[Any, ...]:
    return x.dtype, block_of(grouped(pattern, window)), window and window.size


def pattern_of(block: Block, rows: int, columns: int) -> Pattern:
    down, across = torch.arange(rows, device="cpu") // block[0], torch.arange(columns, device="cpu") // block[1]
    return Pattern.of((down[:, None] + across) % (2 + down[:, None] % 3 + 3 * (block[1] == 1)) == 0)


def product(
    draw: Draw,
    dtype: torch.dtype,
    block: Block,
    size: Size,
    adjoint: bool,
    channels_last: bool,
    biased: bool,
    activation: str | None,
    tokens: int = 140,
) -> list[Product]:
    """The block is that of the matrix that is multiplied by, so an adjoint's pattern is made by transposing that."""
    window, taps = size and Window(size, (2, 1), (1, 0), (1, 1), 1), size[0] * size[1] if size else 1
    pattern = pattern_of(block, max(2 * block[0], 16), max(block[1], 16) * (taps if size else 3))
    pattern = pattern.transposed(taps)[0] if adjoint else pattern
    inputs, outputs = [tokens, pattern.columns], [tokens, pattern.rows]
    if size:
        inputs, outputs = [2, pattern.columns // taps, size[0] + 2, size[1] + 4], [2, pattern.rows, 3, 5]
    inputs, outputs = (outputs, inputs) if adjoint else (inputs, outputs)
    x, values, bias = draw(dtype, *inputs), draw(dtype, pattern.count), draw(dtype, outputs[1]) if biased else None
    return [Product(x, values, bias, pattern, window or None, outputs, adjoint, channels_last, Epilogue(activation))]


def product_of_few(draw: Draw, *kind: Any) -> list[Product]:
    return product(draw, *kind, tokens=2)  # type: ignore[misc]


def sampled(draw: Draw, dtype: torch.dtype, block: Block, size: Size) -> tuple[Any, ...]:
    (made,) = product(draw, dtype, block, size, False, False, False, None)
    return draw(dtype, *made.shape), made.x, made.pattern, made.window


def move(draw: Draw, dtype: torch.dtype, to_dense: bool) -> tuple[Any, ...]:
    pattern = pattern_of((1, 1), 5, 600)
    return draw(dtype, pattern.count if to_dense else pattern.rows * pattern.columns), pattern, to_dense
