"""`python -m benchmarks [FILE ...]`: runs benchmark files, and writes their results as it goes."""

import argparse
import importlib
import pkgutil
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from . import report, suites
from .harness import OURS, Context, judge, measure


def main() -> int:
    here, known = Path(__file__).parent, [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("files", nargs="*", metavar="FILE", help=f"any of {', '.join(known)} (default: all)")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument(
        "--data", type=Path, default=here.parents[1] / "shared" / "data", help="the folder of real data"
    )
    parser.add_argument("--only", default="", help="run only the cases whose name contains this")
    parser.add_argument("--out", type=Path, default=here / "results", help="where the JSON and Markdown go")
    arguments = parser.parse_args()
    for name in set(arguments.files) - set(known):
        parser.error(f"there is no benchmark file {name!r}. Choose from {', '.join(known)}.")
    if arguments.device != "cpu" and not (arguments.device.startswith("cuda") and torch.cuda.is_available()):
        parser.error(f"torch finds no device {arguments.device!r} here.")

    sound = True
    for file in arguments.files or known:
        found = {"machine": report.machine(arguments.device), "cases": []}
        for name, build in importlib.import_module(f"{suites.__name__}.{file}").CASES.items():
            if arguments.only not in name:
                continue
            torch.manual_seed(0)
            try:
                case = build(Context(arguments.data, arguments.device))
            except FileNotFoundError as error:
                entry = {"note": f"Skipped: no {Path(error.filename).name}. Pass --data.", "results": {}, "targets": []}
            else:
                results = measure(case, arguments.device)
                sound = sound and results[OURS].status == "ok"
                figures = {contender: asdict(result) for contender, result in results.items()}
                entry = {"note": case.note, "results": figures, "targets": [judge(t, results) for t in case.targets]}
            found["cases"].append({"name": name, **entry})
            print(report.markdown(found["cases"][-1]), end="\n\n", flush=True)
            report.write(arguments.out, file, found)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
