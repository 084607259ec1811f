"""Makes the weights of a model sparse, in place. Modules keep their identity, hooks and other attributes."""

from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from ..kernels.spmm import Pattern
from ..torch_private import forget_pruning, own_parameters
from .layers import SparseLayer, hold, sparse_class
from .sites import Site, Weight, weights_of
from .slot import Slot, new_parameter, nonzeros, retire

_LEAST_SPARSITY = 0.4  # fewer zeros than this gain nothing, and may be there by chance


def sparsify(model: nn.Module) -> int:
    """Makes the pruned weights sparse. Returns how many sparse weights the model then has."""
    weights = weights_of(model)
    for weight in weights:
        if is_pruned(weight.sites[0]):
            install(weight, *nonzeros(weight.sites[0].matrix(), weight.sites[0].pattern_mask()))
    avoid_fused_paths(model)
    return sum(weight.sites[0].slot is not None for weight in weights)


def is_pruned(site: Site) -> bool:
    """A weight that is all zero, with no mask, is taken to be newly initialised, like LoRA's second matrix."""
    if site.slot or site.parameters()[0].is_meta:
        return False
    matrix = site.matrix()
    return site.is_masked or 0 < int(matrix.count_nonzero()) <= (1 - _LEAST_SPARSITY) * matrix.numel()


def install(weight: Weight, pattern: Pattern, values: torch.Tensor) -> nn.Parameter:
    """Gives a weight, dense or sparse, this pattern and these compact values. Returns its new parameter."""
    first = weight.sites[0]
    parameter, old = new_parameter(values, pattern, first.is_trained), first.parameters()
    if first.slot:
        first.slot.fill(pattern, parameter)
        return parameter
    slot = Slot(first.frame, pattern)
    for site in weight.sites:
        _unwrap(site)
        if not isinstance(site.module, SparseLayer):
            stock: Any = type(site.module)
            site.module.__class__ = sparse_class(stock)
        hold(*site, slot, parameter)
    retire(old)
    return parameter


def avoid_fused_paths(model: nn.Module) -> None:
    """torch's fused encoder wants dense weights, and hands its layers nested tensors that only it can use."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and any(isinstance(m, SparseLayer) for m in module.modules()):
            module.use_nested_tensor = False


def _unwrap(site: Site) -> None:
    """Leaves a plain parameter under the weight's own name. Parameters that other modules share are not written to."""
    module: Any = site.module
    if site.is_masked:
        forget_pruning(module, site.name)
    elif site.is_parametrized:
        # Copies of a parametrized module share its class, so `remove_parametrizations` would break the others.
        rest = own_parameters(module)
        ordered = {
            name: nn.Parameter(getattr(module, name).detach(), Site(module, name).is_trained)
            for name in module.parametrizations
        } | rest
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        rest.clear()
        rest.update(ordered)
