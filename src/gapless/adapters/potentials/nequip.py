"""NequIP's `GraphModel`, around a sequence of modules that read and write one dict."""

from collections.abc import Callable
from typing import Any

import torch

from ...potential.errors import Unsupported
from ...potential.features import Features
from ...potential.layers import Potential, Radial, activated, convolved, summed_over_edges
from .parts import (
    Cluster,
    Evaluate,
    along_x,
    degrees_of,
    name_of,
    no_kernel_for,
    strain_grads_by,
    summed_by,
    through_gate,
)

ENERGIES, FORCES = "atomic_energy", "forces"
_FEATURES, _ATTRIBUTES, _TYPES = "node_features", "node_attrs", "atom_types"
_OF_EDGES = ("EdgeLengthNormalizer", "BesselEdgeLengthEncoding", "AddRadialCutoffToData", "ApplyFactor")


def describe(model: Any, dtype: torch.dtype) -> Potential:
    if name_of(model.model) != "ForceStressOutput" or not model.model.do_derivatives:
        raise Unsupported("it computes no forces.")
    for module in model.modules():  # these round their results to the model's dtype
        vars(module).update({name: torch.float64 for name in ("_output_dtype", "model_dtype") if name in vars(module)})
    *layers, total = model.model.func
    if name_of(total) != "AtomwiseReduce" or (total.reduce, total.constant, total.field) != ("sum", 1, ENERGIES):
        raise no_kernel_for(total)
    reader = _Reader(float(model.metadata["r_max"]))
    for layer in layers:
        reader.read(layer)
    elements, degrees = model.metadata["type_names"].split(), degrees_of(reader.harmonics.irreps_out)
    outputs = {_FEATURES: reader.data[_FEATURES]}
    return Potential(elements, [], reader.cutoff, reader.harmonics, degrees, reader.data[ENERGIES], outputs)


class _Reader:
    harmonics: Any
    _embedding: Any

    def __init__(self, cutoff: float) -> None:
        self.cutoff, self.data, self._of_edges = cutoff, dict[str, Features](), list[Any]()

    def read(self, layer: Any) -> None:
        name, data = name_of(layer), self.data
        if name == "NodeTypeEmbed" and layer.set_features and not layer.do_categorical_graph_field_embed:
            self._embedding = embedding = layer.embed_module.weight
            data[_FEATURES] = Features.constant([(embedding.size(1), "0e")], lambda kind: embedding[kind])
        elif name == "SphericalHarmonicEdgeAttrs":
            self.harmonics = layer.sh
        elif name in _OF_EDGES:
            self._of_edges.append(layer)
        elif name == "ConvNetLayer":
            x = through_gate(self._interact(data[_FEATURES], layer.conv), layer.equivariant_nonlin)
            data[_FEATURES] = data[_FEATURES] + x if layer.resnet else x
        elif name == "ScalarMLP":
            data[layer.out_field] = _through_network(data[layer.field], layer.mlp_module)
        elif name in ("AtomwiseLinear", "PerTypeScaleShift"):
            irreps = layer.irreps_out[layer.out_field]
            data[layer.out_field] = _called(data[layer.field], layer, layer.field, layer.out_field, irreps)
        elif name == "ZBL":
            data[ENERGIES] += summed_over_edges(self._radial(lambda edges: layer(edges)[ENERGIES][:-1]))
        else:
            raise no_kernel_for(layer)

    def _interact(self, x: Features, block: Any) -> Features:
        if name_of(block) != "InteractionBlock" or name_of(block.tp_scatter) != "TensorProductScatter":
            raise no_kernel_for(block)
        sent = x.through(block.linear_1)
        sent = _called(sent, block.avg_num_neighbors_norm, _FEATURES, _FEATURES, sent.irreps)
        radial = self._radial(lambda edges: block.edge_mlp(edges["edge_embedding"]))
        out = convolved(sent, block.tp_scatter.tp, radial).through(block.linear_2)
        if block.sc is None:
            return out
        return out + x.mapped(
            lambda y, kind: block.sc(y, self._embedding[kind].expand(len(y), -1)), block.sc.irreps_out
        )

    def _edges(self, lengths: torch.Tensor, receiver: int, sender: int) -> dict[str, torch.Tensor]:
        """Each edge has a receiver of its own, and the last atom sends."""
        count = len(lengths)
        data = {
            "edge_vectors": along_x(lengths),
            "edge_index": torch.stack([torch.arange(count), torch.full((count,), count)]),
            "pos": lengths.new_zeros(count + 1, 3),
            _TYPES: torch.tensor([receiver] * count + [sender]),
        }
        for layer in self._of_edges:
            data = layer(data)
        return data

    def _radial(self, network: Callable[[dict[str, torch.Tensor]], torch.Tensor]) -> Radial:
        def own_cutoff(*pair: int) -> float:
            return 1 / float(self._edges(torch.ones(1, dtype=torch.float64), *pair)["normed_edge_lengths"])

        return Radial(lambda lengths, *pair: network(self._edges(lengths, *pair)), own_cutoff)


def _called(x: Features, layer: Any, reads: str, writes: str, irreps: Any) -> Features:
    return x.mapped(lambda y, kind: layer({reads: y, _TYPES: torch.full((len(y),), kind)})[writes], irreps)


def _through_network(x: Features, network: Any) -> Features:
    if not network.is_nonlinear:
        return x.mapped(lambda y, _: network(y), [(network.dims[-1], "0e")])
    for layer in network.mlp:
        if name_of(layer).endswith("ScalarLinearLayer"):
            x = x.mapped(lambda y, _, layer=layer: layer(y), [(layer.out_features, "0e")])  # type: ignore[misc]
        else:
            x = activated(x, layer)
    return x


def call(model: Any, evaluate: Evaluate, data: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if "edge_vectors" in data:
        raise Unsupported("the call gives vectors in place of positions.")
    types, positions, (receivers, senders) = data[_TYPES].view(-1), data["pos"].detach(), data["edge_index"]
    batch = data["batch"] if "batch" in data else torch.zeros_like(types)
    count = len(data["num_atoms"]) if "batch" in data else 1
    vectors = positions[senders] - positions[receivers]
    if "cell" in data:
        cells = data["cell"].detach().view(-1, 3, 3).expand(count, 3, 3)
        vectors += torch.einsum("ei,eij->ej", data["edge_cell_shift"], cells[batch[receivers]])
    result = evaluate(types, receivers, senders, vectors)
    strain_grads = strain_grads_by(result, batch, count).to(positions.dtype)
    stress = positions.new_empty(0)
    if "cell" in data:
        volumes = cells.det().abs()[:, None, None]
        stress = torch.where(volumes > 0, strain_grads / volumes, torch.nan)
    found = {
        ENERGIES: torch.from_numpy(result.energies)[:, None],
        "total_energy": summed_by(result.energies, batch, count)[:, None],
        FORCES: torch.from_numpy(result.forces).to(positions.dtype),
        "stress": stress,
        "virial": -strain_grads,
    }
    return {key: data[key] for key in model.model_input_fields if key in data} | found | result.outputs


def arguments(model: Any, cluster: Cluster) -> tuple[Any, ...]:
    edges = torch.stack([cluster.receivers, cluster.senders])
    return ({"pos": cluster.positions.double(), "edge_index": edges, _TYPES: cluster.elements},)
