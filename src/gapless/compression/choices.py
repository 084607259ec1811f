"""What each form of each layer would cost, in measured time and in the error that it adds to the model's output."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ..adapters.quantising import linear_layers
from ..calls import Batch, real_rows
from ..frozen.weights import frozen_weight, int8_weight
from ..kernels.int8.reference import rounded
from ..kernels.quantised import MOST_DENSITY, Quantised
from ..kernels.spmm import MOST_COMPACT_DENSITY
from ..sparse.distillation import main_output
from ..sparse.masks import Structure
from ..sparse.products import Seen
from ..sparse.sites import Site
from .report import Form

Plan = dict[str, Form]
_SPARSITIES = (0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.93, 0.96)
_TIMED = (0.7, 0.9)  # the times of the others lie on the line through these
_BLOCKS = ((1, 1), (4, 1))
_MOST_TIMED_ROWS = 512
_REPAIRED = 0.25  # about the share of a pruning's error that the refit leaves


class Cost(NamedTuple):
    seconds: float  # for a batch
    error: float  # squared, in the model's output


class Choices:
    def __init__(self, model: nn.Module, sites: Mapping[str, Site], seen: Mapping[str, Seen], batches: list[Batch]):
        """`seen` is of these batches."""
        roundable = {layer.name for layer in linear_layers(model)}
        gains = _gains(model, {name: sites[name] for name in seen}, batches[:4])
        self._costs: dict[str, dict[Form, Cost]] = {}
        for name, inputs in seen.items():
            matrix, x = sites[name].matrix().float(), inputs.sample
            rows = max(inputs.rows // len(batches), 1)
            # A weight's gradient is its outputs' gradient times its inputs.
            gain = gains[name] / float(x.square().sum(1).mean() + 1e-30) / len(matrix)
            timed_rows, self._costs[name] = min(_rounded_up(rows), _MOST_TIMED_ROWS), {}
            for form, error in _errors(matrix, x, name in roundable).items():
                seconds = rows * _seconds_a_row(len(matrix), matrix.size(1), timed_rows, form)
                self._costs[name][form] = Cost(seconds, gain * error)

    def cost(self, plan: Plan) -> Cost:
        return Cost(*map(sum, zip(*(self._costs[name][form] for name, form in plan.items()), strict=True)))

    def unpruned(self) -> Plan:
        """In int8 wherever that is faster."""
        return {
            name: min((form for form in costs if not form.sparsity), key=costs.__getitem__)
            for name, costs in self._costs.items()
        }

    def fastest(self, error: float) -> Plan:
        """Within this error."""
        return self._at(self._price(lambda cost: cost.error <= error)[1])

    def most_accurate(self, seconds: float) -> Plan:
        """Within this time."""
        return self._at(self._price(lambda cost: cost.seconds > seconds)[0])

    def _price(self, is_high: Callable[[Cost], bool]) -> tuple[float, float]:
        """The logs of two prices of an error, just below and above the one from which on the test holds."""
        low, high = -100.0, 100.0
        for _ in range(30):
            middle = (low + high) / 2
            low, high = (low, middle) if is_high(self.cost(self._at(middle))) else (middle, high)
        return low, high

    def _at(self, log_price: float) -> Plan:
        """Each layer takes the form with the least time plus the price of its error."""
        price = math.exp(log_price)
        return {
            name: min(costs.items(), key=lambda item: item[1].seconds + price * item[1].error)[0]
            for name, costs in self._costs.items()
        }


def _gains(model: nn.Module, sites: Mapping[str, Site], batches: list[Batch]) -> dict[str, float]:
    """How strongly the output follows each weight: the squared gradient of the outputs' sum under random signs."""
    weights, generator = [site.parameters()[0] for site in sites.values()], torch.Generator().manual_seed(0)
    totals = torch.zeros(len(weights), dtype=torch.float64)
    for batch in batches:
        with torch.enable_grad():
            output = real_rows(main_output(batch.run(model)), batch.masks(model))
            if not output.requires_grad:
                return dict.fromkeys(sites, 1.0)
            signs = torch.randn(output.shape, generator=generator).sign()
            grads = torch.autograd.grad(output, weights, signs, allow_unused=True, materialize_grads=True)
        totals += torch.stack([grad.square().sum() for grad in grads])
    # With the floor, a layer that only feeds some other output is not taken to be free.
    return dict(zip(sites, totals.clamp(min=1e-3 * float(totals.mean())).tolist(), strict=True))


def _errors(matrix: torch.Tensor, x: torch.Tensor, is_roundable: bool) -> dict[Form, float]:
    """The squared error in a row of the layer's output."""
    errors = {Form(): 0.0}
    if min(matrix.shape) < 32:
        return errors
    rounding = {False: 0.0}
    if is_roundable:
        x, exact = x[:128], x[:128] @ matrix.T
        dense = rounded(x, True) @ Quantised.of(matrix).matrix().T
        errors[Form(is_int8=True)] = weights = float((dense - exact).square().sum(1).mean())
        rounding[True] = weights + float((rounded(x, False) @ matrix.T - exact).square().sum(1).mean())
    energies = matrix.square() * x.var(0, correction=0)
    for block in _BLOCKS:
        lost = torch.from_numpy(Structure(block).scores(energies).flatten().numpy().copy())
        lost.numpy().sort()
        lost = lost.double().cumsum(0) * math.prod(block)
        for is_int8, error in rounding.items():
            for sparsity in _SPARSITIES:
                if 1 - sparsity <= (MOST_DENSITY if is_int8 else MOST_COMPACT_DENSITY - 0.01):
                    errors[Form(sparsity, block, is_int8)] = error + _REPAIRED * float(lost[int(sparsity * len(lost))])
    return errors


def _rounded_up(rows: int) -> int:
    return 1 << (rows - 1).bit_length()


def _seconds_a_row(outputs: int, inputs: int, rows: int, form: Form) -> float:
    if not form.sparsity:
        return _timed(outputs, inputs, rows, form)
    # The int8 kernel does the same work whatever the blocks.
    block = (1, 1) if form.is_int8 else form.block
    slow, fast = (_timed(outputs, inputs, rows, Form(sparsity, block, form.is_int8)) for sparsity in _TIMED)
    share = (form.sparsity - _TIMED[0]) / (_TIMED[1] - _TIMED[0])
    return max(slow + share * min(fast - slow, 0), fast / 2)


@functools.lru_cache(maxsize=1024)
def _timed(outputs: int, inputs: int, rows: int, form: Form) -> float:
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(count, inputs, generator=generator) for count in (outputs, rows))
    weight *= Structure(form.block).masks([weight], form.sparsity)[0]
    frozen = int8_weight(Quantised.of(weight), x.dtype, False) if form.is_int8 else frozen_weight(weight, 1, False)
    times = []
    for _ in range(9):
        start = time.perf_counter()
        F.linear(x, frozen)
        times.append(time.perf_counter() - start)
    return statistics.median(sorted(times)[:5]) / rows
