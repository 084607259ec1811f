"""Runs a potential: energies by the steps in order, and forces by the same steps in reverse."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..kernels.memory import new_result
from ..kernels.potential import edges
from .errors import BadEdge
from .features import Features, Source
from .graph import Graph
from .harmonics import Harmonics
from .layers import Convolution, Gate, Polynomials, Potential
from .layout import Layout
from .steps import ConvolvedProduct, Convolver, GateStep, Ghosts, PolynomialStep, Product, RowByKind, Run, Step, Sum
from .tables import CLOSEST


class Result(NamedTuple):
    """Atoms are in the caller's order, and edges in the graph's. All but the outputs is fp64."""

    energies: np.ndarray
    forces: np.ndarray
    strain_grads: np.ndarray  # `(atoms, 3, 3)`: each receiver's share of the stress times the volume
    vector_grads: np.ndarray
    outputs: dict[str, torch.Tensor]


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """For calls of the stock model's layers, whatever modes the user has set."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        yield


class Network:
    """Any number of threads may use one."""

    def __init__(self, potential: Potential, dtype: torch.dtype) -> None:
        self.elements, self.heads, self.cutoff, self.dtype = (
            potential.elements,
            potential.heads,
            potential.cutoff,
            dtype,
        )
        self._steps: list[Step] = []
        self._made: dict[Source, Any] = {}
        self._convolvers: list[Convolver] = []
        with probing():
            self._harmonics = Harmonics(potential.harmonics, potential.degrees)
            # An element's own energy can be thousands of times the rest, so it is added in fp64.
            self._energy = self._sum(potential.energy, has_bias=False)
            self._energy_steps = list(self._steps)
            self._outputs = {name: self._sum(features) for name, features in potential.outputs.items()}
        self._own_energy = RowByKind(lambda kind: potential.energy.affine(kind).bias)
        self._link = edges.link(self._harmonics.polynomials, dtype)
        self._link_reverse = edges.link_reverse(self._harmonics.polynomials, dtype)
        self._lock, self._last_key, self._last_bound = threading.Lock(), (None, None), dict[object, Any]()
        self.launches = 3 + 2 * sum(len(step.terms) if isinstance(step, Sum) else 1 for step in self._energy_steps)

    def _sum(self, features: Features, has_ghosts: bool = False, has_bias: bool = True) -> Sum:
        """Adds the step that computes these features, after those of its sources."""
        layout, terms = Layout(features.irreps, self.dtype), list[Product]()
        for source in dict.fromkeys(source for source, _ in features.terms):
            if source not in self._made:
                self._made[source] = self._source(source)
            if isinstance(source, Convolution):
                terms.append(ConvolvedProduct(features, layout, source, *self._made[source]))
            else:
                terms.append(Product(features, layout, source, self._made[source]))
        self._steps.append(step := Sum(features, layout, terms, has_ghosts, has_bias))
        return step

    def _source(self, source: Source) -> Any:
        x = self._sum(source.x, has_ghosts=isinstance(source, Convolution))
        if isinstance(source, Convolution):
            self._convolvers.append(Convolver(source, x, self._harmonics, self.cutoff))
            return x, self._convolvers[-1]
        assert isinstance(source, Gate | Polynomials)
        self._steps.append(GateStep(source, x) if isinstance(source, Gate) else PolynomialStep(source, x))
        return self._steps[-1]

    def _bind(self, graph: Graph) -> dict[object, Any]:
        key: Any = graph.present_kinds, graph.present_pairs
        with self._lock:
            if key != self._last_key:
                weights = [self._own_energy, *(each for step in self._steps for each in step.weights)]
                with probing():
                    for kind in graph.present_kinds:
                        for each in weights:
                            each.of(kind)
                    owners: list[Any] = [*weights, *self._convolvers]
                    self._last_bound = {owner: owner.bind(graph) for owner in owners}
                self._last_key = key
            return self._last_bound

    def start(self, graph: Graph, vectors: np.ndarray) -> Run:
        """`vectors` point from each receiver to its sender, in the graph's order. Bad input raises here, not later."""
        count, columns = len(graph.senders), len(self._harmonics.polynomials)
        if vectors.shape != (count, 3):
            raise ValueError(f"{count} edges need vectors of shape {(count, 3)}, not {vectors.shape}.")
        links = {
            "starts": graph.starts,
            "senders": graph.senders,
            "vectors": torch.from_numpy(np.ascontiguousarray(vectors, dtype=np.float64)),
            "stops": new_result((graph.atoms,), torch.int64),
            "edges": new_result((count,), torch.int64),
            "lengths": new_result((count,), torch.float64),
            "harmonics": new_result((count, columns), self.dtype),
            "link_grads": new_result((count, columns + 1), self.dtype).zero_(),
        }
        faults, closest = new_result((graph.atoms,), torch.int64), CLOSEST * self.cutoff
        limits = {"atoms": graph.atoms, "closest": closest, "cutoff": self.cutoff}
        self._link.launch(-(-graph.atoms // edges.ATOMS), 10 * columns * count, faults=faults, **limits, **links)
        for row in np.flatnonzero(faults.numpy() >= 0)[:1]:
            edge = int(faults[row])
            receiver, sender = graph.node_of_row[[row, int(graph.senders[edge])]].tolist()
            raise BadEdge(receiver, sender, float(np.linalg.norm(vectors[edge])), closest)
        return Run(graph, self._bind(graph), links)

    def finish(self, run: Run, ghosts: Ghosts | None = None, with_outputs: bool = False) -> Result:
        run.ghosts, graph = ghosts, run.graph
        rows = graph.row_of_node[: graph.atoms]
        for step in self._steps if with_outputs else self._energy_steps:
            run.values[step] = step.forward(run)
        own_energies = run.bound[self._own_energy].numpy()[graph.kinds.numpy()[rows], 0]
        energies = own_energies + run.values[self._energy].numpy()[rows, 0]
        outputs = {}
        for name, step in self._outputs.items() if with_outputs else ():
            outputs[name] = torch.from_numpy(run.values.pop(step).numpy()[:, step.places.numpy()][rows])
        run.grad_of(self._energy)[:, 0] = 1
        for step in reversed(self._energy_steps):
            if step in run.grads:
                step.reverse(run, run.grads.pop(step))
            del run.values[step]
        forces, strain_grads, vector_grads = self._forces(run)
        return Result(energies, forces.numpy()[rows], strain_grads.numpy()[rows], vector_grads.numpy(), outputs)

    def _forces(self, run: Run) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        graph, count = run.graph, len(run.graph.senders)
        forces, vector_grads = (new_result((size, 3), torch.float64).zero_() for size in (graph.nodes, count))
        strain_grads = new_result((graph.atoms, 3, 3), torch.float64)
        arguments = run.links | {"atoms": graph.atoms, "vector_grads": vector_grads}
        work = 30 * len(self._harmonics.polynomials) * count
        self._link_reverse.launch(-(-graph.atoms // edges.ATOMS), work, strain_grads=strain_grads, **arguments)
        edges.sum_forces().launch(1, count, forces=forces, **arguments)
        if run.ghosts:
            run.ghosts.collect(forces)
        return forces, strain_grads, vector_grads
