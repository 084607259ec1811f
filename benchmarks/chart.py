"""`python -m benchmarks.chart RESULTS.json CHART.svg`: a file's first case, as speed over its first contender."""

import argparse
import json
from pathlib import Path

from .harness import OURS


def main() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    parser.add_argument("--title", default="")
    arguments = parser.parse_args()
    case = json.loads(arguments.results.read_text())["cases"][0]
    exact = {name: x["seconds"] for name, x in case["results"].items() if x["seconds"] and not x["is_approximate"]}
    speeds = {name: next(iter(exact.values())) / seconds for name, seconds in exact.items()}
    colours = ["#1b6f5a" if name == OURS else "#8fc4b6" if OURS in name else "#9a9a9a" for name in speeds]
    matplotlib.rcParams["svg.hashsalt"] = ""  # so that the same results give the same file
    figure = Figure(figsize=(7, 2.3), layout="constrained")
    axes = figure.add_subplot()
    axes.bar_label(axes.barh(list(speeds), list(speeds.values()), color=colours), fmt="%.1fx", padding=3)
    figure.suptitle(arguments.title or case["note"], fontsize=10)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.xaxis.set_visible(False)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(arguments.chart, dpi=110, metadata={"Date": None} if arguments.chart.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
