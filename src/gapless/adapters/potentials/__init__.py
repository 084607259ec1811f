"""Frozen SevenNet, MACE and NequIP models.

Each package's file has:

- `describe(copy, dtype)`, which writes an fp64 copy of a model of that dtype as a `Potential`;
- `call(model, evaluate, ...)`, which stands for the model's `forward`;
- `arguments(model, cluster)` for a check, and the keys `ENERGIES` and `FORCES` of the results.
"""

import importlib
from typing import Any

from torch import nn

# The file for each class, by the end of its full name: NequIP's packaged models have a prefix.
_FILES = {
    "sevenn.nn.sequential.AtomGraphSequential": "sevennet",
    "mace.modules.models.MACE": "mace",
    "mace.modules.models.ScaleShiftMACE": "mace",
    "nequip.nn.graph_model.GraphModel": "nequip",
}


def _file_for(model: nn.Module) -> str | None:
    name = f"{type(model).__module__}.{type(model).__name__}"
    return next((file for end, file in _FILES.items() if name.endswith(end)), None)


def is_potential(model: nn.Module) -> bool:
    return _file_for(model) is not None


def package_of(model: nn.Module) -> Any:
    return importlib.import_module(f"{__name__}.{_file_for(model)}")


def thaw(model: nn.Module) -> None:
    """Gives a copy of a frozen potential its own `forward` back."""
    if type(vars(model).get("forward")).__name__ == "FrozenPotential":
        del model.forward
