"""Gives a frozen model's linear layers int8 weights."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from ..frozen.weights import FrozenWeight, Slabs, int8_weight
from ..kernels.int8 import Int8Weights
from ..kernels.linear import DTYPES
from ..kernels.quantised import MOST_INPUTS, Quantised
from ..sparse.sites import PROJECTIONS, conv1d_class
from ..torch_private import own_parameters

_LEAST_SIDE = 32  # a narrower layer, such as a classifier's head, costs little and loses most


class Layer(NamedTuple):
    """A weight that can be int8. `name` is as in the `state_dict`."""

    name: str
    module: nn.Module
    attribute: str

    @property
    def weight(self) -> torch.Tensor:
        return own_parameters(self.module)[self.attribute]

    @property
    def is_transposed(self) -> bool:
        return isinstance(self.module, conv1d_class())


def linear_layers(model: nn.Module) -> Iterator[Layer]:
    for path, module in model.named_modules():
        names = ["weight"] if isinstance(module, (nn.Linear, conv1d_class())) else []
        if isinstance(module, nn.MultiheadAttention):
            names = list(PROJECTIONS)
        for name in names:
            x = own_parameters(module).get(name)
            if x is not None and x.dim() == 2 and x.dtype in DTYPES and min(x.shape) >= _LEAST_SIDE:
                layer = Layer(f"{path}.{name}".lstrip("."), module, name)
                if x.size(0 if layer.is_transposed else 1) <= MOST_INPUTS:
                    yield layer


def quantise(model: nn.Module, names: Collection[str] | None, given: Mapping[str, Quantised]) -> None:
    """The weights of these names, or all, and those that are `given`. One that an embedding shares gets a copy."""
    layers = [x for x in linear_layers(model) if names is None or x.name in names or x.name in given]
    numbers: dict[int, tuple[torch.Tensor, Quantised]] = {}  # by the old weight's id, which it keeps
    for layer in layers:
        x = layer.weight
        if id(x) not in numbers and not (isinstance(x, FrozenWeight) and isinstance(x.matrix, Int8Weights)):
            numbers[id(x)] = x, given.get(layer.name) or _rounded(layer)
    slabs = Slabs(sum(each.values.numel() * (4 if each.pattern else 1) * 9 // 8 for _, each in numbers.values()))
    made: dict[int, FrozenWeight] = {}
    for layer in layers:
        x = layer.weight
        if id(x) in numbers:
            if id(x) not in made:
                made[id(x)] = int8_weight(numbers[id(x)][1], x.dtype, layer.is_transposed, slabs)
            own_parameters(layer.module)[layer.attribute] = made[id(x)]


def _rounded(layer: Layer) -> Quantised:
    weight = layer.weight.whole() if isinstance(layer.weight, FrozenWeight) else layer.weight.detach()
    if not weight.isfinite().all():
        raise ValueError(f"{layer.name} has a NaN or an infinity, which int8 can't hold. Leave out int8=True.")
    return Quantised.of(weight.T if layer.is_transposed else weight)
