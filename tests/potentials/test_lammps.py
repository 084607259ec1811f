"""LAMMPS on several ranks, against ASE. `make test-lammps` sets up an environment for these."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("lammps"), reason="no LAMMPS; see `make test-lammps`"),
]
BOX = """
    units metal
    lattice diamond ${a}
    region box block 0 1 0 1 0 1
    create_box 1 box
    create_atoms 1 box
    mass 1 28
"""


def mpirun(ranks, *arguments, folder=ROOT):
    """A hang fails by the timeout. The ranks talk through shared memory only."""
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
    command = ["mpirun", *options, "-np", str(ranks), sys.executable, *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)


def gapless(folder, script, *arguments, ranks=2):
    (folder / "in.test").write_text(script)
    usual = ["--model", "7net-0", "--elements", "Si"]
    return mpirun(ranks, "-m", "gapless", "lammps", "in.test", *usual, *arguments, folder=folder)


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("check", ["dynamics", "errors", "monte_carlo", "sevennet"])
def test_ranks(check, ranks):
    done = mpirun(ranks, "-m", "mpi4py", "-m", "tests.potentials.ranks", check)
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_failure_on_one_rank_ends_all():
    done = mpirun(2, "-m", "tests.potentials.ranks", "a_crash")
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr


def test_a_script_for_another_potential_with_a_loop_and_an_include(tmp_path):
    from ase.build import bulk
    from sevenn.calculator import SevenNetCalculator

    (tmp_path / "potential.mod").write_text("pair_style tersoff\r\npair_coeff * * &\r\n Si.tersoff Si\r\n")
    script = f"""label again  # a scan of the lattice constant
        clear
        {BOX}
        include potential.mod
        replicate 2 1 1
        displace_atoms all move 0.1 0 0
        fix hold all setforce 0 0 0
        run 0
        print "energy ${{a}} $(pe) # per $(atoms)"
        next a
        jump SELF again
        print done
    """
    done = gapless(tmp_path, script, "--var", "a", "5.3", "5.6")
    found = re.findall(r"^energy (\S+) (\S+) # per 16$", done.stdout, re.MULTILINE)
    assert done.returncode == 0 and [a for a, _ in found] == ["5.3", "5.6"], done.stderr
    assert "\ndone\n" in (tmp_path / "log.lammps").read_text() and "replaces this pair_style" in done.stdout
    for a, energy in found:
        atoms = bulk("Si", a=float(a), cubic=True).repeat((2, 1, 1))
        assert float(energy) == pytest.approx(SevenNetCalculator("7net-0").get_potential_energy(atoms), rel=1e-6)


def test_scripts_take_the_turns_that_lammps_takes(tmp_path, monkeypatch):
    from lammps import lammps

    from gapless.cli.lammps_script import Script

    (tmp_path / "the other").write_text('print "not this"\nlabel l3\nprint """two\n# lines ${i}"""')
    (tmp_path / "in.test").write_text("""
        variable i loop 4
        variable say string print
        label outer
          variable j loop 3
          label inner
            if "$j > $i" then "variable j delete" "jump SELF out" elif "$j == 2" "print 'two of $i'" "print b" &
              elif $j==3 'print then' else "if '$i < 3' then 'print low' else 'print high'"
            ${say} "$i $j"  # it's a comment
          next j
          jump SELF inner
          label out
        next i
        jump SELF outer
        variable i index 3
        jump "the other" l$i
        print never
    """)
    monkeypatch.chdir(tmp_path)
    stock, ours = (lammps(cmdargs=["-screen", name, "-log", "none"]) for name in ("stock", "ours"))
    stock.file("in.test")
    for _, command in Script(ours).commands(Path("in.test")):
        ours.command(command)
    stock.close()
    ours.close()
    assert Path("ours").read_text() == Path("stock").read_text() and "high\n4 1" in Path("ours").read_text()


@pytest.mark.parametrize(
    "script, arguments, message",
    [
        (BOX + "run 0", ["--elements", "Og"], "the model has no element 'Og'"),
        (BOX + "run 0", ["--model", "none.pth"], "none.pth"),
        (BOX.replace("metal", "real") + "run 0", [], "the units are real"),
        (BOX + "create_atoms 1 single 0.001 0 0\nrun 0\nshell touch later", [], "at step 0, atoms . and . overlap"),
        (BOX + "rn 0", [], "Unknown command: rn 0"),
    ],
    ids=["element", "model", "units", "overlap", "typo"],
)
def test_bad_input_stops_every_rank_with_one_message(tmp_path, script, arguments, message):
    done = gapless(tmp_path, script, "--var", "a", "5.4", *arguments)
    assert done.returncode == 1 and "Traceback" not in done.stderr and not (tmp_path / "later").exists()
    assert len(re.findall(f"^gapless: .*{message}", done.stderr, re.MULTILINE)) == 1, done.stderr


def test_the_example_melts(tmp_path):
    done = gapless(tmp_path, (ROOT / "examples" / "melt_silicon.in").read_text(), "--var", "cells", "2")
    neighbours, moved = re.search(r"^Each atom has (\S+) neighbours, and has moved (\S+)", done.stdout, re.M).groups()
    assert float(neighbours) > 5 and float(moved) > 3


def test_the_manuals_sample(tmp_path):
    pytest.importorskip("sevenn")
    page = (ROOT / "docs" / "potentials.md").read_text()
    first, *_, last = re.findall(r"```py\n(.*?)```", page, re.S)
    done = mpirun(1, "-c", f"{first}{last}assert abs(lmp.get_thermo('pe') / 64 + 5.4) < 0.1", folder=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
