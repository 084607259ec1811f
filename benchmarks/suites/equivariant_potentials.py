"""The pretrained SevenNet-0, and the time to build a large product's kernels."""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

import torch

import gapless as gl

from .. import products
from ..harness import OURS, Case, Contender, Context, Target, speedup


def sevennet(context: Context, cells: tuple[int, int, int]) -> Case:
    def contender(accelerated: bool) -> Contender:
        from ase.build import bulk
        from sevenn.calculator import SevenNetCalculator

        atoms = bulk("Si", cubic=True).repeat(cells)
        atoms.rattle(0.1, seed=0)
        calculator = SevenNetCalculator("7net-0", device="cpu")
        if accelerated:
            gl.accelerate(calculator.model)

        def run() -> list[torch.Tensor]:
            calculator.calculate(atoms)
            return [torch.tensor(calculator.results[name]) for name in ("energy", "forces", "stress")]

        return Contender(run, list)

    memory = Target("memory over stock", lambda r: r[OURS].peak_bytes / r["stock"].peak_bytes, 0.25, True)
    contenders = {"stock": partial(contender, False), OURS: partial(contender, True)}
    note = "Energy, forces and stress of rattled silicon through ASE, the neighbour list included."
    return Case(note, contenders, [speedup("stock", 5), memory], rounds=5, tolerance=1e-4)


_BUILD = """
import sys, time, torch, gapless
torch.ones(1, requires_grad=True).mul(2).backward(torch.ones(1))  # torch imports more of itself on its first backward
start = time.perf_counter()
order, edges = map(int, sys.argv[1:3])
tp = gapless.equivariant.ChannelwiseTensorProduct(*sys.argv[3:], shared_weights=False)
shapes = (1, tp.irreps_in1.dim), (edges, tp.irreps_in2.dim), (edges, tp.weight_numel)
leaves = [torch.ones(shape, requires_grad=True) for shape in shapes]
found = [gapless.equivariant.Convolution(tp)(*leaves, *torch.zeros(2, edges, dtype=torch.long))]
for _ in range(order):
    found = torch.autograd.grad(sum(x.square().sum() for x in found), leaves, create_graph=True)
print(time.perf_counter() - start)
"""


def building(context: Context, order: int, edges: int) -> Case:
    """The number of edges to a node chooses the kernel."""
    tp, taken = products.problem(context.data, "channelwise", "mace-large"), []
    command = [sys.executable, "-c", _BUILD, *map(str, (order, edges, tp.irreps_in1, tp.irreps_in2, tp.irreps_out))]

    def run() -> None:
        with tempfile.TemporaryDirectory() as cache:
            options = {"env": os.environ | {"GAPLESS_CACHE": cache}, "capture_output": True, "check": True}
            taken.append([float(subprocess.run(command, **options).stdout) for _ in range(2)])

    targets = [
        Target(f"seconds {name}", lambda _, n=n: statistics.median(pair[n] for pair in taken), goal, True)
        for n, (name, goal) in enumerate([("cold", 3), ("from the cache", 0.2)])
    ]
    note = "From the constructor to the last result, in a new process. The time is that of two whole processes."
    return Case(note, {OURS: partial(Contender, run)}, targets, rounds=2, budget=0)


CASES = {
    **{
        f"SevenNet-0, {8 * a * b * c} atoms": partial(sevennet, cells=(a, b, c))
        for a, b, c in ([3] * 3, [4] * 3, [5] * 3)
    },
    **{
        f"building mace-large, degree {edges}, {name}": partial(building, order=order, edges=edges)
        for edges in (40, 1)
        for order, name in ((1, "forward and backward"), (2, "with double backward"))
    },
}
