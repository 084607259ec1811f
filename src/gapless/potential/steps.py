"""The steps of a network. Each launches its kernels forward, and again in reverse; there is no autograd graph."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from ..jit import Kernel
from ..kernels.potential import gate, linear, plan, polynomial
from ..kernels.potential.convolution import convolve
from ..kernels.potential.convolution_reverse import convolve_reverse
from .features import Features, Source
from .graph import Graph
from .harmonics import Harmonics
from .layers import Convolution, Gate, Polynomials
from .layout import Layout, lanes_of
from .tables import Tables


class Ghosts(Protocol):
    """Moves rows between atoms and their ghosts in other processes. All processes make the same calls."""

    def fill(self, rows: torch.Tensor) -> None:
        """Gives each ghost its atom's row."""

    def collect(self, rows: torch.Tensor) -> None:
        """Adds each ghost's row to its atom's."""


@dataclass
class Run:
    """One evaluation. `bound` has the weights and tables for the graph's elements, by their owners."""

    graph: Graph
    bound: dict[object, Any]
    links: dict[str, torch.Tensor]
    ghosts: Ghosts | None = None
    values: dict[Step, torch.Tensor] = field(default_factory=dict)
    grads: dict[Step, torch.Tensor] = field(default_factory=dict)

    def grad_of(self, step: Step) -> torch.Tensor:
        if step not in self.grads:
            self.grads[step] = step.layout.empty(len(self.values[step])).zero_()
        return self.grads[step]


class ByKind:
    """Weights that are made as kinds turn up. Most don't depend on the kind, and then all kinds share one copy."""

    def __init__(self, make: Callable[[int], torch.Tensor]) -> None:
        self._make, self._made = make, dict[int, torch.Tensor]()

    def of(self, kind: int) -> torch.Tensor:
        if kind not in self._made:
            new = self._make(kind).contiguous()
            first = next(iter(self._made.values()), new)
            self._made[kind] = first if torch.equal(first, new) else new
        return self._made[kind]

    def bind(self, graph: Graph) -> torch.Tensor:
        return torch.tensor([self.of(kind).data_ptr() for kind in graph.present_kinds], dtype=torch.int64)


class RowByKind(ByKind):
    def bind(self, graph: Graph) -> torch.Tensor:
        return torch.stack([self.of(kind) for kind in graph.present_kinds or [0]])


class Step:
    """Gives a row for each atom."""

    layout: Layout
    weights: list[ByKind]

    def forward(self, run: Run) -> torch.Tensor:
        raise NotImplementedError

    def reverse(self, run: Run, grad: torch.Tensor) -> None:
        raise NotImplementedError


class Sum(Step):
    """Computes features. Those that a convolution reads have rows for the ghosts too."""

    def __init__(
        self, features: Features, layout: Layout, terms: list[Product], has_ghosts: bool, has_bias: bool
    ) -> None:
        self.layout, self.terms, self._has_ghosts = layout, terms, has_ghosts
        self.places = layout.places()

        def bias(kind: int) -> torch.Tensor:
            row = torch.zeros(layout.size, dtype=layout.dtype)
            if has_bias:
                row[self.places] = features.affine(kind).bias.to(layout.dtype)
            return row

        self._bias = RowByKind(bias)
        self.weights = [self._bias, *(weights for term in terms for weights in (term.matrices, term.transposed))]

    def forward(self, run: Run) -> torch.Tensor:
        kinds = run.graph.kinds if self._has_ghosts else run.graph.kinds[: run.graph.atoms]
        out = torch.index_select(run.bound[self._bias], 0, kinds, out=self.layout.empty(len(kinds)))
        for term in self.terms:
            term.add_to(run, out)
        if self.terms and self._has_ghosts and run.ghosts:
            run.ghosts.fill(out)
        return out

    def reverse(self, run: Run, grad: torch.Tensor) -> None:
        if self.terms and self._has_ghosts and run.ghosts:
            run.ghosts.collect(grad)
        for term in self.terms:
            term.pull(run, grad)


class Product:
    """One source's share of some features. `x` is the step that gives the source's rows."""

    def __init__(self, features: Features, layout: Layout, source: Source, x: Step) -> None:
        self._x, dtype = x, layout.dtype
        own, irreps = Layout(source.irreps, dtype), [irrep for each, irrep in features.terms if each is source]
        blocks = [(own.blocks[irrep], layout.blocks[irrep]) for irrep in irreps]
        self._products = linear.products_of(blocks, dtype)
        self._transposed_products = linear.products_of([(out, x) for x, out in blocks], dtype)
        self._work = 2 * sum(x.dim * x.width * out.width for x, out in blocks)

        def matrices(kind: int) -> list[torch.Tensor]:
            padded = [torch.zeros(x.width, out.width, dtype=dtype) for x, out in blocks]
            for irrep, matrix in zip(irreps, padded, strict=True):
                found = features.affine(kind).matrices[source, irrep]
                matrix[own.channels(irrep)[:, None], layout.channels(irrep)] = found.to(dtype)
            return padded

        self.matrices = ByKind(lambda kind: linear.packed(matrices(kind), dtype))
        self.transposed = ByKind(lambda kind: linear.packed([matrix.T for matrix in matrices(kind)], dtype))

    def add_to(self, run: Run, out: torch.Tensor) -> None:
        self._multiply(run, out, run.values[self._x], self.matrices, self._products)

    def pull(self, run: Run, grad: torch.Tensor) -> None:
        """Adds to the gradients of what the source reads."""
        self._multiply(run, run.grad_of(self._x), grad, self.transposed, self._transposed_products)

    def _multiply(self, run: Run, out: torch.Tensor, x: torch.Tensor, weights: ByKind, products: torch.Tensor) -> None:
        groups = run.graph.groups
        arguments = {"groups": groups, "weights": run.bound[weights], "products": products} | _sized(x=x, out=out)
        linear.linear(out.dtype).launch(len(groups), self._work * run.graph.atoms, **arguments)


class ConvolvedProduct(Product):
    """The source is a convolution, which runs inside the product. `x` is the step that gives what it reads."""

    def __init__(self, features: Features, layout: Layout, source: Convolution, x: Sum, kernels: Convolver) -> None:
        super().__init__(features, layout, source, x)
        self._kernels, self._needs_x = kernels, bool(x.terms)

    def add_to(self, run: Run, out: torch.Tensor) -> None:
        arguments = self._arguments(run, self.matrices, self._products) | _sized(out=out)
        self._kernels.forward.launch(len(run.graph.groups), self._all_work(run.graph), **arguments)

    def pull(self, run: Run, grad: torch.Tensor) -> None:
        graph, x_grads = run.graph, None
        if self._needs_x and graph.slot_rows is None:
            x_grads = run.grad_of(self._x)
        elif self._needs_x and graph.slot_rows is not None:
            x_grads = self._x.layout.empty(len(graph.slot_rows)).zero_()
        arguments = self._arguments(run, self.transposed, self._transposed_products) | _sized(out_grads=grad)
        arguments |= {"x_grads": x_grads, "slots": graph.slots, "slots_size": graph.nodes, "parts": graph.parts}
        self._kernels.reverse.launch(graph.part_count, self._all_work(graph), **arguments)
        if x_grads is not None and graph.slot_rows is not None:
            run.grad_of(self._x).index_add_(0, graph.slot_rows, x_grads)

    def _arguments(self, run: Run, weights: ByKind, products: torch.Tensor) -> dict[str, Any]:
        own = {"weights": run.bound[weights], "products": products, "tables": run.bound[self._kernels][0]}
        return run.links | own | {"groups": run.graph.groups, "pairs": run.graph.pairs, "x": run.values[self._x]}

    def _all_work(self, graph: Graph) -> int:
        return self._work * graph.atoms + self._kernels.work * len(graph.senders)


class Convolver:
    """A convolution's kernels and tables."""

    def __init__(self, source: Convolution, x: Sum, harmonics: Harmonics, cutoff: float) -> None:
        dtype, message = x.layout.dtype, Layout(source.irreps, x.layout.dtype)
        paths, channels, powers, start = [], dict[int, int](), dict[int, int](), 0
        for coupling in source.couplings:
            blocks = x.layout.entries[coupling.x], message.entries[coupling.message]
            paths.append(plan.Path(*blocks, harmonics.columns[coupling.harmonic], start, coupling.terms))
            for channel in range(x.layout.irreps[coupling.x].mul):
                channels[coupling.weights + channel] = start + channel
                powers[coupling.weights + channel] = harmonics.powers[coupling.harmonic]
            start += blocks[0].width
        self._tables = Tables(source.radial, cutoff, channels, powers, dtype)
        sizes = x.layout.size, message.size, len(harmonics.polynomials), self._tables.interval_size
        self.forward = convolve(plan.Convolution(tuple(paths), *sizes), dtype)
        self.reverse = convolve_reverse(plan.Convolution(tuple(paths), *sizes), dtype, bool(x.terms))
        self.work = 2 * (message.size + self._tables.interval_size)

    def bind(self, graph: Graph) -> tuple[torch.Tensor, object]:
        """The kernels' `tables`, and what keeps those alive."""
        tables = self._tables.of(graph.present_pairs)
        packed = b"".join(struct.pack("qqd", data.data_ptr(), len(data), density) for data, density in tables)
        return torch.frombuffer(bytearray(packed or bytes(8)), dtype=torch.int64), tables


class AtomStep(Step):
    """A nonlinear function of each atom's own features."""

    _x: Sum
    _forward: Kernel
    _reverse: Kernel

    def forward(self, run: Run) -> torch.Tensor:
        out = self.layout.empty(run.graph.atoms)
        self._launch(self._forward, run, out, None)
        return out

    def reverse(self, run: Run, grad: torch.Tensor) -> None:
        self._launch(self._reverse, run, grad, run.grad_of(self._x))

    def _launch(self, code: Kernel, run: Run, out: torch.Tensor, x_grads: torch.Tensor | None) -> None:
        raise NotImplementedError


class GateStep(AtomStep):
    def __init__(self, source: Gate, x: Sum) -> None:
        self._x, self.layout, self.weights = x, Layout(source.irreps, x.layout.dtype), []
        blocks = x.layout.entries
        entries = tuple(
            plan.Gated(name, scale, blocks[of_gate], None if gated is None else blocks[gated], out, is_shared)
            for (name, scale, of_gate, gated, is_shared), out in zip(source.entries, self.layout.entries, strict=True)
        )
        self._forward, self._reverse = (gate.gate(entries, x.layout.dtype, is_reverse) for is_reverse in (False, True))

    def _launch(self, code: Kernel, run: Run, out: torch.Tensor, x_grads: torch.Tensor | None) -> None:
        atoms, arguments = run.graph.atoms, _sized(x=run.values[self._x], out=out)
        code.launch(-(-atoms // gate.ATOMS), 10 * out.numel(), atoms=atoms, x_grads=x_grads, **arguments)


class PolynomialStep(AtomStep):
    def __init__(self, source: Polynomials, x: Sum) -> None:
        dtype, width = x.layout.dtype, x.layout.entries[0].width
        self._x, self.layout, self._work = x, Layout(source.irreps, dtype), 2 * len(source.terms) * width
        described = plan.Polynomial(x.layout.components(), self.layout.components(), width, tuple(source.terms))
        self._forward, self._reverse = (polynomial.polynomial(described, dtype, back) for back in (False, True))

        def packed(kind: int) -> torch.Tensor:
            found = source.coefficients(kind).to(dtype)
            padded = torch.nn.functional.pad(found, (0, width - found.size(1)))
            return padded.unflatten(1, (-1, lanes_of(dtype))).transpose(0, 1)

        self.weights = [ByKind(packed)]

    def _launch(self, code: Kernel, run: Run, out: torch.Tensor, x_grads: torch.Tensor | None) -> None:
        groups, arguments = run.graph.groups, _sized(x=run.values[self._x], out=out)
        arguments |= {"groups": groups, "weights": run.bound[self.weights[0]], "x_grads": x_grads}
        code.launch(len(groups), self._work * run.graph.atoms, **arguments)


def _sized(**matrices: torch.Tensor) -> dict[str, Any]:
    return matrices | {f"{name}_size": matrix.size(1) for name, matrix in matrices.items()}
