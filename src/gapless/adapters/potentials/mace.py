"""MACE's `MACE` and `ScaleShiftMACE`."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from ase.data import chemical_symbols

from ...equivariant.irreps import Irreps
from ...potential.errors import Unsupported
from ...potential.features import Features
from ...potential.layers import (
    SCALAR,
    Potential,
    Radial,
    activated,
    contracted,
    convolved,
    divided,
    gated,
    summed_over_edges,
)
from .parts import (
    Cluster,
    Evaluate,
    degrees_of,
    name_of,
    no_kernel_for,
    one_hot,
    pair_edges,
    strain_grads_by,
    summed_by,
)

ENERGIES, FORCES = "node_energy", "forces"
# Whether each block's `skip_tp` is a residual, and whether it divides by a density.
_BLOCKS = {
    "RealAgnosticInteractionBlock": (False, False),
    "RealAgnosticResidualInteractionBlock": (True, False),
    "RealAgnosticDensityInteractionBlock": (False, True),
    "RealAgnosticDensityResidualInteractionBlock": (True, True),
}
_NONLINEAR_BLOCK = "RealAgnosticResidualNonLinearInteractionBlock"


def describe(model: Any, dtype: torch.dtype) -> Potential:
    if hasattr(model, "joint_embedding"):
        raise no_kernel_for(model.joint_embedding)
    reader, hidden = _Reader(model, dtype), []
    embedding = model.node_embedding.linear
    x = Features.constant(embedding.irreps_out, lambda kind: embedding(reader.attributes(kind)))
    for block, product in zip(model.interactions, model.products, strict=True):
        message, residual = reader.interact(x, block)
        x = reader.contract(message, product)
        if product.use_sc and residual:
            x += residual
        hidden.append(x)

    own = Features.constant(
        SCALAR, lambda kind: model.atomic_energies_fn(reader.attributes(kind))[0, reader.head(kind)]
    )
    shares = [own, reader.repulsion()]
    for x, readout in zip(hidden[-len(model.readouts) :], model.readouts, strict=True):
        shares.append(reader.read_out(x, readout))
    interaction = functools.reduce(operator.add, shares[1:])
    outputs = {f"features {n}": x for n, x in enumerate(hidden)}
    if hasattr(model, "scale_shift"):
        interaction = interaction.mapped(lambda y, kind: model.scale_shift(y, torch.tensor(reader.head(kind))), SCALAR)
    else:
        outputs |= {f"share {n}": share for n, share in enumerate(shares)}

    def harmonics(vectors: torch.Tensor) -> torch.Tensor:
        return model.spherical_harmonics(-vectors)  # MACE's vectors point at the receiver

    elements = [chemical_symbols[number] for number in model.atomic_numbers.tolist()]
    degrees, heads = degrees_of(model.spherical_harmonics.irreps_out), list(getattr(model, "heads", ["Default"]))
    return Potential(elements, heads, float(model.r_max), harmonics, degrees, own + interaction, outputs)


class _Reader:
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._model, self._elements, self._dtype = model, len(model.atomic_numbers), dtype

    def head(self, kind: int) -> int:
        return kind // self._elements

    def attributes(self, kind: int, rows: int = 1) -> torch.Tensor:
        return one_hot(kind % self._elements, self._elements, rows)

    def interact(self, x: Features, block: Any) -> tuple[Features, Features | None]:
        """The message and the residual."""
        if name_of(block) == _NONLINEAR_BLOCK:
            return self._interact_nonlinearly(x, block), x.through(block.skip_tp)
        if name_of(block) not in _BLOCKS or hasattr(block, "conv_fusion"):
            raise no_kernel_for(block)
        is_residual, has_density = _BLOCKS[name_of(block)]

        def skipped(y: Features) -> Features:
            return y.mapped(lambda z, kind: block.skip_tp(z, self.attributes(kind, len(z))), block.skip_tp.irreps_out)

        message = convolved(x.through(block.linear_up), block.conv_tp, self._radial(block, block.conv_tp_weights))
        message = message.through(block.linear)
        if not is_residual:
            message = skipped(message)
        if has_density:
            message = divided(message, self._density(block).mapped(lambda y, _: y + 1, SCALAR))
        else:
            message = message.scaled(lambda _: 1 / block.avg_num_neighbors)
        return message, skipped(x) if is_residual else None

    def _interact_nonlinearly(self, x: Features, block: Any) -> Features:
        up, gate = x.through(block.linear_up), block.equivariant_nonlin
        message = convolved(up, block.conv_tp, self._radial(block, block.conv_tp_weights)).through(block.linear_1)
        divisor = self._density(block).mapped(lambda y, _: y * block.beta + block.alpha, SCALAR)
        message = divided(message, divisor) + up.through(block.linear_res)
        scalars, gates, scaled = map(Irreps, (gate.irreps_scalars, gate.irreps_gates, gate.irreps_gated))

        def activate(y: torch.Tensor) -> torch.Tensor:
            """Where all that is scaled is 1, the results' first components are the gates' values."""
            found = gate(torch.nn.functional.pad(y, (0, scaled.dim), value=1))
            entries = zip((scalars + scaled).slices(), scalars + scaled, strict=True)
            return torch.cat([found[:, place][:, :: irrep.dim] for place, (_, irrep) in entries], 1)

        arranged = message.mapped(lambda y, _: y, scalars + gates + scaled)
        return gated(arranged, len(gates), activate, scalars + scaled).through(block.linear_2)

    def _edge_arguments(self, lengths: torch.Tensor, receiver: int, sender: int) -> tuple[torch.Tensor, ...]:
        attributes = torch.cat([self.attributes(receiver), self.attributes(sender)])
        return lengths[:, None], attributes, torch.stack(pair_edges(len(lengths))[::-1]), self._model.atomic_numbers

    def _radial(self, block: Any, network: Callable[[torch.Tensor], torch.Tensor]) -> Radial:
        def function(lengths: torch.Tensor, receiver: int, sender: int) -> torch.Tensor:
            basis, envelope = self._model.radial_embedding(*self._edge_arguments(lengths, receiver, sender))
            if name_of(block) == _NONLINEAR_BLOCK:
                ends = (
                    block.source_embedding(self.attributes(sender)),
                    block.target_embedding(self.attributes(receiver)),
                )
                basis = torch.cat([basis, torch.cat(ends, 1).expand(len(basis), -1)], 1)
            return network(basis) if envelope is None else network(basis) * envelope

        return Radial(function, lambda *_: float(self._model.r_max))

    def _density(self, block: Any) -> Features:
        return summed_over_edges(self._radial(block, lambda basis: torch.tanh(block.density_fn(basis) ** 2)))

    def repulsion(self) -> Features:
        if not hasattr(self._model, "pair_repulsion"):
            return Features.constant(SCALAR, lambda _: torch.zeros(1))
        pair, numbers = self._model.pair_repulsion_fn, self._model.atomic_numbers

        def function(lengths: torch.Tensor, receiver: int, sender: int) -> torch.Tensor:
            """It sums over each receiver, so each edge gets one of its own, and the last atom sends."""
            count = len(lengths)
            attributes = torch.cat([self.attributes(receiver, count), self.attributes(sender)])
            edges = torch.stack([torch.full((count,), count), torch.arange(count)])
            return pair(lengths[:, None], attributes, edges, numbers)[:count]

        return summed_over_edges(Radial(function, lambda *ends: float(pair.covalent_radii[numbers[list(ends)]].sum())))

    def contract(self, x: Features, product: Any) -> Features:
        layer = product.symmetric_contractions
        if name_of(layer) != "SymmetricContraction":
            raise no_kernel_for(layer)

        def weights_of(weights: torch.Tensor, kind: int) -> torch.Tensor:
            return weights[0 if getattr(product, "use_agnostic_product", False) else kind % self._elements]

        outputs = []
        for part in layer.contractions:
            powers = []
            for power, weights in zip(range(part.correlation, 0, -1), (part.weights_max, *part.weights), strict=True):
                dense = part.U_tensors(power).to(self._dtype)  # which tells its rounding from its values
                powers.append(
                    (dense if dense.dim() == power + 2 else dense[None], functools.partial(weights_of, weights))
                )
            outputs.append(powers)
        return contracted(x, outputs, layer.irreps_out).through(product.linear)

    def read_out(self, x: Features, readout: Any) -> Features:
        if name_of(readout) == "LinearReadoutBlock":
            x = x.through(readout.linear)
        elif name_of(readout) in ("NonLinearReadoutBlock", "NonLinearBiasReadoutBlock"):
            heads = getattr(readout, "num_heads", 1)
            for linear in filter(None, (readout.linear_1, getattr(readout, "linear_mid", None))):
                x = activated(x.through(linear), readout.non_linearity)
                if heads > 1:  # each has a run of the hidden channels
                    run = x.irreps.dim // heads
                    x = x.scaled(lambda kind, run=run: one_hot(self.head(kind), heads).repeat_interleave(run))  # type: ignore[misc]
            x = x.through(readout.linear_2)
        else:
            raise no_kernel_for(readout)
        return x.mapped(lambda y, kind: y[:, self.head(kind)], SCALAR)


def call(
    model: Any,
    evaluate: Evaluate,
    data: Any,
    training: bool = False,
    compute_force: bool = True,
    compute_virials: bool = False,
    compute_stress: bool = False,
    *others: bool,
    **options: bool,
) -> dict[str, torch.Tensor | None]:
    if training or any(others) or any(options.values()) or "displacement" in data:
        raise Unsupported("the call asks for more than energy, forces, virials and stress.")
    attributes, batch, positions = data["node_attrs"], data["batch"], data["positions"].detach()
    elements, count, dtype = attributes.argmax(1), len(data["ptr"]) - 1, positions.dtype
    if not torch.equal(attributes, torch.nn.functional.one_hot(elements, len(model.atomic_numbers)).to(attributes)):
        raise Unsupported("its atoms' attributes are not one-hot.")
    heads = data["head"][batch] if "head" in data else torch.zeros_like(batch)
    (senders, receivers), cells = data["edge_index"], data["cell"].detach().view(-1, 3, 3)
    has_strain, shifts = compute_virials or compute_stress, data["shifts"].detach()
    if has_strain:
        shifts = torch.einsum("ei,eij->ej", data["unit_shifts"], cells[batch[senders]])
    vectors = positions[senders] - positions[receivers] - shifts
    result = evaluate(heads * attributes.size(1) + elements, receivers, senders, vectors)

    energies = torch.from_numpy(result.energies)
    found: dict[str, Any] = dict.fromkeys(
        ("forces", "edge_forces", "virials", "stress", "atomic_virials", "atomic_stresses", "hessian")
    )
    found["energy"], found["node_energy"] = summed_by(energies, batch, count), energies
    found["node_feats"] = torch.cat([x for name, x in result.outputs.items() if name.startswith("features")], 1)
    found["displacement"] = positions.new_zeros(count, 3, 3)
    if compute_force or has_strain:
        found["forces"] = torch.from_numpy(result.forces)
    if has_strain:
        strain_grads, volumes = strain_grads_by(result, batch, count), cells.det().abs()
        has_stress = (volumes > 0) & (data["pbc"].view(-1, 3).any(1) if "pbc" in data else True) & compute_stress
        found["virials"] = -strain_grads
        found["stress"] = torch.where(has_stress[:, None, None], strain_grads / volumes[:, None, None], 0)
    if hasattr(model, "scale_shift"):
        own = model.atomic_energies_fn(attributes)[torch.arange(len(batch)), heads]
        found["interaction_energy"] = summed_by(energies - own, batch, count)
    else:
        shares = torch.cat([x for name, x in result.outputs.items() if name.startswith("share")], 1)
        found["contributions"] = summed_by(shares, batch, count)
    found = {name: x if x is None else x.to(dtype) for name, x in found.items()}
    return found | ({"node_energy": energies} if hasattr(model, "scale_shift") else {})  # which has it in fp64


def arguments(model: Any, cluster: Cluster) -> tuple[Any, ...]:
    count, positions = len(cluster.elements), cluster.positions
    data = {
        "positions": positions,
        "node_attrs": torch.nn.functional.one_hot(cluster.elements, len(model.atomic_numbers)).to(positions),
        "edge_index": torch.stack([cluster.senders, cluster.receivers]),
        "shifts": positions.new_zeros(len(cluster.senders), 3),
        "cell": positions.new_zeros(3, 3),
        "batch": torch.zeros(count, dtype=torch.int64),
        "ptr": torch.tensor([0, count]),
        "head": torch.tensor([cluster.head]),
    }
    return (data,)
