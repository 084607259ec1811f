"""Gives e3nn's tensor products gapless's kernels. Each module keeps its class, parameters, hooks and keys.

Saved models name `convolve` and `radial_layer`, so they must stay here. tests/test_private_apis.py fails when e3nn
changes a private name that is used here.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..equivariant.product import runner_from_e3nn
from ..equivariant.radial import tall_product
from ..equivariant.runner import RUNNER, Runner
from ..kernels.devices import has_kernels
from .patching import has_stock_forward, instances, patch, unpatch
from .report import Log

FUSED = "its convolution is one kernel, which stores nothing for each edge"


def adapt(model: nn.Module, log: Log) -> None:
    for product in instances(model, "e3nn.o3", "TensorProduct"):
        try:
            if not is_adapted(product):
                _replace_runner(product)
        except ValueError as reason:
            log.skipped(product, str(reason).rstrip("."), str(product))
        else:
            log.changed(product, "the tensor product skips its zero coefficients")


def restore(model: nn.Module) -> None:
    """e3nn writes each product's code again, and that gets the coefficients which the product has now."""
    for product in filter(is_adapted, instances(model, "e3nn.o3", "TensorProduct")):
        held, twin = getattr(product, RUNNER).state_dict(), _twin(product)
        # Copying an fx module adds buffers. Checkpoints have their keys, and only an fx module can take them again.
        extra = held.keys() - getattr(twin, RUNNER).state_dict().keys()
        if extra and isinstance(getattr(twin, RUNNER), torch.jit.ScriptModule):
            with _without_torchscript():
                twin = _twin(product)
        stock = getattr(twin, RUNNER).to(next(iter(held.values()), product.output_mask.float()))
        for name in stock.load_state_dict(held, strict=False).unexpected_keys:
            stock.register_buffer(name, held[name])
        setattr(product, RUNNER, stock.train(product.training))
        product.__codegen__ = [*product.__codegen__, *[RUNNER] * (RUNNER in twin.__codegen__)]
    unpatch(model, radial_layer)


def _twin(product: Any) -> Any:
    paths = [(*path[:5], path.path_weight**2) for path in product.instructions]
    irreps = product.irreps_in1, product.irreps_in2, product.irreps_out
    options = {"irrep_normalization": "none", "path_normalization": "none", "shared_weights": product.shared_weights}
    return sys.modules["e3nn.o3"].TensorProduct(*irreps, paths, internal_weights=False, **options)


@contextlib.contextmanager
def _without_torchscript() -> Iterator[None]:
    library = sys.modules["e3nn"]
    defaults = library.get_optimization_defaults()
    library.set_optimization_defaults(jit_script_fx=False)
    try:
        yield
    finally:
        library.set_optimization_defaults(**defaults)


def is_adapted(product: Any) -> bool:
    return isinstance(getattr(product, RUNNER, None), Runner)


def can_convolve(product: Any) -> bool:
    """Whether a fused convolution would give what calls of this product give."""
    return is_adapted(product) and has_stock_forward(product, "TensorProduct")


def _replace_runner(product: Any) -> None:
    if not has_kernels(product.output_mask):
        raise ValueError(f"it has no tensor product kernel for {product.output_mask.device.type} tensors.")
    setattr(product, RUNNER, runner_from_e3nn(product).train(product.training))
    # e3nn pickles the submodules in this list as TorchScript.
    product.__codegen__ = [name for name in product.__codegen__ if name != RUNNER]


def convolve(
    product: Any,
    x: torch.Tensor,
    y: torch.Tensor,
    weight: torch.Tensor | None,
    senders: torch.Tensor,
    receivers: torch.Tensor,
) -> torch.Tensor:
    return getattr(product, RUNNER).convolve(x, y, product.weight if weight is None else weight, senders, receivers)


def adapt_radial(convolution: nn.Module) -> None:
    """Speeds up the layers of each `FullyConnectedNet` in a convolution."""
    for layer in instances(convolution, "e3nn.nn._fc", "_Layer"):
        if has_stock_forward(layer, "_Layer"):
            patch(layer, radial_layer)


def radial_layer(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Scaled so that the input's variance becomes 1 before the activation, and the wanted one after it."""
    before, after = (layer.h_in * layer.var_in) ** -0.5, layer.var_out**0.5
    if layer.act is None:
        return tall_product(x, layer.weight * (before * after))
    x = layer.act(tall_product(x, layer.weight * before))
    return x if after == 1 else x * after
