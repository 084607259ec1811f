"""Frozen potentials through ASE and LAMMPS. `make bench-potentials` runs each case in an environment that has it."""

import copy
import functools
import itertools
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gapless as gl

from ..harness import OURS, Case, Contender, Context, Target, speedup

_WORKERS = [sys.executable, str(Path(__file__).parents[1] / "potential_workers.py")]
_FROZEN, _PEER = "gl.freeze, in the package's calculator", "symmetrix-xl"
Calculate = Callable[[Any], list[np.ndarray]]  # from a structure to its forces and stress


def _through_ase(calculator: Any, threads: int) -> Calculate:
    def calculate(atoms: Any) -> list[np.ndarray]:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        atoms.calc = calculator
        found = [atoms.get_forces(), atoms.get_stress()]
        torch.set_num_threads(before)
        return found

    return calculate


def _steps(
    cells: int, calculators: dict[str, Callable[[], Calculate]], targets: list[Target], stock: Callable[[], Calculate]
) -> Case:
    """Each call gets the next of a few nearby structures, so no calculator can answer from its cache."""
    from ..potential_workers import silicon

    frames = [silicon((cells,) * 3) for _ in range(3)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.01, seed=1 + seed)
    expected = stock()(frames[0].copy())[0]

    def contender(make: Callable[[], Calculate]) -> Contender:
        calculate, turns = make(), itertools.cycle(frames)
        return Contender(
            lambda: calculate(next(turns).copy()),
            lambda found: map(torch.tensor, found),
            quality=lambda found: float(np.abs(found[0] - expected).max() / np.abs(expected).max()),
        )

    error = Target("largest error of a force, over stock's largest force", lambda r: r[OURS].quality, 1e-4, True)
    contenders = {name: partial(contender, make) for name, make in calculators.items()}
    note = f"Energy, forces and stress of {len(frames[0])} silicon atoms. No kept neighbour list is made anew."
    return Case(note, contenders, [*targets, error], rounds=5, counts_memory=False)


def _medium_mace() -> Any:
    from mace import modules

    from e3nn import o3  # isort: skip  # e3nn 0.4 reads its constants only once mace is imported

    blocks = modules.interaction_classes
    return modules.ScaleShiftMACE(
        r_max=6.0, num_bessel=10, num_polynomial_cutoff=5, max_ell=3, num_interactions=2, correlation=3,
        interaction_cls_first=blocks["RealAgnosticInteractionBlock"],
        interaction_cls=blocks["RealAgnosticResidualInteractionBlock"],
        hidden_irreps=o3.Irreps("128x0e+128x1o"), MLP_irreps=o3.Irreps("16x0e"), gate=torch.nn.functional.silu,
        num_elements=3, atomic_numbers=[6, 8, 14], atomic_energies=np.zeros(3), avg_num_neighbors=46.0,
        atomic_inter_scale=1.0, atomic_inter_shift=0.0,
    )  # fmt: skip


def _symmetrix(model: Any, threads: int) -> Calculate:
    from symmetrix.extract_mace_data import extract_mace_data

    folder = tempfile.TemporaryDirectory()
    torch.save(model, saved := Path(folder.name, "mace.model"))
    saved.with_suffix(".json").write_text(json.dumps(extract_mace_data(saved, species=[14])))
    reading, writing = os.pipe()
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "OMP_PROC_BIND": "spread", "OMP_PLACES": "threads"}
    command = [*_WORKERS, "symmetrix", str(saved.with_suffix(".json")), str(writing)]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[writing], env=environment)
    os.close(writing)
    answers = os.fdopen(reading, "rb")

    def calculate(atoms: Any, _kept: object = folder) -> list[np.ndarray]:
        pickle.dump(atoms, worker.stdin)
        worker.stdin.flush()
        return pickle.load(answers)

    return calculate


def mace(context: Context, cells: int, threads: int) -> Case:
    model = _medium_mace()

    def own(change: Callable[[Any], Any]) -> Calculate:
        from mace.calculators import MACECalculator

        changed = change(copy.deepcopy(model))
        return _through_ase(MACECalculator(models=[changed], device="cpu", default_dtype="float32"), threads)

    calculators = {
        "gl.accelerate": partial(own, gl.accelerate),
        _PEER: partial(_symmetrix, model, threads),
        _FROZEN: partial(own, gl.freeze),
        OURS: lambda: _through_ase(gl.md.Calculator(model), threads),
    }
    return _steps(cells, calculators, [speedup(_PEER, 1.5)], partial(own, lambda model: model))


def _sevennet_calculator(change: Callable[[Any], Any] = lambda model: model) -> Any:
    from sevenn.calculator import SevenNetCalculator

    calculator = SevenNetCalculator("7net-0", device="cpu")
    calculator.model = change(calculator.model)
    return calculator


def sevennet(context: Context, threads: int) -> Case:
    calculators = {
        "gl.accelerate": lambda: _through_ase(_sevennet_calculator(gl.accelerate), threads),
        _FROZEN: lambda: _through_ase(_sevennet_calculator(gl.freeze), threads),
        OURS: lambda: _through_ase(gl.md.Calculator(_sevennet_calculator().model), threads),
    }
    return _steps(5, calculators, [speedup("gl.accelerate", 2)], lambda: _through_ase(_sevennet_calculator(), threads))


def _measured_once(note: str, measure: Callable[[], dict[str, float]], goals: dict[str, tuple[float, bool]]) -> Case:
    """For figures that are not the time of a call. `goals` has each one's goal, and whether that is an upper limit."""
    figures = functools.cache(measure)
    targets = [Target(name, lambda _, name=name: figures()[name], *goal) for name, goal in goals.items()]
    return Case(note, {OURS: partial(Contender, figures)}, targets, rounds=2, budget=0, counts_memory=False)


def _work(*command: str, **environment: str) -> dict[str, float]:
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def memory(context: Context) -> Case:
    _sevennet_calculator()

    def measure() -> dict[str, float]:
        small, middle, large = (_work(*_WORKERS, "memory", "25", "25", height) for height in ("2", "6", "10"))
        slopes = [(b["GiB"] - a["GiB"]) / (b["atoms"] - a["atoms"]) for a, b in ((small, middle), (middle, large))]
        return {"GiB for 50,000": large["GiB"], "KiB an atom": slopes[1] * 2**20, "growth": slopes[1] / slopes[0]}

    note = "The whole process's peak, with 10,000, 30,000 and 50,000 atoms. Growth is the second slope over the first."
    return _measured_once(
        note, measure, {"GiB for 50,000": (12, True), "KiB an atom": (250, True), "growth": (1.1, True)}
    )


def drift(context: Context) -> Case:
    from ase import units
    from ase.md.verlet import VelocityVerlet

    from ..potential_workers import silicon

    def spread(calculator: Any) -> float:
        atoms, energies = silicon((2, 2, 1)), []
        scale = np.sqrt(atoms.get_masses()[:, None] * units.kB * 1500)
        atoms.set_momenta(scale * np.random.default_rng(0).standard_normal((len(atoms), 3)))
        atoms.calc = calculator
        dynamics = VelocityVerlet(atoms, units.fs)
        dynamics.attach(lambda: energies.append(atoms.get_total_energy() / len(atoms)))
        dynamics.run(1000)
        return 1e6 * abs(float(np.polyfit(np.linspace(0, 1, len(energies)), energies, 1)[0]))

    def measure() -> dict[str, float]:
        ours, theirs = spread(gl.md.Calculator(stock.model)), spread(stock)
        return {"µeV an atom": ours, "over stock's": ours / theirs}

    stock, note = _sevennet_calculator(), "The total energy's trend over 1,000 steps of 1 fs, for 32 atoms at 1,500 K."
    return _measured_once(note, measure, {"µeV an atom": (100, True), "over stock's": (1.05, True)})


def ranks(context: Context) -> Case:
    import lammps  # noqa: F401

    def run(count: int) -> dict[str, float]:
        command = ["mpirun", "--allow-run-as-root", "-np", str(count), *_WORKERS, "ranks", "12"]
        return _work(*command, OMP_NUM_THREADS="1")

    def measure() -> dict[str, float]:
        rounds = [(run(1), run(2)) for _ in range(3)]
        one, two = (statistics.median(each["seconds"] for each in side) for side in zip(*rounds, strict=True))
        return {"2 ranks over 1": one / two, "seconds on 1": one, "MB that a rank sends": rounds[0][1]["bytes"] / 1e6}

    goals = {"2 ranks over 1": (1.7, False), "seconds on 1": (2, True), "MB that a rank sends": (50, True)}
    return _measured_once("A step of SevenNet-0 on 4,000 atoms, with a thread for each rank.", measure, goals)


CASES = {
    **{
        f"MACE, {8 * cells**3} atoms, {threads} threads": partial(mace, cells=cells, threads=threads)
        for cells in (3, 5)
        for threads in (1, 2)
    },
    **{f"SevenNet-0, 1000 atoms, {threads} threads": partial(sevennet, threads=threads) for threads in (1, 2)},
    "SevenNet-0, memory": memory,
    "SevenNet-0, energy drift": drift,
    "SevenNet-0, LAMMPS": ranks,
}
