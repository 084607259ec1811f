"""Gives large linear layers a `forward` that uses our dense product where that is faster than torch's."""

from typing import Any

import torch
from torch import nn

from ..kernels.linear import LEAST_WEIGHTS, linear
from ..torch_private import parameter_of
from .patching import is_patched, patch, unpatch
from .report import Log


def adapt(model: nn.Module, log: Log) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.in_features * module.out_features >= LEAST_WEIGHTS:
            if "forward" not in vars(module):
                patch(module, run_dense)
            if is_patched(module, run_dense):
                log.changed(module, "on a CPU it takes our dense product where that is faster")


def restore(model: nn.Module) -> None:
    unpatch(model, run_dense)


def run_dense(module: nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The module's class may have changed since, as when it is made sparse."""
    if type(module) is not nn.Linear or kwargs or len(args) != 1:
        return type(module).forward(module, *args, **kwargs)
    return linear(args[0], parameter_of(module, "weight"), parameter_of(module, "bias"))
