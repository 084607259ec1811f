"""The nonlinear layers that a potential is written in, and the potential itself."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..equivariant.irreps import Irreps
from ..equivariant.product import runner_from_e3nn
from ..equivariant.symmetric import monomials
from ..kernels.contraction import Terms
from .errors import Unsupported
from .features import Features, Source

SCALAR = Irreps("1x0e")
_WIDEST_VECTOR = 16  # lanes
Activation = Callable[[torch.Tensor], torch.Tensor]
ACTIVATIONS: dict[str, Activation] = {
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "shifted_softplus": lambda x: F.softplus(x) - math.log(2),
    "abs": torch.abs,
    "relu": torch.relu,
    "elu": F.elu,
    "identity": torch.clone,
}


class Potential(NamedTuple):
    elements: list[str]
    heads: list[str]
    cutoff: float
    harmonics: Callable[[torch.Tensor], torch.Tensor]  # of fp64 vectors from the receiver to the sender
    degrees: list[int]  # of the harmonics
    energy: Features
    outputs: dict[str, Features]  # the model's other results for each atom


class Radial(NamedTuple):
    """Smooth functions of an edge's length. Both fields take the receiver's and the sender's element last."""

    function: Callable[[torch.Tensor, int, int], torch.Tensor]  # from fp64 `(edges,)` to `(edges, functions)`
    seam: Callable[[int, int], float]  # a length at which they may be less smooth, such as a cutoff


class Coupling(NamedTuple):
    """A channel-wise path, by the numbers of its entries."""

    x: int
    harmonic: int | None  # None stands for the constant 1
    message: int
    weights: int  # the first of its radial functions
    terms: Terms


class Convolution(Source):
    def __init__(self, x: Features, irreps: Irreps, couplings: list[Coupling], radial: Radial) -> None:
        super().__init__(x, irreps)
        self.couplings, self.radial = couplings, radial


class Gating(NamedTuple):
    """An entry of a gate's result, by the numbers of the entries that it reads."""

    activation: str
    scale: float
    gate: int
    gated: int | None
    is_shared: bool = False  # the gate's channels are all the same


class Gate(Source):
    def __init__(self, x: Features, irreps: Irreps, entries: list[Gating]) -> None:
        super().__init__(x, irreps)
        self.entries = entries


class Polynomials(Source):
    """`coefficients(kind)` is `(terms, channels)`. A term is a monomial in x's components, and an output component."""

    def __init__(
        self,
        x: Features,
        irreps: Irreps,
        terms: list[tuple[tuple[int, ...], int]],
        coefficients: Callable[[int], torch.Tensor],
    ) -> None:
        super().__init__(x, irreps)
        self.terms, self.coefficients = terms, coefficients


def convolved(x: Features, product: Any, radial: Radial) -> Features:
    """Each atom's sum over its neighbours of e3nn's `product(x, harmonics, weights)`."""
    runner, couplings, start = runner_from_e3nn(product), [], 0
    irreps = runner.description.irreps
    for path in runner.description.instructions:
        if path.connection_mode != "uvu" or not path.has_weight or irreps[1][path.i_in2].mul != 1:
            raise Unsupported("a convolution's tensor product is not channel-wise.")
        degrees = [among[entry].ir.l for among, entry in zip(irreps, path[:3], strict=True)]
        if path.weight_count and path.path_weight:
            terms = Terms.of(runner.coefficients(*degrees) * path.path_weight)
            couplings.append(Coupling(path.i_in1, path.i_in2, path.i_out, start, terms))
        start += path.weight_count
    return Convolution(x.mapped(lambda x, _: x, irreps[0]), irreps[2], couplings, radial).features()


def summed_over_edges(radial: Radial) -> Features:
    """Each atom's sum of one function of the length, such as a pair potential."""
    one, terms = Features.constant(SCALAR, lambda _: torch.ones(1)), Terms((1.0,), ((0,), (0,), (0,)))
    return Convolution(one, SCALAR, [Coupling(0, None, 0, 0, terms)], radial).features()


def gated(x: Features, gate_count: int, activate: Activation, irreps: Irreps) -> Features:
    """x's entries are the scalars, then `gate_count` gates, then one entry for each gate to scale.

    `activate` takes the scalars and the gates together. `irreps` has an entry for each scalar and each scaled one.
    """
    activated = len(x.irreps) - gate_count
    points = torch.linspace(-6, 7, 29, dtype=torch.float64)
    found = activate(points[:, None].repeat(1, x.irreps[:activated].dim))
    entries = []
    for entry, columns in enumerate(x.irreps[:activated].slices()):
        scaled = entry + gate_count if entry >= activated - gate_count else None
        entries.append(Gating(*_recognised(points, found[:, columns]), entry, scaled))
    return Gate(x, Irreps(irreps), entries).features()


def activated(x: Features, activate: Activation) -> Features:
    """Of even scalars."""
    return gated(x, 0, activate, x.irreps)


def _recognised(points: torch.Tensor, found: torch.Tensor) -> tuple[str, float]:
    for name, activation in ACTIVATIONS.items():
        values = activation(points)[:, None]
        scale = float(found[-1, 0] / values[-1])
        if torch.allclose(found, scale * values, rtol=1e-7, atol=1e-7):
            return name, scale
    raise Unsupported(f"an activation is none of {', '.join(ACTIVATIONS)}.")


def divided(x: Features, divisor: Features) -> Features:
    """By one scalar, which a whole vector repeats."""
    repeated = divisor.mapped(lambda y, _: y.repeat(1, _WIDEST_VECTOR), [(_WIDEST_VECTOR, "0e")])
    joined = repeated.padded(Irreps(), x.irreps) + x.padded(repeated.irreps, Irreps())
    entries = [Gating("reciprocal", 1.0, 0, 1 + n, is_shared=True) for n in range(len(x.irreps))]
    return Gate(joined, x.irreps, entries).features()


Power = tuple[torch.Tensor, Callable[[int], torch.Tensor]]


def contracted(x: Features, outputs: Sequence[Sequence[Power]], irreps: Any) -> Features:
    """MACE's symmetric contraction. Each output irrep has, for each power of x, its coefficients as
    `(components, dim, ..., dim, weights)` and each kind's weights as `(weights, channels)`."""
    powers: list[tuple[list[tuple[tuple[int, ...], int]], Terms, Callable[[int], torch.Tensor]]] = []
    first = 0
    for of_output in outputs:
        for dense, weights_of in of_output:
            if (terms := monomials(dense)).coefficients:
                keys = [(tuple(factors), first + out) for out, *factors in zip(*terms.picks[:-1], strict=True)]
                powers.append((keys, terms, weights_of))
        first += len(of_output[0][0])
    numbers = {key: n for n, key in enumerate(sorted({key for keys, _, _ in powers for key in keys}))}

    def coefficients(kind: int) -> torch.Tensor:
        total = torch.zeros(len(numbers), x.irreps[0].mul, dtype=torch.float64)
        for keys, terms, weights_of in powers:
            scales = torch.tensor(terms.coefficients, dtype=torch.float64)[:, None]
            total.index_add_(
                0, torch.tensor([numbers[key] for key in keys]), scales * weights_of(kind)[terms.picks[-1], :]
            )
        return total

    return Polynomials(x, Irreps(irreps), list(numbers), coefficients).features()
