"""Moves activations into panels and out of them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ....jit.gpu import GpuKernel, Tile, tiles_in
from ...memory import unit_stride
from ..call import Product
from ..window import Window
from . import kernels

WIDEST = 128  # tile of tokens: a panel is padded with zeros to a multiple of it
POINTWISE = Window((1, 1), (1, 1), (0, 0), (1, 1), 1)


def as_rows(x: torch.Tensor) -> torch.Tensor:
    return unit_stride(x.reshape(x.shape[:-1].numel(), x.size(-1)))


def to_panel(x: torch.Tensor, window: Window | None, shape: Sequence[int], adjoint: bool = False) -> torch.Tensor:
    """For a window, `shape` is that of the images that have a cell for each token."""
    if window is None:
        x = as_rows(x)
        panel = _new_panel(x, x.size(1), len(x))
        _launch(kernels.rows_to_panel, x=x, panel=panel, feature_stride=x.size(1), tokens=len(x), x_stride=x.stride(0))
        return panel
    plane = math.prod(shape[2:])
    panel = _new_panel(x, x.size(1) * window.taps, len(x) * plane)
    arguments: dict[str, Any] = dict(zip(("x_image", "x_channel", "x_down", "x_across"), x.stride(), strict=True))
    for name, pair in zip(("cells", "SIZE", "stride", "padding", "dilation"), (x.shape[2:], *window[:4]), strict=True):
        arguments |= {f"{name}0": pair[0], f"{name}1": pair[1]}
    arguments |= {"features": len(panel), "tokens": len(x) * plane, "plane": plane, "across": shape[3]}
    _launch(kernels.windows_to_panel, x=x, panel=panel, ADJOINT=adjoint, **arguments)
    return panel


def from_panel(panel: torch.Tensor, product: Product) -> torch.Tensor:
    """It adds the bias and applies the activation on the way."""
    out = torch.empty(product.shape, dtype=product.x.dtype, device=panel.device, memory_format=product.order)
    _launch(
        kernels.from_panel,
        out=out,
        panel=panel,
        bias=product.bias,
        feature_stride=len(panel),
        tokens=out.numel() // max(len(panel), 1),
        plane=math.prod(product.shape[2:]),
        PLANES=bool(product.window) and not product.channels_last,
        ACTIVATION=product.epilogue.activation,
    )
    return out


def _new_panel(like: torch.Tensor, features: int, tokens: int) -> torch.Tensor:
    return like.new_empty((features, tiles_in(tokens, WIDEST) * WIDEST))


def _launch(kernel: GpuKernel, **arguments: Any) -> None:
    features, tokens = arguments["panel"].shape
    kernel.launch(
        [Tile(32, 64)],
        features * tokens,
        lambda tile: tiles_in(features, tile.rows) * (tokens // tile.columns),
        panel_stride=tokens,
        **arguments,
    )
