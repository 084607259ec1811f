"""`python -m benchmarks.roofline PLOT`: places each tensor product under the machine's FMA peak and bandwidth."""

import argparse
import functools
import statistics
from pathlib import Path

import torch

from gapless import equivariant as eq
from gapless.jit import Builder, current_target, kernel
from gapless.kernels.memory import new_result
from gapless.measure import interleave

from . import product_cases, products

_STEPS, _CHUNK, _STREAMED = 1 << 20, 1 << 18, 1 << 26


@kernel
def _multiply_add(k: Builder) -> None:
    data, lanes = k.pointer("data", torch.float32), k.lanes(torch.float32)
    with k.tasks() as task:
        factor, sums = data.load(), [k.variable(data.load(n * lanes)) for n in range(k.target.registers * 3 // 4)]
        with k.loop(0, _STEPS):
            for total in sums:
                total.fma(factor, total)
        data.store((task + k.target.registers) * lanes, sum(sums[1:], sums[0].get()))


@kernel
def _stream(k: Builder, writes: bool) -> None:
    data, out = k.pointer("data", torch.float32), k.pointer("out", torch.float32)
    with k.tasks() as task:
        total = k.variable(k.vector(0, torch.float32))
        with k.loop(task * _CHUNK, (task + 1) * _CHUNK, k.lanes(torch.float32), unroll=4) as at:
            if writes:
                out.store(at, data.load(at))
            else:
                total.set(total + data.load(at))
        out.store(task * _CHUNK, total)


@functools.cache
def limits() -> tuple[float, float]:
    """FLOP and bytes a second on all cores. The bandwidth is the better of a read and a copy, of mapped memory."""
    target, tasks = current_target(), 8 * torch.get_num_threads()
    data, out = (new_result((_STREAMED,), torch.float32).zero_() for _ in range(2))
    runs = {"fma": functools.partial(_multiply_add().launch, tasks, 1e9, data=data)}
    for name in ("read", "copy"):
        runs[name] = functools.partial(_stream(name == "copy").launch, _STREAMED // _CHUNK, 1e9, data=data, out=out)
    best = {name: min(times) for name, times in interleave(runs, 7).items()}
    flops = tasks * _STEPS * (target.registers * 3 // 4) * target.vector_bytes // 2
    return flops / best["fma"], max(data.nbytes / best["read"], 2 * data.nbytes / best["copy"])


def work(tp: eq.TensorProduct, batch: int, order: int = 0, nodes: int | None = None) -> tuple[int, int]:
    """Useful FLOPs, and the bytes that must move. Backward has twice the FLOPs, and reads the operands again."""
    x, y, weights, out = products.sizes(tp)
    operands, result = (nodes or batch) * x + batch * (y + weights), (nodes or batch) * out
    return batch * products.useful_flops(tp) * (1 + 2 * order), 4 * (
        operands + result + order * (2 * operands + result)
    )


def seconds_at_best(flops: int, moved: int) -> float:
    peak, bandwidth = limits()
    return max(flops / peak, moved / bandwidth)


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
