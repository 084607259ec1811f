"""What LAMMPS calls in each step, on every rank."""

import sys
import traceback
from typing import Any

import numpy as np

from ..potential.errors import BadEdge, Unsupported
from ..potential.network import Network, Result
from .domain import Domain, Listing, per_atom
from .ghosts import Exchange

FIX = "gapless"
_VOIGT = [0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]  # in LAMMPS's order


class Stopped(ValueError):
    """Every rank has this error."""


class ForceField:
    """An error can't pass through LAMMPS, so it ends the run and waits in `error`."""

    def __init__(self, lmp: Any, network: Network, kind_of_type: np.ndarray) -> None:
        self._lmp, self._network, self._kind_of_type = lmp, network, kind_of_type
        self._comm = communicator(lmp)
        self._listing: Listing | None = None
        self.exchange: Exchange | None = None
        self.error: BaseException | None = None

    def step(self, step: int, atoms: int, tags: Any, positions: Any, forces: np.ndarray | None) -> None:
        found = None
        try:
            found = None if self.error else self._compute(step)
        except BaseException as error:
            if self._comm and not isinstance(error, Stopped):  # the other ranks would wait for this one
                traceback.print_exc()
                sys.stderr.flush()
                self._comm.Abort(1)
            self.error = error
        if self.error:
            self._lmp.force_timeout()
        if atoms and forces is not None:
            forces[:] = 0 if found is None else found

    def _compute(self, step: int) -> np.ndarray:
        lmp, network = self._lmp, self._network
        positions = per_atom(lmp, "x", 3)
        self._stop_all(step, _wrong_setting(lmp) or _not_finite(lmp, positions))
        self._follow_list()
        problem = None
        try:
            run = network.start(self._domain.graph, self._domain.vectors(positions))
        except BadEdge as error:
            problem = error.describe(*self._domain.tags[[error.receiver, error.sender]])
        except Unsupported as error:
            problem = f"the model can't run these elements: {error}"
        self._stop_all(step, problem)
        result = network.finish(run, self.exchange)
        self._report(step, result)
        return result.forces

    def _follow_list(self) -> None:
        listing = Listing.of(self._lmp)
        is_new = listing != self._listing
        if is_new:
            self._listing, self._domain = listing, Domain(listing, self._kind_of_type, len(self._network.elements))
        if self._comm and self._summed([is_new])[0]:
            tags, atoms = self._domain.tags, listing.atoms
            self.exchange = Exchange(self._comm, tags[:atoms], self._domain.graph.row_of_node[:atoms], tags[atoms:])

    def _report(self, step: int, result: Result) -> None:
        virials = np.ascontiguousarray(-(result.strain_grads + result.strain_grads.swapaxes(1, 2))[:, *_VOIGT] / 2)
        energy, *virial, _ = totals = self._summed([result.energies.sum(), *virials.sum(0), result.forces.sum()])
        if not np.isfinite(totals).all():
            raise Stopped(f"at step {step}, the model's energy or forces are not finite. Check for close atoms.")
        self._lmp.fix_external_set_energy_global(FIX, energy)
        self._lmp.fix_external_set_virial_global(FIX, virial)
        if len(virials):
            self._lmp.numpy.fix_external_set_energy_peratom(FIX, result.energies)
            self._lmp.numpy.fix_external_set_virial_peratom(FIX, virials)

    def _summed(self, numbers: list[Any]) -> np.ndarray:
        """Over the ranks."""
        own = np.array(numbers, dtype=np.float64)
        total = own.copy()
        if self._comm:
            self._comm.Allreduce(own, total)
        return total

    def _stop_all(self, step: int, problem: str | None) -> None:
        """Raises on every rank if any has a problem."""
        if self._summed([problem is not None])[0]:
            first = next(filter(None, self._comm.allgather(problem) if self._comm else [problem]))
            raise Stopped(f"at step {step}, {first}")


def communicator(lmp: Any) -> Any:
    """mpi4py's, or None on one rank."""
    if lmp.extract_setting("world_size") == 1:
        return None
    comm = lmp.get_mpi_comm()
    if comm is None:
        raise ImportError("several ranks need mpi4py, built with the MPI library that LAMMPS has. Install it.")
    return comm


def wrong_units(lmp: Any) -> str | None:
    units = lmp.extract_global("units")
    return None if units == "metal" else f"the units are {units}, but the model is in eV and Å. Use `units metal`."


def _wrong_setting(lmp: Any) -> str | None:
    if lmp.extract_global("pair_style") != "hybrid" or lmp.find_pair_neighlist("zero") < 0:
        return f"`pair_style {lmp.extract_global('pair_style')}` has replaced the model's neighbour list. Remove it."
    if lmp.extract_global("respa_levels"):
        return "LAMMPS applies no external forces with `run_style respa`. Use `run_style verlet`."
    if not per_atom(lmp, "id").all():
        return "the atoms have no IDs. Remove `atom_modify id no`."
    return None


def _not_finite(lmp: Any, positions: np.ndarray) -> str | None:
    if np.isfinite(positions).all():
        return None
    tag = per_atom(lmp, "id")[~np.isfinite(positions).all(1)][0]
    return f"the position of atom {tag} is not finite. Check the velocities and the time step."
