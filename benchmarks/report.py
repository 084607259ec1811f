"""Results as JSON and as Markdown tables."""

import json
import platform
import re
from pathlib import Path
from typing import Any

import torch

from gapless.jit import current_target

from .harness import OURS


def machine(device: str) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    target = current_target()
    return {
        "device": torch.cuda.get_device_name(device) if device.startswith("cuda") else device,
        "cpu": f"{named[1] if named else platform.machine()} ({target.tuned_for})",
        "target": target.name,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def write(folder: Path, name: str, report: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(report, indent=1) + "\n")
    heading = f"# {name}\n\n" + ", ".join(f"{key}: {value}" for key, value in report["machine"].items())
    (folder / f"{name}.md").write_text("\n\n".join([heading, *map(markdown, report["cases"])]) + "\n")


def markdown(case: dict[str, Any]) -> str:
    lines = [f"## {case['name']}", "", case["note"]]
    if case["results"]:
        lines += ["", f"| Contender | Time | Spread | Time over {OURS} | Peak memory | Error |", "|---" * 6 + "|"]
    ours = case["results"].get(OURS, {}).get("seconds")
    for name, found in case["results"].items():
        cells = [found["status"].replace("|", "/"), "", "", "", ""]
        if found["seconds"]:
            cells = [
                _duration(found["seconds"]),
                f"{found['spread']:.0%}",
                f"{found['seconds'] / ours:.2f}x" if ours else "",
                "" if found["peak_bytes"] is None else f"{found['peak_bytes'] / 2**20:,.1f} MiB",
                "not compared" if found["error"] is None else f"{found['error']:.0e}",
            ]
        if found.get("quality") is not None:
            cells[-1] += f"; quality {found['quality']:.4g}"
        lines.append(f"| {name} | {' | '.join(cells)} |")
    if case["targets"]:
        lines += ["", "| Target | Goal | Figure | Met |", "|---" * 4 + "|"]
    for target in case["targets"]:
        goal = f"{'at most' if target['at_most'] else 'at least'} {target['goal']:.3g}"
        figure = "not measured" if target["figure"] is None else f"{target['figure']:.3g}"
        met = {None: "", True: "yes", False: "NO"}[target["met"]]
        lines.append(f"| {target['name']} | {goal} | {figure} | {met} |")
    return "\n".join(lines)


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"
