"""The `gapless` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from . import prune
from .demo import demo
from .doctor import doctor


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gapless", description="Never compute on zeros.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo_parser = commands.add_parser("demo", help="train a Transformer on text, padded and ragged side by side")
    demo_parser.add_argument(
        "text_file", nargs="?", type=Path, metavar="TEXT_FILE", help="one example a line (default: Python's own manual)"
    )
    commands.add_parser("doctor", help="show the target, threads, back ends and cache, and check the kernels")
    prune.add_arguments(commands.add_parser("prune", help="prune a Hugging Face model, measure it and save it"))
    arguments = parser.parse_args(argv)
    console = Console(markup=False, highlight=False, emoji=False)
    try:
        if arguments.command == "prune":
            return prune.prune(console, arguments)
        return demo(console, arguments.text_file) if arguments.command == "demo" else doctor(console)
    except (OSError, ValueError, ImportError) as error:
        print(f"gapless: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
