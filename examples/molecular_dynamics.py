"""Runs molecular dynamics of hot silicon with the pretrained SevenNet-0, stock and with gapless, and plots the energy.

    python examples/molecular_dynamics.py energy.png

Whole steps are timed, the neighbour list included. Needs `sevenn`, which brings ASE, and `matplotlib`.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.calculator import Calculator
from ase.md.verlet import VelocityVerlet
from matplotlib.figure import Figure
from sevenn.calculator import SevenNetCalculator

import gapless as gl

STEP_FS, KELVIN = 1.0, 1500


def simulate(start: Atoms, calculator: Calculator, steps: int) -> tuple[float, np.ndarray]:
    """The steps a second, and the total and the potential energy after each step, in meV an atom."""
    atoms, energies = start.copy(), []
    atoms.calc = calculator
    dynamics = VelocityVerlet(atoms, STEP_FS * units.fs)
    dynamics.attach(lambda: energies.append((atoms.get_total_energy(), atoms.get_potential_energy())))
    atoms.get_forces()  # compiles the kernels
    began = time.perf_counter()
    dynamics.run(steps)
    return steps / (time.perf_counter() - began), (np.array(energies) - energies[0]) * 1e3 / len(atoms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plot", type=Path, help="the image to write")
    parser.add_argument("--cells", type=int, default=3, help="along each side; a cell has 8 atoms")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--stock-steps", type=int, default=20)
    arguments = parser.parse_args()

    atoms = bulk("Si", cubic=True).repeat(arguments.cells)
    spread = np.sqrt(atoms.get_masses()[:, None] * units.kB * KELVIN)
    atoms.set_momenta(spread * np.random.default_rng(0).standard_normal((len(atoms), 3)))
    calculator = SevenNetCalculator("7net-0", device="cpu")
    slow, stock = simulate(atoms, calculator, arguments.stock_steps)
    fast, energies = simulate(atoms, gl.md.Calculator(calculator.model), arguments.steps)
    print(f"{len(atoms)} atoms: {slow:.2f} steps a second stock, {fast:.2f} with gapless ({fast / slow:.1f}x)")
    total, potential = np.ptp(energies, axis=0)
    print(f"the total energy stays within {total:.3f} meV an atom, while the potential energy moves by {potential:.0f}")

    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, column, name in zip(figure.subplots(1, 2), (0, 1), ("total", "potential"), strict=True):
        axes.plot(STEP_FS * np.arange(len(energies)), energies[:, column], label="gapless")
        axes.plot(STEP_FS * np.arange(len(stock)), stock[:, column], ".", label="stock")
        axes.set(xlabel="time, fs", ylabel=f"{name} energy, meV an atom")
        axes.legend()
    figure.savefig(arguments.plot, dpi=100)


if __name__ == "__main__":
    main()
