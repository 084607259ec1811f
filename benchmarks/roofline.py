"""`python -m benchmarks.roofline PLOT`: places each tensor product under the machine's FMA peak and bandwidth."""

import argparse
import functools
import statistics
from pathlib import Path

import torch

from gapless import equivariant as eq
from gapless.measure import interleave

from . import product_cases, products
from .machine import limits, seconds_at_best


def work(tp: eq.TensorProduct, batch: int, order: int = 0, nodes: int | None = None) -> tuple[int, int]:
    """Useful FLOPs, and the bytes that must move. Backward has twice the FLOPs, and reads the operands again."""
    x, y, weights, out = products.sizes(tp)
    operands, result = (nodes or batch) * x + batch * (y + weights), (nodes or batch) * out
    return batch * products.useful_flops(tp) * (1 + 2 * order), 4 * (
        operands + result + order * (2 * operands + result)
    )


def main() -> None:
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    arguments, (peak, bandwidth) = parser.parse_args(), limits()
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="useful FLOP a byte", ylabel="useful GFLOP/s")
    print(f"{peak / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.1f} GB/s\n")
    print("| Kind | Problem | ms | Bare outer product, ms | GFLOP/s | GB/s | Of the roofline |\n" + "|---" * 7 + "|")
    kinds = {"channelwise": products.CHANNELWISE + products.DEGREES, "convolution": products.CHANNELWISE}
    for kind, names in (kinds | {"connected": products.CONNECTED + products.DEGREES, "full": products.DEGREES}).items():
        points = []
        for name in names:
            tp, nodes = products.problem(arguments.data, kind.replace("convolution", "channelwise"), name), None
            batch, function = products.batch_for(tp), tp
            if kind == "convolution":
                nodes, edges = batch // 40, torch.randint(batch // 40, (2, batch))
                function = products.in_gapless(tp, edges)
            runs = {"ours": functools.partial(function, *products.operands(tp, batch, nodes))}
            runs["bare"] = product_cases.bare_outer_product(tp, nodes or batch).run
            interleave(runs, 1)
            taken, bare = map(statistics.median, interleave(runs, 5).values())
            flops, moved = work(tp, batch, nodes=nodes)
            points.append((flops / moved, flops / taken / 1e9))
            rates = (
                f"{flops / taken / 1e9:.0f} | {moved / taken / 1e9:.1f} | {seconds_at_best(flops, moved) / taken:.0%}"
            )
            print(f"| {kind} | {name} | {taken * 1e3:.1f} | {bare * 1e3:.1f} | {rates} |", flush=True)
        axes.scatter(*zip(*points, strict=True), label=kind.replace("connected", "fully connected"))
    low, high = axes.get_xlim()
    corners = [low, min(max(peak / bandwidth, low), high), high]
    label = f"{peak / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s"
    axes.plot(corners, [min(peak, x * bandwidth) / 1e9 for x in corners], color="black", label=label)
    axes.legend(loc="lower right")
    axes.grid(alpha=0.3)
    figure.savefig(arguments.plot, dpi=90)


if __name__ == "__main__":
    main()
