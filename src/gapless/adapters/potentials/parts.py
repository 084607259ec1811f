"""What the packages have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ...equivariant.irreps import Irreps
from ...potential.errors import Unsupported
from ...potential.features import Features
from ...potential.layers import gated
from ...potential.network import Result

# From each atom's kind, and each edge's receiver, sender and vector to that sender. The result has the edges as given.
Evaluate = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], Result]


class Cluster(NamedTuple):
    """A few atoms with no cell."""

    elements: torch.Tensor
    head: int
    positions: torch.Tensor
    receivers: torch.Tensor
    senders: torch.Tensor


def name_of(module: object) -> str:
    return type(module).__name__


def no_kernel_for(module: object) -> Unsupported:
    return Unsupported(f"there is no kernel for its {name_of(module)}.")


def one_hot(number: int, size: int, rows: int = 1) -> torch.Tensor:
    return torch.eye(size, dtype=torch.float64)[number].repeat(rows, 1)


def pair_edges(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The receivers and the senders of edges that all go from atom 1 to atom 0."""
    return torch.zeros(count, dtype=torch.int64), torch.ones(count, dtype=torch.int64)


def along_x(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths[:, None], (0, 2))


def degrees_of(irreps: Any) -> list[int]:
    return [irrep.l for _, irrep in Irreps(irreps)]


def through_gate(x: Features, gate: Any) -> Features:
    """Of e3nn's `Gate`."""
    if name_of(gate) != "Gate":
        raise no_kernel_for(gate)
    scalars, gates, scaled = map(Irreps, (gate.act_scalars.irreps_in, gate.mul.irreps_in2, gate.mul.irreps_in1))
    # Those have their parities after the activation.
    before = [irrep for mul, irrep in Irreps(gate.irreps_gates) for _ in range(mul)]
    gates = Irreps([(mul, before[place.start]) for (mul, _), place in zip(gates, gates.slices(), strict=True)])

    def activate(y: torch.Tensor) -> torch.Tensor:
        return torch.cat([gate.act_scalars(y[:, : scalars.dim]), gate.act_gates(y[:, scalars.dim :])], 1)

    arranged = x.mapped(lambda y, _: torch.cat(list(gate.sc(y)), 1), scalars + gates + scaled)
    return gated(arranged, len(gates), activate, Irreps(gate.act_scalars.irreps_out) + gate.mul.irreps_out)


def summed_by(values: np.ndarray | torch.Tensor, index: torch.Tensor, count: int) -> torch.Tensor:
    """In fp64."""
    values = torch.as_tensor(values, dtype=torch.float64)
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, index, values)


def strain_grads_by(result: Result, batch: torch.Tensor, count: int) -> torch.Tensor:
    """Each structure's stress times its volume."""
    summed = summed_by(result.strain_grads, batch, count)
    return (summed + summed.mT) / 2
