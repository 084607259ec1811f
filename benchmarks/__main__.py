"""`python -m benchmarks [FILE ...]`: runs benchmark files, and writes their results as it goes."""

import argparse
import importlib
import math
import pkgutil
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from . import report, suites
from .harness import OURS, Case, Context, judge, making_on, measure


def _entry(build: Callable[[Context], Case], context: Context) -> dict[str, Any]:
    torch.manual_seed(0)
    try:
        with making_on(context.device):
            case = build(context)
    except FileNotFoundError as error:
        return _skipped(f"no {Path(error.filename).name}. Pass --data")
    except ImportError as error:
        return _skipped(f"{error.name} is not installed")
    results = measure(case, context.device)
    figures = {contender: asdict(result) for contender, result in results.items()}
    return {"note": case.note, "results": figures, "targets": [judge(target, results) for target in case.targets]}


def _skipped(reason: str) -> dict[str, Any]:
    return {"note": f"Skipped: {reason}.", "results": {}, "targets": []}


def main() -> int:
    here, known = Path(__file__).parent, [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "files", nargs="*", metavar="FILE", help=f"any of {', '.join(known)} (default: all for the device)"
    )
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument(
        "--data", type=Path, default=here.parents[1] / "shared" / "data", help="the folder of real data"
    )
    parser.add_argument("--only", default="", help="run only the cases whose name contains this")
    parser.add_argument("--out", type=Path, default=here / "results", help="where the JSON and Markdown go")
    parser.add_argument(
        "--minutes", type=float, help="start no case after this long (default: 6.5 on a GPU, else no limit)"
    )
    arguments, start = parser.parse_args(), time.monotonic()
    on_gpu = arguments.device != "cpu"
    stop = start + 60 * (arguments.minutes or (6.5 if on_gpu else math.inf))
    for name in set(arguments.files) - set(known):
        parser.error(f"there is no benchmark file {name!r}. Choose from {', '.join(known)}.")
    if on_gpu and not (arguments.device.startswith("cuda") and torch.cuda.is_available()):
        parser.error(f"torch finds no device {arguments.device!r} here.")

    sound = True
    for file in arguments.files or [name for name in known if name.startswith("gpu_") == on_gpu]:
        found = {"machine": report.machine(arguments.device), "cases": []}
        for name, build in importlib.import_module(f"{suites.__name__}.{file}").CASES.items():
            if arguments.only not in name:
                continue
            entry = (
                _entry(build, Context(arguments.data, arguments.device))
                if time.monotonic() < stop
                else _skipped("out of time. Pass --minutes or --only")
            )
            sound = sound and (not entry["results"] or entry["results"][OURS]["status"] == "ok")
            found["cases"].append({"name": name, **entry})
            print(report.markdown(found["cases"][-1]), end="\n\n", flush=True)
            report.write(arguments.out, file, found)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
