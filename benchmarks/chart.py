"""`python -m benchmarks.chart RESULTS.json CHART.svg`: a file's first case, as speed over its first contender.

Where the contenders have a quality, it is plotted against that speed.
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

from .harness import OURS


def _colour(name: str) -> str:
    return "#1b6f5a" if name == OURS else "#58a592" if OURS in name else "#8a8a8a"


def _bars(axes: Any, results: dict[str, Any]) -> None:
    exact = {name: x["seconds"] for name, x in results.items() if x["seconds"] and not x["is_approximate"]}
    speeds = {name: next(iter(exact.values())) / seconds for name, seconds in exact.items()}
    axes.bar_label(
        axes.barh(list(speeds), list(speeds.values()), color=list(map(_colour, speeds))), fmt="%.1fx", padding=3
    )
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.xaxis.set_visible(False)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _points(axes: Any, results: dict[str, Any]) -> None:
    ran = {name: x for name, x in results.items() if x["seconds"]}
    speeds = [next(iter(ran.values()))["seconds"] / x["seconds"] for x in ran.values()]
    qualities = [100 * x["quality"] for x in ran.values()]
    for (name, speed, quality), marker in zip(zip(ran, speeds, qualities, strict=True), itertools.cycle("os^vDPX*")):
        axes.plot(speed, quality, marker, color=_colour(name), label=name)
    axes.set(xlabel=f"speed over {next(iter(ran))}", ylabel="accuracy, %", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)


def main() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    parser.add_argument("--title", default="")
    arguments = parser.parse_args()
    case = json.loads(arguments.results.read_text())["cases"][0]
    has_quality = all(x.get("quality") is not None for x in case["results"].values() if x["seconds"])
    matplotlib.rcParams["svg.hashsalt"] = ""  # so that the same results give the same file
    figure = Figure(figsize=(7, 3.4 if has_quality else 2.3), layout="constrained")
    figure.suptitle(arguments.title or case["note"], fontsize=10)
    (_points if has_quality else _bars)(figure.add_subplot(), case["results"])
    figure.savefig(arguments.chart, dpi=110, metadata={"Date": None} if arguments.chart.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
