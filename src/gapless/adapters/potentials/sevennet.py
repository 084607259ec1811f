"""SevenNet's models: sequences of modules that read and write one dict."""

from collections.abc import Callable
from typing import Any

import torch
from ase.data import chemical_symbols
from sevenn import _keys as keys
from sevenn.atom_graph_data import AtomGraphData

from ...potential.errors import Unsupported
from ...potential.features import Features
from ...potential.layers import SCALAR, Potential, Radial, activated, convolved
from .parts import Cluster, Evaluate, along_x, degrees_of, name_of, no_kernel_for, one_hot, summed_by, through_gate

ENERGIES, FORCES = keys.ATOMIC_ENERGY, keys.PRED_FORCE
_VOIGT = [0, 1, 2, 0, 1, 2], [0, 1, 2, 1, 2, 0]  # in SevenNet's order
_LEAST_VOLUME = 1e-3


def _names(numbers: dict[Any, int] | None) -> list[Any]:
    return sorted(numbers, key=numbers.__getitem__) if numbers else []


def describe(model: Any, dtype: torch.dtype) -> Potential:
    model.set_is_batch_data(False)
    edges, *layers, total, derivatives = model
    for module, name in ((edges, "EdgeEmbedding"), (total, "AtomReduce"), (derivatives, "ForceStressOutputFromEdge")):
        if name_of(module) != name:
            raise no_kernel_for(module)
    if not model.type_map or total.constant != 1:
        raise Unsupported("it has no type_map, or scales its total energy.")
    reader = _Reader(model, edges)
    for layer in layers:
        reader.read(layer)
    elements = [chemical_symbols[number] for number in _names(model.type_map)]
    outputs = {key: reader.data[key] for key in (keys.NODE_FEATURE, keys.SCALED_ATOMIC_ENERGY)}
    degrees, energy = degrees_of(edges.spherical.irreps_out), reader.data[total.key_input]
    return Potential(elements, _names(model.modal_map), model.cutoff, edges.spherical, degrees, energy, outputs)


class _Reader:
    def __init__(self, model: Any, edges: Any) -> None:
        self._elements, self._heads, self._edges = len(model.type_map), len(model.modal_map or [None]), edges
        self._seam = float(getattr(edges.cutoff_function, "r_on", model.cutoff))
        self.data: dict[str, Features] = {}

    def read(self, layer: Any) -> None:
        name, data = name_of(layer), self.data
        if name == "OnehotEmbedding":
            if layer.key_x == keys.NODE_FEATURE:
                size = self._elements
                data[layer.key_output] = Features.constant([(size, "0e")], lambda kind: one_hot(kind % size, size))
        elif name == "IrrepsLinear":
            data[layer.key_output] = self._called(layer, layer.key_input, layer.key_output, layer.irreps_out)
        elif name in ("SelfConnectionIntro", "SelfConnectionLinearIntro"):
            kept = keys.SELF_CONNECTION_TEMP
            data[kept] = self._called(layer, layer.key_x, kept, layer.irreps_out)
        elif name == "SelfConnectionOutro":
            data[layer.key_x] += data.pop(keys.SELF_CONNECTION_TEMP)
        elif name == "IrrepsConvolution" and not layer.is_parallel:
            radial = Radial(self._radial(layer.weight_nn), lambda *_: self._seam)
            message = convolved(data[layer.key_x], layer.convolution, radial)
            data[layer.key_x] = message.scaled(lambda _: 1 / layer.denominator)
        elif name == "EquivariantGate":
            data[layer.key_x] = through_gate(data[layer.key_x], layer.gate)
        elif name == "FCN_e3nn":
            data[layer.key_output] = _through_network(data[layer.key_input], layer.fcn)
        elif name in ("Rescale", "SpeciesWiseRescale", "ModalWiseRescale"):
            data[layer.key_output] = self._called(layer, layer.key_input, layer.key_output, SCALAR)
        else:
            raise no_kernel_for(layer)

    def _called(self, layer: Any, reads: str, writes: str, irreps: Any) -> Features:
        def function(x: torch.Tensor, kind: int) -> torch.Tensor:
            head, element = divmod(kind, self._elements)
            types = {keys.ATOM_TYPE: torch.full((len(x),), element), keys.MODAL_TYPE: torch.tensor(head)}
            hot = {
                keys.NODE_ATTR: one_hot(element, self._elements, len(x)),
                keys.MODAL_ATTR: one_hot(head, self._heads),
            }
            return layer(types | hot | {reads: x})[writes]

        return self.data[reads].mapped(function, irreps)

    def _radial(self, network: Any) -> Callable[[torch.Tensor, int, int], torch.Tensor]:
        return lambda lengths, *_: network(self._edges({keys.EDGE_VEC: along_x(lengths)})[keys.EDGE_EMBEDDING])


def _through_network(x: Features, network: Any) -> Features:
    """Of e3nn's `FullyConnectedNet`."""
    for layer in network:
        matrix = layer.weight * (layer.h_in * layer.var_in) ** -0.5
        x = x.mapped(lambda y, _, matrix=matrix: y @ matrix, [(layer.h_out, "0e")])  # type: ignore[misc]
        if layer.act is not None:
            x = activated(x, layer.act)
        x = x.scaled(lambda _, scale=layer.var_out**0.5: scale)  # type: ignore[misc]
    return x


def call(model: Any, evaluate: Evaluate, input: Any) -> Any:
    data, derivatives, vectors = input, model[-1], input[keys.EDGE_VEC]
    elements = model.z_to_onehot_tensor[data[keys.ATOMIC_NUMBERS]] if model.eval_type_map else data[keys.NODE_FEATURE]
    if elements.dim() != 1 or not bool(((elements >= 0) & (elements < len(model.type_map))).all()):
        raise Unsupported("an atom's element is not among the model's.")
    batch = data[keys.BATCH] if model.is_batch_data else torch.zeros_like(elements)
    count = int(batch.max()) + 1 if len(batch) else 1
    receivers, senders = data[keys.EDGE_IDX]
    result = evaluate(_heads(model, data)[batch] * len(model.type_map) + elements, receivers, senders, vectors)
    volumes = torch.as_tensor(data[keys.CELL_VOLUME]).clamp(min=_LEAST_VOLUME).view(-1, 1)
    found = {
        keys.ATOMIC_ENERGY: torch.from_numpy(result.energies)[:, None],
        keys.PRED_FORCE: torch.from_numpy(result.forces),
        keys.PRED_TOTAL_ENERGY: summed_by(result.energies, batch, count),
        keys.PRED_STRESS: -summed_by(result.strain_grads[:, *_VOIGT], batch, count) / volumes,
    }
    if not model.is_batch_data:
        found |= {key: found[key][0] for key in (keys.PRED_TOTAL_ENERGY, keys.PRED_STRESS)}
    if getattr(derivatives, "use_atomic_virial", False):
        of_edges = vectors.detach()[:, _VOIGT[0]] * torch.from_numpy(result.vector_grads[:, _VOIGT[1]])
        found[keys.PRED_ATOMIC_VIRIAL] = -summed_by(of_edges, senders, len(elements))
    for key, value in (found | result.outputs).items():
        data[key] = value.to(vectors.dtype)
    data[keys.ATOM_TYPE] = elements
    return data


def _heads(model: Any, data: Any) -> torch.Tensor:
    """Of each structure."""
    if not model.modal_map:
        return torch.zeros(len(data[keys.CELL_VOLUME].view(-1)), dtype=torch.int64)
    if not model.eval_modal_map:
        return data[keys.MODAL_TYPE].view(-1)
    names = data[keys.DATA_MODALITY] if model.is_batch_data else [data[keys.DATA_MODALITY]]
    return torch.tensor([model.modal_map[name] for name in names])


def arguments(model: Any, cluster: Cluster) -> tuple[Any, ...]:
    count, dtype = len(cluster.elements), cluster.positions.dtype
    data = AtomGraphData(x=cluster.elements, edge_index=torch.stack([cluster.receivers, cluster.senders]))
    data[keys.ATOMIC_NUMBERS] = torch.tensor(_names(model.type_map))[cluster.elements]
    data[keys.EDGE_VEC] = cluster.positions[cluster.senders] - cluster.positions[cluster.receivers]
    shape = (1,) if model.is_batch_data else ()
    data[keys.NUM_ATOMS], data[keys.CELL_VOLUME] = torch.full(shape, count), torch.ones(shape, dtype=dtype)
    data[keys.BATCH], data[keys.MODAL_TYPE] = torch.zeros(count, dtype=torch.int64), torch.full(shape, cluster.head)
    if model.modal_map:
        name = _names(model.modal_map)[cluster.head]
        data[keys.DATA_MODALITY] = [name] if model.is_batch_data else name
    return (data,)
