"""The part of a tensor product that has no weights of its own: it checks the operands and calls the kernel."""

from typing import Any

import numpy as np
import torch
from torch import nn

from ..kernels.contraction import contract, contract_tokens
from ..kernels.operator import require_alike
from .coefficients import real_coefficients
from .lowering import Description, lowered

# e3nn's names for the submodule that does a product's arithmetic, and for that one's coefficients. They are in the keys
# of its checkpoints.
RUNNER, _COEFFICIENTS = "_compiled_main_left_right", "_w3j_{}_{}_{}"


class Runner(nn.Module):
    """It holds buffers of coefficients only where they came from e3nn, whose versions differ in their signs."""

    def __init__(self, description: Description, coefficients: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.description, self.weight_count = description, description.weight_count
        self._shared, self._dims = description.shared_weights, [irreps.dim for irreps in description.irreps]
        self._names = [str(irreps) for irreps in description.irreps]
        for name, tensor in coefficients.items():
            self.register_buffer(name, tensor)
        self._lower()

    def forward(self, x: torch.Tensor, y: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Leading dims broadcast."""
        return contract_tokens(*self._operands(x, y, weight), text=self._text)

    def convolve(
        self, x: torch.Tensor, y: torch.Tensor, weight: torch.Tensor, senders: torch.Tensor, receivers: torch.Tensor
    ) -> torch.Tensor:
        operands = self._operands(x, y, weight)
        for name, index in (("senders", senders), ("receivers", receivers)):
            if not isinstance(index, torch.Tensor) or index.dim() != 1:
                raise ValueError(f"{name} must be a tensor of shape (edges,), not {_shown(index)}.")
        if x.dim() != 2:
            raise ValueError(f"x must have shape (nodes, {self._dims[0]}), not {tuple(x.shape)}.")
        for name, tensor in zip(("y", "weight")[: 2 - self._shared], operands[1:], strict=False):
            if tensor.dim() != 2 or tensor.size(0) != senders.size(0):
                raise ValueError(
                    f"{name} needs a row for each of the {senders.size(0)} edges, but has {_shown(tensor)}."
                )
        return contract(self._graph_text, operands, senders, receivers)[0]

    def _operands(self, x: torch.Tensor, y: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
        operands = {"x": x, "y": y} | ({"weight": weight} if self.weight_count else {})
        for n, (name, tensor) in enumerate(operands.items()):
            size, shared = (self._dims[n], False) if n < 2 else (self.weight_count, self._shared)
            ranks = (1, 1) if shared else (1 + (n == 2), 64)
            if (
                not isinstance(tensor, torch.Tensor)
                or not ranks[0] <= tensor.dim() <= ranks[1]
                or tensor.size(-1) != size
            ):
                shape = f"({size},)" if shared else f"(..., {size})"
                why = f"for {self._names[n]}" if n < 2 else f"as weights are {'shared' if shared else 'per sample'}"
                raise ValueError(f"{name} must have shape {shape} {why}, not {_shown(tensor)}.")
        if x.dtype != y.dtype or (self.weight_count and weight.dtype != x.dtype):
            device = x.device.type
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                operands = {name: t.float() if t.dtype.itemsize == 2 else t for name, t in operands.items()}
        require_alike("a tensor product", **operands)
        return list(operands.values())

    def coefficients(self, *degrees: int) -> np.ndarray:
        held = getattr(self, _COEFFICIENTS.format(*degrees), None)
        return real_coefficients(*degrees) if held is None or held.is_meta else held.double().numpy(force=True)

    def _lower(self) -> None:
        self._text, self._graph_text = lowered(self.description, self.coefficients)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes the coefficients in an e3nn checkpoint, which its weights were trained with."""
        for path in self.description.instructions:
            irreps = [among[n].ir for among, n in zip(self.description.irreps, path, strict=False)]
            name = _COEFFICIENTS.format(*(ir.l for ir in irreps))
            if isinstance(found := state.get(prefix + name), torch.Tensor) and not hasattr(self, name):
                self.register_buffer(name, torch.tensor(real_coefficients(*(ir.l for ir in irreps))).to(found))
        super()._load_from_state_dict(state, prefix, *rest)
        self._lower()

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(
            "TorchScript can't hold gapless's generated kernels. Load this model's state_dict into a stock e3nn one, "
            "and script that."
        )


def _shown(operand: Any) -> str:
    return f"shape {tuple(operand.shape)}" if isinstance(operand, torch.Tensor) else f"a {type(operand).__name__}"
