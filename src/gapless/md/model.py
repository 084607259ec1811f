"""A user's model as a network, and the names of its elements and heads as numbers."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import nn

from ..adapters import potentials
from ..adapters.potentials.forward import FrozenPotential
from ..potential.errors import Unsupported
from ..potential.network import Network


def network_of(model: Any) -> Network:
    """It has the weights that the model has now."""
    if isinstance(model, Network):
        return model
    if not isinstance(model, nn.Module) or not potentials.is_potential(model):
        raise TypeError(
            f"gapless.md needs a SevenNet, MACE or NequIP model, not a {type(model).__name__}. Pass the PyTorch module "
            "itself, such as `calculator.model`, and not a TorchScript or compiled one."
        )
    forward = vars(model).get("forward")
    try:
        return (forward if isinstance(forward, FrozenPotential) else FrozenPotential(model, None)).network()
    except Unsupported as reason:
        raise ValueError(f"gapless.md can't run this model: {reason} Use its own calculator.") from None


def head_of(network: Network, head: str | None) -> int:
    if head is None and len(network.heads) <= 1:
        return 0
    if head not in network.heads:
        if not network.heads:
            raise ValueError(f"the model has no head {head!r}, nor any other. Leave it out.")
        raise ValueError(f"choose the model's head from {', '.join(map(repr, network.heads))}, not {head!r}.")
    return network.heads.index(head)


def kinds_of(network: Network, elements: Iterable[str], head: int) -> np.ndarray:
    elements = list(elements)
    for element in elements:
        if element not in network.elements:
            raise ValueError(f"the model has no element {element!r}. It has {' '.join(network.elements)}.")
    return np.array([head * len(network.elements) + network.elements.index(name) for name in elements], dtype=np.int64)
