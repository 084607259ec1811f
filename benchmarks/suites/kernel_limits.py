"""Each CPU kernel's share of the measured roofline, and its speed over one thread."""

from functools import partial

import torch

from .. import machine
from ..harness import OURS, Case, Contender, Context, Target, speedup
from ..workloads import WORKLOADS

ALONE = "one thread"


def limits(context: Context, name: str) -> Case:
    work, threads = WORKLOADS[name](), torch.get_num_threads()
    best = machine.seconds_at_best(work.flops, work.moved)

    def run(count: int) -> None:
        torch.set_num_threads(count)
        work.run()
        torch.set_num_threads(threads)

    contenders = {who: partial(Contender, partial(run, count)) for who, count in ((ALONE, 1), (OURS, threads))}
    targets = [
        Target("share of the roofline", lambda found: best / found[OURS].seconds, 0.7),
        speedup(ALONE, 0.9 * threads),
    ]
    peak, bandwidth = machine.limits()
    bound = f"{peak / 1e9:.0f} GFLOP/s" if work.flops / peak == best else f"{bandwidth / 1e9:.0f} GB/s"
    return Case(f"Bound by {bound}.", contenders, targets, rounds=7, budget=1, counts_memory=False, settle=True)


CASES = {name: partial(limits, name=name) for name in WORKLOADS}
