"""Finds the weights of a model that can be sparse, and reads them however they were pruned."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from ..kernels import spmm
from ..kernels.operator import FLOATS
from ..torch_private import own_parameters, pruning_mask
from .parameter import Nonzeros
from .slot import Frame, Slot

PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def conv1d_class() -> Any:
    """GPT-2's linear layer, which stores its weight transposed. A model can hold one only if it has been imported."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())


class Site(NamedTuple):
    """One weight of one module."""

    module: nn.Module
    name: str

    @property
    def slot(self) -> Slot | None:
        return vars(self.module).get("_slots", {}).get(self.name)

    @property
    def is_masked(self) -> bool:
        """Whether `torch.nn.utils.prune` holds it."""
        return pruning_mask(self.module, self.name) is not None

    @property
    def is_parametrized(self) -> bool:
        return parametrize.is_parametrized(self.module, self.name)

    @property
    def is_computed(self) -> bool:
        """Whether the module computes the weight from other tensors."""
        return self.is_masked or self.is_parametrized

    def parameters(self) -> list[nn.Parameter]:
        """Those that the weight is computed from."""
        if self.is_parametrized:
            return list(self.module.get_submodule(f"parametrizations.{self.name}").parameters())
        suffix = "_orig" if self.is_masked else ""
        found = own_parameters(self.module).get(self.name + suffix)
        return [] if found is None else [found]

    @property
    def is_trained(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters())

    @property
    def frame(self) -> Frame:
        if self.slot:
            return self.slot.frame
        return Frame(tuple(getattr(self.module, self.name).shape), isinstance(self.module, conv1d_class()))

    def matrix(self) -> torch.Tensor:
        """The dense `(outputs, inputs)` weight that the next call would use. It may share the module's memory."""
        with torch.no_grad():
            mask = pruning_mask(self.module, self.name)
            weight = getattr(self.module, self.name).detach() if mask is None else self.parameters()[0] * mask
            return self.frame.matrix(weight.clone() if self.slot else weight)

    def pattern_mask(self) -> torch.Tensor:
        """True where a weight is not pruned. An explicit mask or pattern also keeps weights that happen to be zero."""
        if self.slot:
            return spmm.mask_of(self.slot.pattern, self.parameters()[0].device).view(self.slot.pattern.shape)
        mask = pruning_mask(self.module, self.name)
        return (self.matrix() if mask is None else self.frame.matrix(mask)) != 0


class Weight(NamedTuple):
    """A weight with all of its sites: several, if it is tied."""

    names: list[str]  # as in the stock `state_dict`
    sites: list[Site]


def weights_of(model: nn.Module) -> list[Weight]:
    """Leaves out a weight that is tied to something which must stay dense, such as an embedding."""
    holders: dict[int, set[tuple[int, str]]] = defaultdict(set)
    found: dict[tuple[int, ...], Weight] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders[id(parameter)].add((id(module), name))
        for site in sites_of(module):
            weight = found.setdefault(tuple(map(id, site.parameters())), Weight([], []))
            weight.names.append(f"{path}.{site.name}" if path else site.name)
            weight.sites.extend([site] * (site not in weight.sites))
    return [
        weight
        for key, weight in found.items()
        if all(len(holders[parameter]) == len(weight.sites) for parameter in key) and _agree(weight.sites)
    ]


def sites_of(module: nn.Module) -> list[Site]:
    names: tuple[str, ...] = PROJECTIONS if isinstance(module, nn.MultiheadAttention) else ()
    names += ("weight",) * isinstance(module, (nn.Linear, nn.Conv2d, conv1d_class()))
    sites = [Site(module, name) for name in names]
    # Another parametrization would have to stay, and it owns the module's class.
    if parametrize.is_parametrized(module) and not set(module.get_submodule("parametrizations").keys()) <= set(names):  # type: ignore[operator]
        return []
    return [
        site
        for site in sites
        if (parameters := site.parameters())
        and all(type(parameter) in (nn.Parameter, Nonzeros) and parameter.dtype in FLOATS for parameter in parameters)
    ]


def _agree(sites: list[Site]) -> bool:
    """Whether the sites of one parameter also see one matrix: each may have a mask of its own."""
    first, *others = sites
    if any(site.frame != first.frame for site in others):
        return False
    is_computed = any(site.is_computed for site in sites)
    return not is_computed or all(torch.equal(site.matrix(), first.matrix()) for site in others)
