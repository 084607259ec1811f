"""Fuses NequIP's convolutions. Saved models name the public functions, so they must stay."""

from typing import Any

import torch
from torch import nn

from ..equivariant.radial import tall_product
from .e3nn import FUSED, can_convolve, convolve
from .patching import has_stock_forward, instances, is_patched, patch, unpatch
from .report import Log

_MODULE, _CLASS = "nequip.nn._tp_scatter_base", "TensorProductScatter"


def adapt(model: nn.Module, log: Log) -> None:
    for layer in instances(model, _MODULE, _CLASS):
        if has_stock_forward(layer, _CLASS) and can_convolve(layer.tp):
            patch(layer, forward)
        if is_patched(layer, forward):
            log.changed(layer, FUSED)
    for block in instances(model, "nequip.nn.interaction_block", "InteractionBlock"):
        for layer in instances(block, "nequip.nn.mlp", "ScalarLinearLayer"):
            if layer.bias is None and layer.weight.is_cpu and has_stock_forward(layer, "ScalarLinearLayer"):
                patch(layer, radial_layer)


def restore(model: nn.Module) -> None:
    unpatch(model, forward)
    unpatch(model, radial_layer)


def radial_layer(layer: Any, input: torch.Tensor) -> torch.Tensor:
    return tall_product(input, layer.weight * layer.alpha)


def forward(
    layer: Any,
    x: torch.Tensor,
    edge_attr: torch.Tensor,
    edge_weight: torch.Tensor,
    edge_dst: torch.Tensor,
    edge_src: torch.Tensor,
) -> torch.Tensor:
    return convolve(layer.tp, x, edge_attr, edge_weight, edge_src, edge_dst)
