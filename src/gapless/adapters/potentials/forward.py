"""A frozen potential's `forward`. What the kernels can't run goes to the accelerated stock code."""

import copy
import itertools
import threading
import warnings
from typing import Any

import numpy as np
import torch
from torch import nn

from ...calls import Batch
from ...frozen.report import Captured, FreezeReport
from ...kernels.devices import SlowPathWarning
from ...potential.errors import Unsupported
from ...potential.graph import Graph
from ...potential.network import Network, Result, probing
from ...torch_private import has_hooks, version_of
from ..apply import restore
from . import package_of, thaw
from .parts import Cluster

_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-6}  # of the check, over the largest force or energy
_BEYOND = 1 + 1e-5  # of the cutoff: what rounding may add to an edge's length


class FrozenPotential:
    """A saved frozen potential names this class."""

    def __init__(self, model: nn.Module, report: FreezeReport | None) -> None:
        self._model, self._report = model, FreezeReport() if report is None else report
        self._lock = threading.RLock()
        self._tensors: list[torch.Tensor] = []
        self._versions: list[int] | None = None
        self._network: Network | str = ""  # or why there is none
        self._last_edges: tuple[list[torch.Tensor], Graph] | None = None

    def __reduce__(self) -> Any:
        """The kernels and the weights' layout depend on the CPU, so they are made again."""
        return type(self), (self._model, None)

    def prepare(self, example: Batch | None) -> None:
        try:
            network = self.network()
        except Unsupported as reason:
            message = f"gapless.freeze only accelerates this {type(self._model).__name__}: {reason}"
            warnings.warn(message, SlowPathWarning, stacklevel=4)
        else:
            if example is not None:
                self._check(network, example)

    def network(self) -> Network:
        """It is made again if the weights have changed, as when a calculator converts their dtype."""
        with self._lock:
            if self._versions != [version_of(x) for x in self._tensors]:
                try:
                    self._network = self._build()
                except Unsupported as reason:
                    self._network = str(reason)
                self._tensors, self._last_edges = [*self._model.parameters(), *self._model.buffers()], None
                self._versions = [version_of(x) for x in self._tensors]
            if isinstance(self._network, str):
                raise Unsupported(self._network)
            return self._network

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            found = self._run(self.network(), *args, **kwargs)
        except Unsupported as reason:
            self._report.eager_calls[type(self._model).__name__, str(reason).rstrip(".")] += 1
            return self._stock(*args, **kwargs)
        self._report.program_calls += 1
        return found

    def _stock(self, *args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            return type(self._model).forward(self._model, *args, **kwargs)

    def _run(self, network: Network, *args: Any, **kwargs: Any) -> Any:
        def evaluate(
            kinds: torch.Tensor, receivers: torch.Tensor, senders: torch.Tensor, vectors: torch.Tensor
        ) -> Result:
            graph, ordered = self._graph(network, kinds, receivers, senders), vectors.detach().double().numpy()
            if np.einsum("ei,ei->e", ordered, ordered).max(initial=0) > (_BEYOND * network.cutoff) ** 2:
                raise Unsupported("an edge is longer than the cutoff.")
            result = network.finish(network.start(graph, ordered[graph.edge_order]), with_outputs=True)
            result.vector_grads[graph.edge_order] = result.vector_grads.copy()
            return result

        return package_of(self._model).call(self._model, evaluate, *args, **kwargs)

    def _graph(self, network: Network, *given: torch.Tensor) -> Graph:
        """`given` has the kinds, the receivers and the senders."""
        last = self._last_edges
        if last is None or not all(map(torch.equal, last[0], given)):
            kinds, receivers, senders = (x.long().numpy() for x in given)
            if not np.isin(kinds, range(len(network.elements) * max(len(network.heads), 1))).all():
                raise Unsupported("an atom's element or head is not among the model's.")
            self._last_edges = last = (
                [x.clone() for x in given],
                Graph(kinds, receivers, senders, len(network.elements)),
            )
        return last[1]

    def _build(self) -> Network:
        parameter = next(self._model.parameters())
        if not parameter.is_cpu or parameter.dtype not in _TOLERANCES:
            raise Unsupported("its kernels need fp32 or fp64 weights on the CPU.")
        with probing():
            exact = copy.deepcopy(self._model)
            thaw(exact)
            restore(exact)
            for part in exact.modules():
                if part is not exact and (has_hooks(part) or _is_patched(part)):
                    raise Unsupported(f"its {type(part).__name__} has a hook, or another forward.")
            try:
                potential = package_of(exact).describe(exact.double(), parameter.dtype)
            except (AttributeError, KeyError) as error:
                raise Unsupported(f"it is from a version of its package that differs here: {error}.") from error
        network = Network(potential, parameter.dtype)
        self._check(network, Batch(package_of(exact).arguments(self._model, _cluster(network)), {}))
        self._report.programs.append(Captured(type(self._model).__name__, network.launches, {}))
        return network

    def _check(self, network: Network, example: Batch) -> None:
        package, tolerance = package_of(self._model), _TOLERANCES[network.dtype]
        expected = example.run(self._stock)  # type: ignore[arg-type]
        found = example.run(lambda *args, **kwargs: self._run(network, *args, **kwargs))  # type: ignore[arg-type]
        for key in (package.ENERGIES, package.FORCES):
            if expected[key] is not None:
                error, size = (
                    float((found[key] - expected[key].detach()).abs().max()),
                    float(expected[key].detach().abs().max()),
                )
                if not error <= tolerance * size:
                    raise Unsupported(
                        f"with the kernels, its {key!r} moves by {error:.1e}, where the largest is {size:.1e}."
                    )


def _is_patched(module: nn.Module) -> bool:
    return "forward" in vars(module) and not isinstance(module, torch.jit.ScriptModule)


def _cluster(network: Network) -> Cluster:
    """Two elements on a shaken cube, whose edges span most of the range of lengths."""
    corners = np.array(list(itertools.product(range(2), repeat=3)))
    positions = network.cutoff * (0.45 * corners + 0.05 * np.random.default_rng(0).standard_normal(corners.shape))
    lengths = np.linalg.norm(positions[:, None] - positions, axis=2)
    receivers, senders = map(torch.from_numpy, np.nonzero((lengths > 0) & (lengths < network.cutoff)))
    elements = torch.from_numpy(corners.sum(1) % 2 * (len(network.elements) // 2))
    head = max(len(network.heads) - 1, 0)
    return Cluster(elements, head, torch.from_numpy(positions).to(network.dtype), receivers, senders)
