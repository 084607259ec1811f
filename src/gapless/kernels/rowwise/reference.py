"""The specification of a formula's ops."""

from collections.abc import Callable, Sequence

import torch

from ..epilogue import ACTIVATIONS
from . import Formula

POINTWISE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: function for name, function in ACTIVATIONS.items() if name},
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "maximum", "minimum")},
    **{name: getattr(torch, name) for name in ("neg", "abs", "sqrt", "exp", "tanh", "sigmoid")},
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
}


def evaluate(formula: Formula, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """The operands broadcast to `(rows, *shape)`. Each part of a "cat" has its whole size, of which some is used."""
    if formula.op == "read":
        return operands[formula.value]
    if formula.op == "number":
        return operands[0].new_tensor(formula.value)
    values = [evaluate(operand, operands) for operand in formula.operands]
    if formula.op == "cat":
        first, second = torch.broadcast_tensors(*values)
        return torch.cat((first[..., : formula.value], second[..., formula.value :]), -1)
    if formula.op in POINTWISE:
        return POINTWISE[formula.op](*values)
    return getattr(torch, formula.op)(values[0].expand(*values[0].shape[:-1], formula.value), -1, keepdim=True)
