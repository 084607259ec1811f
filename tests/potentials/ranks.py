"""What each rank runs for test_lammps.py: `mpirun -np N python -m tests.potentials.ranks CHECK`."""

import sys

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.lammps import Prism
from lammps import lammps

import gapless as gl
from tests.potentials import small

BAR = 1.6021765e6  # for each eV/Å³, as LAMMPS has it
PRESSURES = ("pxx", "pyy", "pzz", "pyz", "pxz", "pxy")


def started(atoms, model, elements, *before):
    """LAMMPS with these atoms. Their cell must be lower triangular."""
    lmp, (a, b, c) = lammps(cmdargs=["-screen", "none", "-log", "none"]), atoms.cell.array.tolist()
    boundary = " ".join("p" if periodic else "f" for periodic in atoms.pbc)
    box = f"region box prism 0 {a[0]} 0 {b[1]} 0 {c[2]} {b[0]} {c[0]} {c[1]}"
    lmp.commands_list(["units metal", "atom_modify map yes", f"boundary {boundary}", *before, box])
    lmp.commands_list([f"create_box {len(elements)} box", "mass * 5000"])  # or the random model would collapse
    types = [elements.index(name) + 1 for name in atoms.symbols]
    lmp.create_atoms(len(atoms), list(range(1, len(atoms) + 1)), types, atoms.get_positions(wrap=True).ravel().tolist())
    assert lmp.get_natoms() == len(atoms)
    if model:
        gl.md.attach(lmp, model, elements)
    lmp.commands_string("""
        compute virial all pressure NULL virial
        compute energies all pe/atom
        compute stresses all stress/atom NULL virial
        compute sums all reduce sum c_energies c_stresses[*]
        thermo_style custom step pe etotal vol c_virial[*] c_sums[*]
    """)
    return lmp


def gathered(lmp, name):
    return np.array(lmp.gather_atoms(name, 1, 3)).reshape(-1, 3)


def assert_same_state(lmp, atoms, oracle, tolerance):
    """`oracle` gives ASE's results for the positions and the box that LAMMPS has now."""
    low, high, xy, yz, xz, *_ = lmp.extract_box()
    atoms, (x, y, z) = atoms.copy(), np.subtract(high, low)
    atoms.cell, atoms.positions = [(x, 0, 0), (xy, y, 0), (xz, yz, z)], gathered(lmp, "x")
    expected, row = oracle(atoms), lmp.last_thermo()
    energy, stress, forces = expected["energies"].sum(), expected["stress"], expected["forces"]
    assert row["PotEng"] == pytest.approx(energy, rel=tolerance / 100) == row["c_sums[1]"]
    np.testing.assert_allclose(gathered(lmp, "f"), forces, rtol=0, atol=tolerance * np.abs(forces).max())
    order = (1, 2, 3, 6, 5, 4)  # from LAMMPS's to ASE's
    total = [-row[f"c_virial[{n}]"] / BAR for n in order]
    by_atoms = [row[f"c_sums[{n + 1}]"] / BAR / atoms.cell.volume for n in order]
    np.testing.assert_allclose([total, by_atoms], [stress, stress], rtol=0, atol=tolerance * np.abs(stress).max())


def in_a_corner(atoms):
    """Most ranks then have no atom, and some no ghost."""
    atoms.cell, atoms.pbc = [40, 30, 30], [False, True, False]
    atoms.translate([5, -1, 3])
    return atoms


def slab(atoms):
    atoms.pbc[2] = False
    atoms.cell[2, 2] += 3
    atoms.translate([0, 0, 1.5])
    return atoms


def boxes():
    narrow, wide = small.structure(0, (2, 1, 3)), small.structure(1, (8, 5, 4))
    return [narrow, wide, slab(small.structure(2, (4, 4, 3))), in_a_corner(small.structure(3, (3, 2, 2)))]


def check_dynamics():
    """Atoms cross between ranks, the box changes, and LAMMPS makes new lists."""
    for atoms in boxes():
        lmp = started(atoms, small.network(), small.ELEMENTS, "neighbor 0.3 bin")
        lmp.commands_list(["fix walls all wall/reflect zlo EDGE zhi EDGE"] * (not atoms.pbc[2]))
        ensembles = ["nve", "nvt temp 2e5 2e5 0.1", *["npt temp 2e5 2e5 0.1 tri 0 0 1"] * int(atoms.pbc.all())]
        runs = [[f"fix 1 all {ensemble}", "run 25", "unfix 1"] for ensemble in ensembles]
        for commands in (["run 0", "velocity all create 2e5 1"], *runs, ["minimize 0 0 2 20"]):
            before = lmp.last_thermo()
            lmp.commands_list(commands)
            assert_same_state(lmp, atoms, small.expected, 1e-6)
        assert lmp.last_thermo()["PotEng"] < before["PotEng"]


def check_monte_carlo():
    """Moves change atoms and their types within one step. Insertions that saw no energy would give mu = 0."""
    atoms = small.structure(1, (4, 4, 4))
    lmp = started(atoms, small.network(), small.ELEMENTS)
    lmp.commands_list(["fix 1 all atom/swap 1 5 1 3000 types 1 2", "fix 2 all widom 1 3 2 7 3e6", "run 2"])
    assert lmp.extract_fix("1", 0, 1, 1) > 0 and lmp.extract_fix("2", 0, 1, 0) < -500
    atoms.symbols = [small.ELEMENTS[number - 1] for number in lmp.gather_atoms("type", 0, 1)]
    assert_same_state(lmp, atoms, small.expected, 1e-6)


def check_sevennet():
    from sevenn.calculator import SevenNetCalculator

    stock = SevenNetCalculator("7net-0", device="cpu")
    model, crystal = gl.freeze(stock.model), bulk("SiC", "zincblende", 4.4).repeat((3, 2, 2))
    crystal.rattle(0.1, seed=0)
    prism = Prism(crystal.cell.array)
    crystal = Atoms(crystal.symbols, prism.vector_to_lammps(crystal.positions), cell=prism.cell, pbc=True)

    def oracle(atoms):
        stock.calculate(atoms)
        return stock.results

    for atoms in (crystal, in_a_corner(crystal.copy())):
        lmp = started(atoms, model, ["Si", "C"])
        lmp.commands_list(["velocity all create 900 1", "fix 1 all nve", "run 3"])
        assert_same_state(lmp, atoms, oracle, 1e-4)


def check_errors():
    """Each is raised on every rank, and LAMMPS goes on afterwards."""
    atoms, network = in_a_corner(small.structure(0)), small.network()
    lmp = started(atoms, None, small.ELEMENTS)
    for elements, message in ((["H", "C", "Xe"], "no element 'Xe'"), (["H"], "3 atom types"), ("HCN", "a list")):
        with pytest.raises(ValueError, match=message):
            gl.md.attach(lmp, network, elements)
    lmp.command("fix hold all setforce 0 0 0")
    with pytest.raises(ValueError, match="fix hold is defined already"):
        gl.md.attach(lmp, network, small.ELEMENTS)
    with pytest.raises(ValueError, match="the units are real"):
        started(atoms, network, small.ELEMENTS, "units real")
    with pytest.raises(ValueError, match="no box yet"):
        gl.md.attach(lammps(cmdargs=["-screen", "none", "-log", "none"]), network, ["H"])

    lmp = started(atoms, network, small.ELEMENTS)
    lmp.commands_list(
        ["fix 1 all nve", "set atom 3 x 20 y 9 z 9 vx 100", "set atom 7 x 20.5 y 9 z 9", "timestep 0.005"]
    )
    with pytest.raises(ValueError, match=r"at step 1, atoms (3 and 7|7 and 3) overlap"):
        lmp.command("run 100")
    lmp.commands_list(["set atom 3 x 25 vx 0", "timestep 0.0001", "run 4"])
    assert lmp.get_thermo("step") == 5
    assert_same_state(lmp, atoms, small.expected, 1e-6)

    if 0 <= lmp.map_atom(7) < lmp.extract_setting("nlocal"):
        lmp.numpy.extract_atom("v")[lmp.map_atom(7), 1] = np.nan
    with pytest.raises(ValueError, match="at step 6, the position of atom 7 is not finite"):
        lmp.command("run 9")

    for commands, message in (
        (["pair_style lj/cut 2", "pair_coeff * * 0 1"], "`pair_style lj/cut` has replaced"),
        (["run_style respa 2 2"], "run_style verlet"),
    ):
        with pytest.raises(ValueError, match=message):
            started(atoms, network, small.ELEMENTS).commands_list([*commands, "run 1"])


def check_a_crash():
    """One rank alone fails, in the middle of a step."""
    lmp = started(small.structure(1, (4, 4, 4)), small.network(), small.ELEMENTS)
    if lmp.extract_setting("world_rank") == 1:
        small.network().finish = lambda *_: 1 / 0
    lmp.command("run 1")


if __name__ == "__main__":
    globals()[f"check_{sys.argv[1]}"]()
