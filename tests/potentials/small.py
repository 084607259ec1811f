"""A small potential with one of each layer, written twice: in e3nn, as the oracle, and for the kernels."""

import functools
import itertools

import numpy as np
import torch
from ase import Atoms
from ase.neighborlist import neighbor_list
from ase.stress import full_3x3_to_voigt_6_stress
from torch import nn

from gapless.adapters.potentials.parts import one_hot, through_gate
from gapless.potential import layers
from gapless.potential.features import Features
from gapless.potential.network import Network
from tests.products import o3, quick_e3nn

ELEMENTS, CUTOFF, CHANNELS = ["H", "C", "Si"], 3.0, 9  # one more than a vector of AVX2


def channelwise(x, harmonics, wanted):
    paths = [(i, j, ir) for i, a in enumerate(x) for j, b in enumerate(harmonics) for ir in a.ir * b.ir if ir in wanted]
    out = o3.Irreps([(x[i].mul, ir) for i, _, ir in paths])
    instructions = [(i, j, n, "uvu", True) for n, (i, j, _) in enumerate(paths)]
    return o3.TensorProduct(x, harmonics, out, instructions, shared_weights=False, internal_weights=False)


class Small(nn.Module):
    def __init__(self):
        from e3nn.nn import Gate

        super().__init__()
        harmonics, hidden = o3.Irreps.spherical_harmonics(2), o3.Irreps(f"{CHANNELS}x0e+{CHANNELS}x1o")
        self.harmonics = o3.SphericalHarmonics(harmonics, True, "component")
        self.embedding = nn.Parameter(torch.randn(len(ELEMENTS), CHANNELS))
        self.gate = Gate("5x0e", [nn.functional.silu], "20x0e", [torch.tanh], "17x1o+3x2e")
        self.first = channelwise(o3.Irreps(f"{CHANNELS}x0e"), harmonics, harmonics)
        self.second = channelwise(self.gate.irreps_out, harmonics, hidden)
        self.radial = nn.ModuleList(nn.Linear(4, size) for size in (self.first.weight_numel, self.second.weight_numel))
        self.after_first = o3.Linear(self.first.irreps_out, self.gate.irreps_in, biases=True)
        self.after_second = o3.Linear(self.second.irreps_out, hidden)
        self.skip = o3.FullyConnectedTensorProduct(self.gate.irreps_out, f"{len(ELEMENTS)}x0e", hidden)
        self.powers = nn.Parameter(torch.randn(2, len(ELEMENTS), 1, CHANNELS))
        self.readout = o3.Linear(f"{CHANNELS}x0e", "0e")

    def weights(self, layer, lengths, receivers, senders):
        basis = torch.cos(lengths[:, None] * torch.arange(1, 5) + torch.as_tensor(receivers + 2 * senders).view(-1, 1))
        return self.radial[layer](basis) * self.envelope(lengths)[:, None]

    def envelope(self, lengths, *_):
        return (1 - lengths / CUTOFF) ** 3

    def forward(self, elements, receivers, senders, vectors):
        lengths, y, ends = vectors.norm(dim=1), self.harmonics(vectors), (elements[receivers], elements[senders])

        def summed(x):
            return x.new_zeros(len(elements), x.size(1)).index_add(0, receivers, x)

        density = summed(self.envelope(lengths)[:, None])
        message = summed(self.first(self.embedding[elements][senders], y, self.weights(0, lengths, *ends)))
        x = self.gate(self.after_first(message) / (1 + density))
        message = summed(self.second(x[senders], y, self.weights(1, lengths, *ends)))
        x = self.after_second(message) + self.skip(x, torch.eye(len(ELEMENTS), dtype=x.dtype)[elements])
        scalars, squares = x[:, :CHANNELS], x[:, CHANNELS:].view(-1, CHANNELS, 3).square().sum(2)
        x = self.powers[0, elements, 0] * scalars * squares + self.powers[1, elements, 0] * scalars
        return self.readout(x)[:, 0] + density[:, 0] - 1000 * elements

    def described(self):
        def radial(function):
            return layers.Radial(function, lambda *_: CUTOFF)

        density = layers.summed_over_edges(radial(self.envelope))
        x = Features.constant(self.first.irreps_in1, lambda kind: self.embedding[kind])
        message = layers.convolved(x, self.first, radial(functools.partial(self.weights, 0))).through(self.after_first)
        x = through_gate(layers.divided(message, density.mapped(lambda y, _: 1 + y, "0e")), self.gate)
        message = layers.convolved(x, self.second, radial(functools.partial(self.weights, 1)))
        skipped = x.mapped(lambda y, kind: self.skip(y, one_hot(kind, len(ELEMENTS), len(y))), "9x0e+9x1o")
        cubic, linear = torch.zeros(1, 4, 4, 4, 1), torch.zeros(1, 4, 1)
        cubic[0, 0, [1, 2, 3], [1, 2, 3]] = linear[0, 0] = 1
        powers = [(dense, weights.__getitem__) for dense, weights in zip((cubic, linear), self.powers, strict=True)]
        x = layers.contracted(message.through(self.after_second) + skipped, [powers], self.readout.irreps_in)
        energy = (x.through(self.readout) + density).mapped(lambda y, kind: y - 1000 * kind, "0e")
        return layers.Potential(ELEMENTS, [], CUTOFF, self.harmonics, [0, 1, 2], energy, {})


@functools.cache
def model():
    with quick_e3nn(), torch.random.fork_rng():
        torch.manual_seed(0)
        small = Small().requires_grad_(False)
        small.after_first.bias.normal_()
        return small


def new_network(dtype=torch.float64):
    return Network(model().described(), dtype)


network = functools.cache(new_network)


def expected(atoms):
    """By ASE's own neighbour list, and autograd."""
    receivers, senders, images = map(torch.from_numpy, neighbor_list("ijS", atoms, CUTOFF))
    positions, strain = torch.tensor(atoms.positions, requires_grad=True), torch.eye(3).double().requires_grad_()
    vectors = (positions[senders] - positions[receivers] + images.double() @ torch.tensor(atoms.cell.array)) @ strain
    elements = torch.tensor([ELEMENTS.index(name) for name in atoms.symbols])
    energies = model()(elements, receivers, senders, vectors)
    grads, strain_grads = torch.autograd.grad(energies.sum(), [positions, strain])
    found = {"energies": energies.detach().numpy(), "forces": -grads.numpy()}
    if atoms.cell.volume:
        found["stress"] = full_3x3_to_voigt_6_stress(strain_grads.numpy() / atoms.cell.volume)
    return found


def assert_right(results, atoms, tolerance=1e-7):
    """The elements' own energies are left out of the energies' size."""
    for name, value in expected(atoms).items():
        size = np.abs((value + 500) % 1000 - 500 if name == "energies" else value).max()
        np.testing.assert_allclose(results[name], value, rtol=0, atol=tolerance * size + 1e-12, err_msg=name)


def structure(seed, sides=(2, 2, 2), spacing=1.7, pbc=True):
    """A shaken, skewed grid of random elements, some of them outside the cell."""
    random = np.random.default_rng(seed)
    basis = spacing * (np.eye(3) + np.tril(random.uniform(-0.3, 0.3, (3, 3)), -1))
    points = np.array(list(itertools.product(*map(range, sides))))
    positions = (points + random.uniform(-0.2, 0.2, points.shape)) @ basis
    return Atoms(random.choice(ELEMENTS, len(points)), positions, cell=np.array(sides)[:, None] * basis, pbc=pbc)
