"""Gives e3nn's tensor products gapless's kernels. Each module keeps its class, parameters, hooks and keys.

Saved models name `convolve` and `radial_layer`, so they must stay here.
"""

import functools
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..equivariant.product import runner_from_e3nn
from ..equivariant.radial import tall_product
from ..equivariant.runner import RUNNER, Runner
from ..kernels.devices import has_kernels


def instances(model: nn.Module, module: str, name: str) -> Iterator[Any]:
    """The parts of a model that are of a class in another package. It can hold one only if that has been imported."""
    kind = getattr(sys.modules.get(module), name, ())
    return iter([part for part in model.modules() if isinstance(part, kind)])


def adapt(model: nn.Module) -> int:
    """Returns how many of the model's products then run on gapless's kernels."""
    products = list(instances(model, "e3nn.o3", "TensorProduct"))
    for product in products:
        if not is_adapted(product):
            try:
                _replace_runner(product)
            except ValueError as reason:
                warnings.warn(f"gapless left {product} as it was: {reason}", stacklevel=3)
    return sum(map(is_adapted, products))


def is_adapted(product: Any) -> bool:
    return isinstance(getattr(product, RUNNER, None), Runner)


def _replace_runner(product: Any) -> None:
    if not has_kernels(product.output_mask):
        raise ValueError(f"it has no tensor product kernel for {product.output_mask.device.type} tensors.")
    setattr(product, RUNNER, runner_from_e3nn(product).train(product.training))
    # e3nn pickles the submodules in this list as TorchScript.
    product.__codegen__ = [name for name in product.__codegen__ if name != RUNNER]


def convolve(
    product: Any, x: torch.Tensor, y: torch.Tensor, weight: Any, senders: torch.Tensor, receivers: torch.Tensor
) -> torch.Tensor:
    return getattr(product, RUNNER).convolve(x, y, product.weight if weight is None else weight, senders, receivers)


def adapt_radial(convolution: nn.Module) -> None:
    """Speeds up the layers of each `FullyConnectedNet` in a convolution."""
    for layer in instances(convolution, "e3nn.nn._fc", "_Layer"):
        vars(layer).setdefault("forward", functools.partial(radial_layer, layer))


def radial_layer(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Scaled so that the input's variance becomes 1 before the activation, and the wanted one after it."""
    before, after = (layer.h_in * layer.var_in) ** -0.5, layer.var_out**0.5
    if layer.act is None:
        return tall_product(x, layer.weight * (before * after))
    x = layer.act(tall_product(x, layer.weight * before))
    return x if after == 1 else x * after
