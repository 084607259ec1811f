"""Chooses a route for a product on a GPU, and launches it. Arguments are checked before they come here."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ....dtypes import compute_dtype
from ....jit.gpu import Tile, fastest, tiles_in, wide
from ...devices import resident
from ...first_run import guarded
from .. import reference
from ..call import Product, grouped
from ..pattern import Pattern
from ..window import Window
from . import kernels, samples
from .panels import POINTWISE, as_rows, from_panel, to_panel
from .plan import FEW_TOKENS, arrays, block_of, height_of, prefers_dense

_PROGRAMS = 1024  # that fill a large GPU
_SINGLE, _HALF = torch.float32, torch.bfloat16


def multiply(call: Product) -> torch.Tensor:
    outputs = call.x.shape if call.adjoint else call.shape
    tokens = math.prod(outputs) // max(call.pattern.rows, 1)

    def sparse() -> torch.Tensor:
        if call.window is None and block_of(call.matrix()[0])[1] > 1:
            return _of_blocks(call)
        return _of_few(call) if call.window is None and tokens <= FEW_TOKENS else _of_panels(call)

    def dense() -> torch.Tensor:
        return reference.dense_product(call, move(call.values, call.pattern, True))

    name = "a transposed sparse product" if call.adjoint else "a sparse product"
    return _faster(name, [sparse, dense], call.x, tokens, call.pattern, call.window)


def sampled(grad: torch.Tensor, x: torch.Tensor, pattern: Pattern, window: Window | None) -> torch.Tensor:
    kernel = _sampled_blocks if window is None and block_of(pattern)[1] > 1 else _sampled_panels
    routes = [
        lambda: kernel(grad, x, pattern, window),
        lambda: move(reference.dense_sampled(grad, x, pattern, window), pattern, False),
    ]
    return _faster("a sparse weight's gradient", routes, x, grad.numel() // max(pattern.rows, 1), pattern, window)


def _faster(
    name: str,
    routes: list[Callable[[], torch.Tensor]],
    x: torch.Tensor,
    tokens: int,
    pattern: Pattern,
    window: Window | None,
) -> torch.Tensor:
    """Runs the sparse route or the dense one. Where they can't be timed, an estimate decides."""
    cells, guess = pattern.rows * pattern.columns, prefers_dense(pattern, tokens, x.dtype, window and window.groups)
    kind = (pattern.shape, pattern.block, 32 * pattern.count // max(cells, 1), tokens.bit_length() // 2, window)
    return routes[fastest(name, kind, cells * tokens, x, routes, int(guess))]()


@guarded(
    "sparse weights",
    reference=lambda source, pattern, to_dense: (reference.scatter if to_dense else reference.gather)(source, pattern),
    kind=lambda source, _, to_dense: (source.dtype, to_dense),
    sample=samples.move,
    examples=[(_SINGLE, True), (_HALF, False)],
)
def move(source: torch.Tensor, pattern: Pattern, to_dense: bool) -> torch.Tensor:
    """Flat dense values from compact ones, or the reverse."""
    out = source.new_zeros(pattern.rows * pattern.columns) if to_dense else source.new_empty(pattern.count)
    values, dense = (source, out) if to_dense else (out, source)
    kernels.sparse_move.launch(
        [Tile(columns=128)],
        pattern.count,
        lambda _: pattern.rows * bool(pattern.count),
        values=values,
        dense=dense,
        columns=pattern.columns,
        TO_DENSE=to_dense,
        **arrays(pattern, out.device, "offsets", "indices"),
    )
    return out


def _matrix(call: Product) -> tuple[Pattern, torch.Tensor]:
    """The pattern that is multiplied by, and the values in its order."""
    (pattern, order), device = call.matrix(), call.values.device
    if order is None:
        return pattern, call.values
    return pattern, call.values.index_select(0, pattern.derive(device, lambda: resident(order.numpy(), device)))


def _route(name: str, sample: Any, *examples: tuple[Any, ...]) -> Any:
    return guarded(name, reference=reference.product, kind=samples.kind_of_product, sample=sample, examples=examples)


@_route(
    "sparse products",
    samples.product,
    (_SINGLE, (1, 1), None, False, False, True, "gelu"),
    (_SINGLE, (2, 1), (3, 3), False, False, True, "relu"),
    (_HALF, (4, 1), (3, 3), True, True, False, None),
)
def _of_panels(call: Product) -> torch.Tensor:
    (pattern, values), panel = _matrix(call), to_panel(call.x, call.window, call.shape, call.adjoint)
    height, tokens = height_of(pattern), panel.size(1)
    out = panel.new_empty((pattern.rows, tokens), dtype=compute_dtype(panel.dtype))
    kernels.sparse_panel.launch(
        [Tile(8, 64), Tile(8, 128, warps=8), Tile(16, 32)],
        pattern.count * tokens,
        lambda tile: tiles_in(pattern.rows // height, tile.rows) * (tokens // tile.columns),
        panel=panel,
        values=values,
        out=out,
        groups=pattern.rows // height,
        panel_stride=tokens,
        HEIGHT=height,
        **arrays(pattern, out.device, "offsets", "indices", "order", height=height),
    )
    return from_panel(out, call)


@_route("sparse products of few tokens", samples.product_of_few, (_SINGLE, (1, 1), None, False, False, True, "silu"))
def _of_few(call: Product) -> torch.Tensor:
    (pattern, values), x, out = _matrix(call), as_rows(call.x), call.x.new_empty(call.shape)
    kernels.sparse_few.launch(
        [Tile(4, depth=64)],
        pattern.count * len(x),
        lambda tile: tiles_in(pattern.rows, tile.rows) * len(x),
        x=x,
        values=values,
        bias=call.bias,
        out=out,
        rows=pattern.rows,
        x_step=x.stride(0),
        WIDE=wide(x.dtype),
        ACTIVATION=call.epilogue.activation,
        **arrays(pattern, out.device, "offsets", "indices"),
    )
    return out


@_route(
    "block-sparse products",
    samples.product,
    (_HALF, (32, 32), None, False, False, True, "gelu_tanh"),
    (_SINGLE, (16, 64), None, True, False, False, None),
)
def _of_blocks(call: Product) -> torch.Tensor:
    (pattern, values), x, out = _matrix(call), as_rows(call.x), call.x.new_empty(call.shape)
    height, width = block_of(pattern)
    kernels.sparse_blocks.launch(
        [Tile(128, stages=3), Tile(64, stages=3), Tile(256, warps=8, stages=3)]
        if x.itemsize == 2
        else [Tile(64), Tile(32)],
        pattern.count * len(x),
        lambda tile: pattern.rows // height * tiles_in(len(x), tile.rows),
        x=x,
        values=values,
        bias=call.bias,
        out=out,
        groups=pattern.rows // height,
        tokens=len(x),
        x_stride=x.stride(0),
        HEIGHT=height,
        WIDTH=width,
        WIDE=wide(x.dtype),
        ACTIVATION=call.epilogue.activation,
        **arrays(pattern, out.device, "offsets", "indices", "order", height=height),
    )
    return out


def _gradient(name: str, *examples: tuple[Any, ...]) -> Any:
    parts = {"reference": reference.sampled, "kind": samples.kind_of_sampled, "sample": samples.sampled}
    return guarded(name, examples=examples, **parts)


@_gradient("the gradient of sparse weights", (_SINGLE, (1, 1), None), (_HALF, (1, 1), (3, 3)))
def _sampled_panels(grad: torch.Tensor, x: torch.Tensor, pattern: Pattern, window: Window | None) -> torch.Tensor:
    left, right = to_panel(grad, window and POINTWISE, grad.shape), to_panel(x, window, grad.shape)
    out = x.new_empty(pattern.count)
    kernels.sampled_panels.launch(
        [Tile(16, 64), Tile(16, 128)],
        pattern.count * left.size(1),
        lambda tile: tiles_in(pattern.count, tile.rows),
        grad=left,
        x=right,
        out=out,
        count=pattern.count,
        panel_stride=left.size(1),
        WIDE=wide(x.dtype),
        **arrays(grouped(pattern, window), out.device, "owners", "indices"),
    )
    return out


@_gradient("the gradient of block-sparse weights", (_HALF, (32, 32), None), (_SINGLE, (16, 64), None))
def _sampled_blocks(grad: torch.Tensor, x: torch.Tensor, pattern: Pattern, window: None) -> torch.Tensor:
    """A pattern has too few blocks to fill a GPU, so the tokens are cut into parts, whose sums are added afterwards."""
    grad, x, (height, width) = as_rows(grad), as_rows(x), block_of(pattern)
    blocks = pattern.count // (height * width)
    parts = max(min(_PROGRAMS // blocks, len(x) // 64), 1)
    out = x.new_empty((parts, pattern.count), dtype=compute_dtype(x.dtype))
    kernels.sampled_blocks.launch(
        [Tile(depth=128 // x.itemsize, stages=3), Tile(depth=32, warps=2)],
        pattern.count * len(x),
        lambda _: blocks * parts,
        grad=grad,
        x=x,
        out=out,
        blocks=blocks,
        parts=parts,
        tokens=len(x),
        grad_stride=grad.stride(0),
        x_stride=x.stride(0),
        HEIGHT=height,
        WIDTH=width,
        **arrays(pattern, out.device, "offsets", "indices", "corners"),
    )
    return out.sum(0).to(x.dtype)
