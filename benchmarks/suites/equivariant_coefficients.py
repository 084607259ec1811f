"""Coefficients as immediates against a table, as a channel-wise product's code grows with the degree."""

import time
from functools import partial
from unittest import mock

import torch

from gapless import equivariant as eq
from gapless.kernels.contraction import cpu

from .. import products
from ..harness import OURS, Case, Contender, Context, Target, speedup

SAMPLES = 500


def coefficients(context: Context, degree: int, channels: int) -> Case:
    harmonics = eq.Irreps.spherical_harmonics(degree)
    tp = eq.ChannelwiseTensorProduct(
        [(channels, ir) for _, ir in harmonics], harmonics, harmonics, shared_weights=False
    )
    inputs, first_calls = products.operands(tp, SAMPLES), {}

    def contender(name: str, budget: int) -> Contender:
        def run() -> list[torch.Tensor]:
            with mock.patch.object(cpu, "BUDGET", budget):
                return [tp(*inputs)]

        start = time.perf_counter()
        run()
        first_calls[name] = time.perf_counter() - start
        return Contender(run, list)

    budgets = {"immediates": 10**9, "table": 0, OURS: cpu.BUDGET}
    targets = [speedup(["immediates", "table"], 0.9, "the default's speed over the better")]
    targets += [
        Target(f"first call with {n}, s", lambda _, n=n: first_calls[n], 3, True) for n in ("immediates", "table")
    ]
    degrees = [
        [irreps[n].ir.l for irreps, n in zip((harmonics, harmonics, tp.irreps_out), p, strict=False)]
        for p in tp.instructions
    ]
    note = f"{sum(int(eq.clebsch_gordan(*triple).count_nonzero()) for triple in degrees)} nonzero coefficients."
    return Case(note, {name: partial(contender, name, n) for name, n in budgets.items()}, targets, 5, 1, 1e-5)


CASES = {
    f"L={degree}, {channels} channels": partial(coefficients, degree=degree, channels=channels)
    for degree in (2, 3, 4, 6, 8)
    for channels in (16, 64)
}
