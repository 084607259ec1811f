"""`gapless lammps`: runs a LAMMPS input script with a model as its force field."""

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from ..md.lammps import abort_if_alone, add_force_field
from ..potential.network import Network
from .lammps_script import Script

# These build or describe the system, and some refuse to run after a fix. Any other command has the model before it.
_NEEDING_NO_FORCES = """
    atom_modify change_box comm_modify comm_style create_atoms displace_atoms echo group labelmap lattice log mass
    molecule neigh_modify neighbor next print read_data region replicate reset_atoms reset_timestep set shell thermo
    thermo_modify timestep variable velocity
""".split()  # noqa: SIM905
_INSTALL = "See https://docs.lammps.org/Python_install.html, or the manual's page on potentials."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", type=Path, metavar="INPUT", help="its pair_style and pair_coeff lines are skipped")
    parser.add_argument(
        "--model", required=True, help="a SevenNet name or .pth, a MACE .model, or a NequIP .nequip.zip or .ckpt"
    )
    parser.add_argument("--elements", nargs="+", required=True, metavar="ELEMENT", help="one for each atom type")
    parser.add_argument("--head", help="a MACE head or a SevenNet modal, for a model that has several")
    parser.add_argument("--var", nargs="+", action="append", default=[], metavar=("NAME", "VALUE"), help="as -var")
    parser.add_argument("--log", default="log.lammps", help="LAMMPS's log file, or none (default: log.lammps)")


def lammps(console: Console, arguments: argparse.Namespace) -> int:
    lmp, comm = _start(arguments)
    _share_cores(comm)
    try:
        _run(lmp, _agreed(comm, lambda: _network(arguments)), arguments)
    except Exception as error:
        abort_if_alone(lmp, error)
        if comm.rank == 0:  # all have the same error, and mpirun ends the others as soon as one returns
            print(f"gapless: {error}", file=sys.stderr, flush=True)
        return 1
    finally:
        lmp.close()
    return 0


def _start(arguments: argparse.Namespace) -> tuple[Any, Any]:
    try:
        import lammps as library
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError(f"this needs LAMMPS's Python module and mpi4py: {error}. {_INSTALL}") from None
    options = ["-log", arguments.log, *(word for words in arguments.var for word in ("-var", *words))]
    try:
        lmp = library.lammps(cmdargs=options)
    except OSError as error:
        remedy = "In a conda environment, set LD_LIBRARY_PATH=$CONDA_PREFIX/lib."
        raise OSError(f"LAMMPS's library does not load: {error}. {remedy}") from None
    if lmp.extract_setting("world_size") != MPI.COMM_WORLD.size:
        raise ValueError(f"this LAMMPS was built without the MPI library that mpi4py has. {_INSTALL}")
    return lmp, MPI.COMM_WORLD


def _share_cores(comm: Any) -> None:
    """Ranks that may run on the same cores would each start a thread for all of them."""
    from mpi4py import MPI

    neighbours = comm.Split_type(MPI.COMM_TYPE_SHARED).size
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(min(torch.get_num_threads(), (os.cpu_count() or 1) // neighbours), 1))


def _agreed(comm: Any, make: Any) -> Any:
    """Raises on every rank if it fails on any, as when one machine lacks a file."""
    found, problem = None, None
    try:
        found = make()
    except Exception as error:
        problem = str(error) or repr(error)
    if problem := next(filter(None, comm.allgather(problem)), None):
        raise ValueError(problem)
    return found


def _network(arguments: argparse.Namespace) -> Any:
    from ..md.model import head_of, kinds_of, network_of

    arguments.script.stat()
    with contextlib.redirect_stdout(sys.stderr):
        network = network_of(_load(arguments.model))
    kinds_of(network, arguments.elements, head_of(network, arguments.head))
    return network


def _load(name: str) -> Any:
    """As each package does. All three formats are pickles."""
    if name.endswith(".model"):
        import mace  # noqa: F401  # it lets e3nn read its own constants

        return torch.load(name, map_location="cpu", weights_only=False)
    if name.endswith((".nequip.zip", ".ckpt")):
        from nequip.model.saved_models import load_saved_model
        from nequip.utils.global_state import set_global_state

        set_global_state()
        return load_saved_model(name).cpu()
    from sevenn.util import load_checkpoint

    return load_checkpoint(name).build_model(enable_cueq=False, enable_flash=False)


def _run(lmp: Any, network: Network, arguments: argparse.Namespace) -> None:
    for words, command in Script(lmp).commands(arguments.script):
        if words[0] == "pair_style" and any(word.startswith("hybrid") for word in words[1:2]):
            raise ValueError(f"the model can't be one part of `pair_style {words[1]}`. Remove that line.")
        if words[0] in ("pair_style", "pair_coeff"):
            lmp.command(f'print "gapless: the model replaces this {words[0]}"')
            continue
        needs_forces = words[0] not in _NEEDING_NO_FORCES and lmp.extract_setting("box_exist")
        if needs_forces and not lmp.has_id("fix", "gapless"):
            add_force_field(lmp, network, arguments.elements, arguments.head)
        lmp.command(command)
