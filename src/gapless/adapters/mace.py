"""Fuses MACE's convolutions and symmetric contractions. Saved models name the public functions, so they must stay."""

import inspect
from typing import Any

import torch
from torch import nn

from ..equivariant.symmetric import symmetric_text
from ..kernels.contraction import contract
from ..kernels.devices import has_kernels
from ..torch_private import forget_load_hook
from .e3nn import FUSED, adapt_radial, can_convolve, convolve
from .patching import has_stock_forward, instances, is_patched, patch, unpatch
from .report import Log

_FUSED = "conv_fusion"  # a block that has this attribute hands its product the nodes and the edge index


def adapt(model: nn.Module, log: Log) -> None:
    for block in instances(model, "mace.modules.blocks", "InteractionBlock"):
        if _can_fuse(block) and not hasattr(block, _FUSED) and can_convolve(getattr(block, "conv_tp", None)):
            setattr(block, _FUSED, True)
            patch(block.conv_tp, convolve_edges)
            adapt_radial(block)
        if is_patched(getattr(block, "conv_tp", block), convolve_edges):
            log.changed(block, FUSED)
        else:
            log.skipped(block, "it has no hook for a fused convolution, or uses that itself")
    for layer in instances(model, "mace.modules.symmetric_contraction", "SymmetricContraction"):
        stock = has_stock_forward(layer, "SymmetricContraction")
        if stock and len(layer.contractions) and all(map(has_kernels, layer.parameters())):
            lower(layer)
            layer.register_load_state_dict_post_hook(lower)
            patch(layer, contract_symmetrically)
        if is_patched(layer, contract_symmetrically):
            log.changed(layer, "the symmetric contraction skips its zero coefficients")


def restore(model: nn.Module) -> None:
    for block in instances(model, "mace.modules.blocks", "InteractionBlock"):
        if unpatch(block, convolve_edges):
            delattr(block, _FUSED)
    for layer in unpatch(model, contract_symmetrically):
        del layer._gapless_text
        forget_load_hook(layer, lower)


def _can_fuse(block: Any) -> bool:
    """Whether its `forward` looks for the attribute."""
    return _FUSED in inspect.unwrap(type(block).forward).__code__.co_consts


def convolve_edges(
    product: Any, x: torch.Tensor, y: torch.Tensor, weight: torch.Tensor, edge_index: torch.Tensor
) -> torch.Tensor:
    return convolve(product, x, y, weight, edge_index[0], edge_index[1])


def lower(layer: Any, _: object = None) -> None:
    """Reads the layer's coefficients, from the highest power down, as its weights are ordered."""
    outputs = []
    for part in layer.contractions:
        powers = {power: part.U_tensors(power) for power in range(part.correlation, 0, -1)}
        outputs.append([dense if dense.dim() == power + 2 else dense[None] for power, dense in powers.items()])
    first = layer.contractions[0]
    layer._gapless_text = symmetric_text(outputs, first.num_features, first.coupling_irreps.dim)


def contract_symmetrically(layer: Any, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """`x` is `(nodes, channels, components)`, and `y` says which element each node is."""
    weights = torch.cat([w.flatten(1) for part in layer.contractions for w in (part.weights_max, *part.weights)], 1)
    return contract(layer._gapless_text, [x.flatten(1), (y @ weights).to(x.dtype)])[0]
