"""Makes pruned linear layers and convolutions sparse, and dense again."""

from torch import nn

from ..sparse.convert import densify, reason_to_stay_dense, sparsify
from ..sparse.sites import sites_of, weights_of
from .report import Log


def adapt(model: nn.Module, log: Log) -> None:
    sparsify(model)
    free = {(id(site.module), site.name) for weight in weights_of(model) for site in weight.sites}
    for module in model.modules():
        for site in sites_of(module):
            if site.slot:
                log.changed(module, f"its {site.name} is {1 - site.slot.pattern.density:.0%} sparse")
            else:
                is_tied = (id(module), site.name) not in free
                reason = reason_to_stay_dense(site) or ("is tied to one that must stay dense" * is_tied)
                log.skipped(module, f"its {site.name} {reason}")


def restore(model: nn.Module) -> None:
    densify(model, [weight for weight in weights_of(model) if (slot := weight.sites[0].slot) and slot.found_as])
