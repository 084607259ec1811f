"""What benchmarks/suites/potentials.py runs in processes of their own: `python potential_workers.py NAME ARGUMENTS`."""

import json
import pickle
import re
import sys
import time
from pathlib import Path

from ase import Atoms
from ase.build import bulk


def silicon(cells: tuple[int, ...]) -> Atoms:
    atoms = bulk("Si", cubic=True).repeat(cells)
    atoms.rattle(0.1, seed=0)
    return atoms


def symmetrix(model: str, answers: str) -> None:
    """It has an OpenMP runtime of its own, so torch is not imported. Structures come on stdin."""
    from symmetrix import Symmetrix

    calculator = Symmetrix(model, execution_profile="speed")
    with open(int(answers), "wb") as file:
        while sys.stdin.buffer.peek(1):
            atoms = pickle.load(sys.stdin.buffer)
            atoms.calc = calculator
            pickle.dump([atoms.get_forces(), atoms.get_stress()], file)
            file.flush()


def memory(*cells: str) -> None:
    import gapless as gl

    atoms = silicon(tuple(map(int, cells)))
    atoms.calc = gl.md.Calculator(_sevennet())
    for _ in range(2):
        atoms.rattle(0.01)
        atoms.get_forces()
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())  # `ru_maxrss` would be the parent's
    print(json.dumps({"atoms": len(atoms), "GiB": int(peak[1]) / 2**20}))


def ranks(steps: str) -> None:
    """Hot silicon in LAMMPS. The time includes new neighbour lists."""
    from lammps import lammps

    import gapless as gl

    lmp = lammps(cmdargs=["-screen", "none", "-log", "none"])
    lmp.commands_list(["units metal", "lattice diamond 5.43", "region box block 0 10 0 10 0 5", "create_box 1 box"])
    lmp.commands_list(["create_atoms 1 box", "mass 1 28.085", "neighbor 1.0 bin", "timestep 0.002"])
    gl.md.attach(lmp, _sevennet(), ["Si"])
    lmp.commands_list(["velocity all create 2000 1 loop geom", "fix 1 all nve", "run 3"])
    start = time.perf_counter()
    lmp.command(f"run {steps} pre no post no")
    seconds = (time.perf_counter() - start) / int(steps)
    field = lmp.callback["gapless"]["caller"]
    if field.exchange:
        field.exchange.sent_bytes = 0
    lmp.command("run 1 pre no post no")
    if lmp.extract_setting("world_rank") == 0:
        print(json.dumps({"seconds": seconds, "bytes": field.exchange.sent_bytes if field.exchange else 0}))


def _sevennet() -> object:
    from sevenn.calculator import SevenNetCalculator

    return SevenNetCalculator("7net-0", device="cpu").model


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
