"""`attach`: a model as the force field of a stock LAMMPS."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

_RUNNING_COMMANDS = ("command", "commands_list", "commands_string", "file")
_OWN_FIXES = ("package_",)  # which LAMMPS makes itself


def attach(lmp: Any, model: Any, elements: Sequence[str], head: str | None = None) -> None:
    """Makes a model the force field of LAMMPS, on all of its MPI ranks. Call it once the box exists, before any fix.

    It sets a pair style with no forces, for the neighbour list, and adds `fix gapless`. If a step fails, as with
    overlapping atoms, the run ends there, and the call that started it raises on every rank.

    Args:
        lmp: a `lammps.lammps` with `units metal`.
        model: a SevenNet, MACE or NequIP module, frozen or not, in eV and Å.
        elements: the element of each atom type, such as `["Si", "C"]`.
        head: for a model with several, the name of a MACE head or of a SevenNet modal.
    """
    if not lmp.extract_setting("box_exist"):
        raise ValueError("LAMMPS has no box yet. Call attach after create_box, read_data or read_restart.")
    fixes = [name for name in lmp.available_ids("fix") if not name.startswith(_OWN_FIXES)]
    if fixes:
        raise ValueError(
            f"fix {fixes[0]} is defined already, and would act before the model's forces are there. Call attach first."
        )
    add_force_field(lmp, model, elements, head)


def add_force_field(lmp: Any, model: Any, elements: Sequence[str], head: str | None) -> None:
    from .force_field import FIX, ForceField, wrong_units  # these import LLVM
    from .model import head_of, kinds_of, network_of

    if problem := wrong_units(lmp):
        raise ValueError(problem)
    types = lmp.extract_setting("ntypes")
    if isinstance(elements, str) or len(elements) != types:
        raise ValueError(f"LAMMPS has {types} atom types, so give a list of as many elements, not {elements!r}.")
    network = network_of(model)
    field = ForceField(lmp, network, kinds_of(network, elements, head_of(network, head)))
    for name in _RUNNING_COMMANDS:
        setattr(lmp, name, functools.partial(_run_and_raise, lmp, name, field))
    # With a hybrid style, Monte Carlo fixes ask for the whole energy, and not for the pair style's.
    lmp.command(f"pair_style hybrid zero {network.cutoff!r} nocoeff full")
    lmp.command("pair_coeff * * zero")
    lmp.command(f"fix {FIX} all external pf/callback 1 1")
    lmp.command(f"fix_modify {FIX} energy yes virial yes")
    lmp.set_fix_external_callback(FIX, ForceField.step, field)


def _run_and_raise(lmp: Any, name: str, field: Any, *args: Any, **kwargs: Any) -> None:
    """Stands for one of LAMMPS's methods, and raises what has stopped its run."""
    try:
        getattr(type(lmp), name)(lmp, *args, **kwargs)
    except Exception as error:
        abort_if_alone(lmp, error)
        if field.error is None:
            raise
    if field.error:
        stopped, field.error = field.error, None
        type(lmp).command(lmp, "timer timeout off")  # or LAMMPS would skip all later runs
        raise stopped


def abort_if_alone(lmp: Any, error: Exception) -> None:
    """Ends all ranks if LAMMPS has failed on this one only, since the others would wait for it."""
    if type(error).__name__ == "MPIAbortException" and lmp.extract_setting("world_size") > 1:
        print(error.args[0], file=sys.stderr, flush=True)
        lmp.get_mpi_comm().Abort(1)
