"""What a dense or a sparse product does to its sums before it stores them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class Epilogue(NamedTuple):
    """`last(activation(sums + bias) * gate + residual)`. It specialises a kernel, whose launch then takes the tensors.

    Any launch may have a bias or none. A gate and a residual have the result's shape, and don't share its memory.
    """

    activation: str | None = None
    gate: bool = False
    residual: bool = False
    last: str | None = None

    def __str__(self) -> str:
        steps = [self.activation, "gate" * self.gate, "residual" * self.residual, self.last]
        return ", ".join(filter(None, steps)) or "no epilogue"

    @property
    def operands(self) -> tuple[str, ...]:
        """The names of the tensors that it reads beside the bias."""
        return ("gate",) * self.gate + ("residual",) * self.residual

    def apply(self, sums: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
        """The specification, for sums that include the bias."""
        given = dict(zip(self.operands, operands, strict=True))
        result = ACTIVATIONS[self.activation](sums)
        if self.gate:
            result = result * given["gate"]
        if self.residual:
            result = result + given["residual"]
        return ACTIVATIONS[self.last](result)
