"""The potentials' kernels, tables and ASE calculator, on a small model against e3nn and autograd."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.constraints import FixAtoms
from ase.optimize import FIRE, LBFGS
from hypothesis import given, settings
from hypothesis import strategies as st

import gapless as gl
from gapless.kernels.potential.radial import BATCH
from gapless.md import calculator as calculator_module
from gapless.potential import layers, tables
from gapless.potential.errors import Unsupported
from gapless.potential.features import Features
from gapless.potential.graph import Graph
from gapless.potential.network import Network
from tests.potentials import small
from tests.potentials.small import assert_right, structure


def results(atoms, dtype=torch.float64):
    return gl.md.Calculator(small.network(dtype)).calculate_all([atoms])[0]


@settings(max_examples=12)
@given(st.integers(0, 99), st.tuples(*[st.integers(1, 3)] * 3), st.tuples(*[st.booleans()] * 3))
def test_any_cell_matches_autograd(seed, sides, pbc):
    atoms = structure(seed, sides, pbc=pbc)
    assert_right(results(atoms), atoms)


@pytest.mark.parametrize("count", [1, 5])
def test_fp32_with_more_neighbours_than_a_batch_on_any_threads(count, threads):
    threads(count)
    atoms = structure(0, (4, 4, 3), spacing=1.1)
    assert 4 / 3 * np.pi * small.CUTOFF**3 * len(atoms) / atoms.cell.volume > BATCH
    first, second = results(atoms, torch.float32), results(atoms, torch.float32)
    assert_right(first, atoms, 2e-5)
    assert np.array_equal(first["forces"], second["forces"])


def test_lone_atoms_and_none():
    lone = Atoms("CSi", [(0, 0, 0), (9, 0, 0)])
    found, empty = gl.md.Calculator(small.network()).calculate_all([lone, Atoms()])
    assert_right(found, lone)
    assert "stress" not in found and empty["energy"] == 0 == results(Atoms())["energy"]


@pytest.mark.long
@pytest.mark.parametrize("name", layers.ACTIVATIONS)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 2e-5), (torch.float64, 1e-7)])
def test_activations(name, dtype, tolerance):
    def activation(x):
        return 1.5 * layers.ACTIVATIONS[name](x)

    def ramp(lengths, *_):
        return 8 * lengths - 12

    x = layers.activated(layers.summed_over_edges(layers.Radial(ramp, lambda *_: 3)), activation)
    network = Network(layers.Potential(["H"], [], 3.0, lambda v: v, [1], x, {}), dtype)
    lengths = torch.linspace(0.2, 2.9, 40, dtype=torch.float64, requires_grad=True)
    graph = Graph(np.zeros(41, int), np.arange(40), np.full(40, 40), 1)
    found = network.finish(network.start(graph, np.pad(lengths.detach().numpy()[:, None], [(0, 0), (0, 2)])))
    energies = activation(ramp(lengths))
    (slopes,) = torch.autograd.grad(energies.sum(), lengths)
    for ours, theirs in ((found.energies[:40], energies.detach()), (found.forces[:40, 0], slopes)):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * float(theirs.abs().max()))


def test_an_unknown_activation_or_a_rough_radial_network_is_refused():
    with pytest.raises(Unsupported, match="an activation is none of silu"):
        layers.activated(Features.constant("0e", lambda _: torch.ones(1)), torch.nn.functional.gelu)
    kinked = layers.Radial(lambda lengths, *_: (lengths - 2**0.5).relu(), lambda *_: 3.0)
    with pytest.raises(Unsupported, match="not smooth enough"):
        tables.Tables(kinked, 3.0, {0: 0}, {0: 0}, torch.float32).of([(0, 0)])
    at_the_seam = kinked._replace(seam=lambda *_: 2**0.5)
    first, second = tables.Tables(at_the_seam, 3.0, {0: 0}, {0: 0}, torch.float32).of([(0, 0), (0, 1)])
    assert first is second and len(first.data) < 100


def test_tables_that_were_dropped_come_back(monkeypatch):
    monkeypatch.setattr(tables, "_KEPT", 0)
    calculator = gl.md.Calculator(small.new_network())
    for symbol in ("H", "Si", "H"):
        atoms = structure(1)
        atoms.symbols[:] = symbol
        assert_right(calculator.calculate_all([atoms])[0], atoms)
    assert [len(each._tables._tables) for each in calculator._network._convolvers] == [1, 1, 1]


def test_the_list_is_kept_until_an_atom_or_the_cell_has_moved_too_far(monkeypatch):
    graphs = []
    monkeypatch.setattr(calculator_module, "Graph", lambda *args: graphs.append(Graph(*args)) or graphs[-1])
    atoms = structure(2, (3, 2, 2))
    atoms.calc = gl.md.Calculator(small.network(), skin=0.4)
    for step in range(24):
        atoms.rattle(0.02, seed=step)
        atoms.set_cell(atoms.cell * 0.99, scale_atoms=step % 4 > 0)
        if step == 9:
            atoms.wrap()
            atoms.symbols[0] = "H"
        if step == 15:
            atoms.pbc[1] = False
        atoms.get_forces()
        assert_right(atoms.calc.results, atoms)
    assert 3 < len(graphs) < 12


def test_a_batch_gives_each_structure_alone_in_any_mode_and_thread():
    structures = [structure(n, (1 + n, 2, 1), pbc=n % 2) for n in range(4)]

    def run(network):
        with torch.inference_mode(), torch.autocast("cpu"):
            return gl.md.Calculator(network).calculate_all(structures)

    with ThreadPoolExecutor(3) as pool:
        for batch in pool.map(run, [small.new_network()] * 3):
            for found, atoms in zip(batch, structures, strict=True):
                assert_right(found, atoms)


@pytest.mark.parametrize("optimiser", [FIRE, LBFGS])
def test_relaxing_together_takes_each_structure_where_ase_does(optimiser):
    structures = [structure(n, (1 + n, 2, 1), spacing=2.2) for n in range(3)]
    structures[2].set_constraint(FixAtoms([0]))
    alone, converged = [atoms.copy() for atoms in structures], []
    for atoms in alone:
        atoms.calc = gl.md.Calculator(small.network())
        converged.append(optimiser(atoms, logfile=None).run(0.02, 12))
    assert gl.md.Calculator(small.network()).relax(structures, 0.02, 12, optimiser=optimiser) == converged
    for ours, theirs in zip(structures, alone, strict=True):
        np.testing.assert_allclose(ours.positions, theirs.positions, atol=1e-8)
        assert ours.get_potential_energy() == pytest.approx(theirs.get_potential_energy(), abs=1e-8)


def changed(change):
    atoms = structure(3)
    change(atoms)
    return atoms


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda atoms: atoms.symbols.__setitem__(2, "Xe"), "has no element 'Xe'. It has H C Si"),
        (lambda atoms: atoms.append(atoms[5]), "in structure 1, atoms 5 and 8 overlap"),
        (lambda atoms: atoms.positions.__setitem__(1, atoms.positions[0] + atoms.cell[0]), "atoms 0 and 1 overlap"),
        (lambda atoms: atoms.positions.__setitem__(1, np.nan), "not finite"),
        (lambda atoms: atoms.set_cell([3, 3, 0]), "the cell is flat"),
        (lambda atoms: atoms.set_cell([1e-3] * 3), "so thin"),
    ],
)
def test_bad_structures(change, message):
    calculator = gl.md.Calculator(small.network())
    calculator.calculate_all([structure(3)] * 2)
    with pytest.raises(ValueError, match=message):
        calculator.calculate_all([structure(3), changed(change)])
    assert_right(calculator.calculate_all([structure(3)])[0], structure(3))


def test_atoms_that_meet_while_the_list_is_kept():
    pair, calculator = Atoms("H2", [(0, 0, 0), (0.2, 0, 0)]), gl.md.Calculator(small.network())
    calculator.calculate_all([structure(0), pair])
    pair.positions[1, 0] = 0.01
    with pytest.raises(ValueError, match=r"in structure 1, atoms 0 and 1 overlap: they are 0\.01 apart"):
        calculator.calculate_all([structure(0), pair])


def test_bad_arguments():
    with pytest.raises(TypeError, match="needs a SevenNet, MACE or NequIP model, not a Linear"):
        gl.md.Calculator(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="no head 'pbe'"):
        gl.md.Calculator(small.network(), head="pbe")
    for receiver, sender in ((2, 0), (0, 2), (-1, 0), (0, -1)):
        with pytest.raises(IndexError, match="among the 2 atoms"):
            Graph(np.zeros(2, int), np.array([receiver]), np.array([sender]), 1)
