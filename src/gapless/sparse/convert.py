"""Makes a model's weights sparse or dense, in place. Modules keep their identity, hooks and other attributes."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from ..kernels.spmm import Pattern
from ..kernels.spmm.cost import LEAST_SPARSITY
from ..torch_private import forget_pruning, own_parameters
from .layers import SparseLayer, hold, release, sparse_class
from .sites import Site, Weight, weights_of
from .slot import Slot, retire

Model = TypeVar("Model", bound=nn.Module)
_NESTED = "_gapless_nested"  # what an encoder's `use_nested_tensor` was


def is_pruned(site: Site) -> bool:
    """And not yet sparse. A weight that is all zeros, like LoRA's second matrix, is taken to be newly initialised."""
    if site.slot or site.parameters()[0].is_meta:
        return False
    if site.is_masked:
        return True
    matrix = site.matrix()
    return 0 < int(matrix.count_nonzero()) <= (1 - LEAST_SPARSITY) * matrix.numel()


def densify(model: nn.Module, weights: list[Weight]) -> None:
    """Gives sparse weights new dense parameters."""
    for weight in weights:
        first = weight.sites[0]
        old = first.parameters()
        with torch.inference_mode(False):
            parameter = nn.Parameter(first.frame.weight(first.matrix()).contiguous(), first.is_trained)
        for module, name in weight.sites:
            release(module, name, parameter)
        retire(old)
    for module in model.modules():
        if _NESTED in vars(module) and not any(isinstance(part, SparseLayer) for part in module.modules()):
            module.use_nested_tensor = vars(module).pop(_NESTED)


def plain_copy(model: Model) -> Model:
    """In which each weight that can be sparse is a dense, contiguous parameter with memory of its own."""
    attributes = [x for module in model.modules() for x in vars(module).values() if isinstance(x, torch.Tensor)]
    with torch.inference_mode(False), torch.no_grad():
        # torch can't copy what a pruning mask has computed.
        twin = copy.deepcopy(model, {id(x): x.detach() for x in attributes if x.grad_fn})
        densify(twin, [weight for weight in weights_of(twin) if weight.sites[0].slot])
        for weight in weights_of(twin):
            first = weight.sites[0]
            if first.is_computed or not first.parameters()[0].is_contiguous():
                parameter = nn.Parameter(first.frame.weight(first.matrix().contiguous()).contiguous(), first.is_trained)
                for site in weight.sites:
                    _unwrap(site)
                    own_parameters(site.module)[site.name] = parameter
    return twin


def install(weight: Weight, pattern: Pattern, parameter: nn.Parameter) -> None:
    """Gives a weight, dense or sparse, this pattern and a parameter from `new_parameter`."""
    first = weight.sites[0]
    if first.slot:
        first.slot.fill(pattern, parameter)
        return
    slot, old = Slot(first.frame, pattern), first.parameters()
    for site in weight.sites:
        _unwrap(site)
        if not isinstance(site.module, SparseLayer):
            stock: Any = type(site.module)
            site.module.__class__ = sparse_class(stock)
        hold(*site, slot, parameter)
    retire(old)


def avoid_fused_paths(model: nn.Module) -> None:
    """torch's fused encoder wants dense weights, and hands its layers nested tensors that only it can use."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and any(isinstance(m, SparseLayer) for m in module.modules()):
            vars(module).setdefault(_NESTED, getattr(module, "use_nested_tensor", False))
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
