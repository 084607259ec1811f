"""An ASE calculator, for one structure or for many at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators import calculator
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import chemical_symbols
from ase.filters import FrechetCellFilter
from ase.optimize import FIRE
from ase.stress import full_3x3_to_voigt_6_stress

from ..potential.errors import BadEdge
from ..potential.graph import Graph
from ..potential.network import Result
from .model import head_of, kinds_of, network_of
from .neighbours import NeighbourList


class Calculator(calculator.Calculator):
    """Gives ASE a model's energy, forces and stress, and keeps its neighbour list between steps.

    Args:
        model: a SevenNet, MACE or NequIP module, frozen or not, in eV and Å. Later changes to its weights are not seen.
        head: for a model with several, the name of a MACE head or of a SevenNet modal.
        skin: how far past the cutoff the list reaches, in Å. It changes the speed, and never the results.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress"]  # noqa: RUF012

    def __init__(self, model: Any, head: str | None = None, skin: float = 0.5) -> None:
        if not 0 <= skin < np.inf:
            raise ValueError(f"skin must be a length of 0 or more, not {skin}.")
        super().__init__()
        self._network = network_of(model)
        self._head, self._skin = head_of(self._network, head), skin
        self._lists: list[NeighbourList] = []
        self._last: tuple[list[NeighbourList], np.ndarray, Graph] | None = None

    def calculate(
        self, atoms: Atoms | None = None, properties: Any = None, system_changes: Any = calculator.all_changes
    ) -> None:
        super().calculate(atoms)
        self.results = {}
        (self.results,) = self.calculate_all([self.atoms])

    def calculate_all(self, structures: Sequence[Atoms]) -> list[dict[str, Any]]:
        """Each structure's results, from one pass over all. A structure whose cell has no volume has no stress."""
        if not structures:
            return []
        starts = np.cumsum([0, *map(len, structures)])
        graph = self._graph(structures, starts)
        vectors = np.concatenate([each.vectors(atoms) for each, atoms in zip(self._lists, structures, strict=True)])
        try:
            result = self._network.finish(self._network.start(graph, vectors.take(graph.edge_order, 0)))
        except BadEdge as error:
            number = int(np.searchsorted(starts, error.receiver, "right")) - 1
            message = error.describe(error.receiver - starts[number], error.sender - starts[number])
            raise ValueError(_located(message, number, structures)) from None
        if not (np.isfinite(result.energies).all() and np.isfinite(result.forces).all()):
            raise ValueError("the model's energy or forces are not finite. Check its weights, and for close atoms.")
        return [_results_of(atoms, result, slice(*starts[n : n + 2])) for n, atoms in enumerate(structures)]

    def relax(
        self,
        structures: Sequence[Atoms],
        fmax: float = 0.05,
        steps: int = 500,
        cell: bool = False,
        optimiser: Any = FIRE,
    ) -> list[bool]:
        """Relaxes structures in place, side by side, and says which have converged. Each keeps its last results.

        Args:
            structures: of any sizes, with any of ASE's constraints.
            fmax: the largest force that may remain, in eV/Å.
            steps: at most, for each structure.
            cell: whether the cells relax too.
            optimiser: one of ASE's classes that needs one evaluation a step, such as `FIRE`, `BFGS` or `LBFGS`.
        """
        moving = [FrechetCellFilter(atoms) if cell else atoms for atoms in structures]
        optimisers: dict[int, Any] = {}
        active = list(range(len(structures)))
        for step in range(steps + 1):
            for n, results in zip(active, self.calculate_all([structures[n] for n in active]), strict=True):
                structures[n].calc = SinglePointCalculator(structures[n], **results)
            active = [n for n in active if np.linalg.norm(moving[n].get_forces(), axis=1).max(initial=0) >= fmax]
            if not active or step == steps:
                break
            for n in active:
                if n not in optimisers:
                    optimisers[n] = optimiser(moving[n], logfile=None)
                optimisers[n].step()
        return [n not in active for n in range(len(structures))]

    def _graph(self, structures: Sequence[Atoms], starts: np.ndarray) -> Graph:
        lists = []
        for n, atoms in enumerate(structures):
            try:
                is_kept = n < len(self._lists) and self._lists[n].serves(atoms)
                lists.append(self._lists[n] if is_kept else NeighbourList(atoms, self._network.cutoff, self._skin))
            except ValueError as error:
                raise ValueError(_located(str(error), n, structures)) from None
        self._lists, numbers = lists, np.concatenate([atoms.numbers for atoms in structures])
        if self._last is None or self._last[0] != lists or not np.array_equal(self._last[1], numbers):
            present, places = np.unique(numbers, return_inverse=True)
            kinds = kinds_of(self._network, [chemical_symbols[number] for number in present], self._head)[places]
            receivers = np.concatenate([each.receivers + start for each, start in zip(lists, starts, strict=False)])
            senders = np.concatenate([each.senders + start for each, start in zip(lists, starts, strict=False)])
            self._last = lists, numbers, Graph(kinds, receivers, senders, len(self._network.elements))
        return self._last[2]


def _located(message: str, number: int, structures: Sequence[Atoms]) -> str:
    return message if len(structures) == 1 else f"in structure {number}, {message}"


def _results_of(atoms: Atoms, result: Result, own: slice) -> dict[str, Any]:
    energy = float(result.energies[own].sum())
    found = {"energy": energy, "free_energy": energy, "energies": result.energies[own], "forces": result.forces[own]}
    if atoms.cell.volume > 0:
        found["stress"] = full_3x3_to_voigt_6_stress(result.strain_grads[own].sum(0) / atoms.cell.volume)
    return found
