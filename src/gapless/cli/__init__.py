"""The `gapless` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rich.console import Console

from ..measure.findings import shown
from . import compress, inspect, lammps, prune
from .demo import demo
from .doctor import doctor
from .tour import PARTS, tour


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, shown(f"{self.prog}: {message}. See `{self.prog} --help`.") + "\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gapless", description="Never compute on zeros.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo_parser = commands.add_parser("demo", help="train a Transformer on text, padded and ragged side by side")
    choice = demo_parser.add_mutually_exclusive_group()
    choice.add_argument(
        "text_file", nargs="?", type=Path, metavar="TEXT_FILE", help="one example a line (default: Python's own manual)"
    )
    choice.add_argument("--part", choices=[*PARTS, "all"], help="a short run of this part instead")
    commands.add_parser("doctor", help="show the target, threads, back ends and cache, and check the kernels")
    inspect.add_arguments(commands.add_parser("inspect", help="show what a Hugging Face model spends on zeros"))
    prune.add_arguments(commands.add_parser("prune", help="prune a Hugging Face model, measure it and save it"))
    compress.add_arguments(commands.add_parser("compress", help="find the fastest model that keeps its accuracy"))
    lammps.add_arguments(commands.add_parser("lammps", help="run a LAMMPS script with a machine-learned potential"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may not know a name's letters
    console = Console(markup=False, highlight=False, emoji=False)
    try:
        if arguments.command == "demo":
            return tour(console, arguments.part) if arguments.part else demo(console, arguments.text_file)
        if arguments.command == "doctor":
            return doctor(console)
        commands = {
            "compress": compress.compress,
            "inspect": inspect.inspect,
            "lammps": lammps.lammps,
            "prune": prune.prune,
        }
        return commands[arguments.command](console, arguments)
    except (OSError, ValueError, ImportError) as error:
        print(shown(f"gapless: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
