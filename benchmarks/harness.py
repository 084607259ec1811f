"""Runs a case's contenders interleaved, checks that they agree, and compares the figures with targets."""

import contextlib
import statistics
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gapless.measure import interleave, peak_bytes

OURS = "gapless"


class Context(NamedTuple):
    data: Path
    device: str


class Contender(NamedTuple):
    """`run` is timed. `outputs` is not: it turns what `run` returned into plain tensors that all must agree on."""

    run: Callable[[], Any]
    outputs: Callable[[Any], Iterable[torch.Tensor]] | None = None
    is_approximate: bool = False  # it works in a lower precision: its error is shown, and not held against it
    quality: Callable[[Any], float] | None = None  # such as an accuracy, of what `run` returned


@dataclass
class Figures:
    status: str = "ok"
    seconds: float | None = None  # the median
    spread: float | None = None  # the range of the middle half of the rounds, over the median
    rounds: int = 0
    peak_bytes: int | None = None
    error: float | None = None  # against the first contender, in the norm of each output
    is_approximate: bool = False
    quality: float | None = None


Results = dict[str, Figures]


class Target(NamedTuple):
    name: str
    figure: Callable[[Results], float]
    goal: float
    at_most: bool = False


@dataclass
class Case:
    """Each contender is a function that sets it up. The first is the baseline, and the oracle for outputs."""

    note: str
    contenders: dict[str, Callable[[], Contender]]
    targets: list[Target] = field(default_factory=list)
    rounds: int = 3
    budget: float = 5.0
    tolerance: float = 1e-3
    counts_memory: bool = True  # the profiler takes minutes over a million small ops
    settle: bool = False  # see `interleave`


def speedup(over: str | Iterable[str], goal: float, name: str | None = None) -> Target:
    """gapless against the fastest of some contenders, among those that ran."""
    names = [over] if isinstance(over, str) else list(over)

    def figure(results: Results) -> float:
        return min(filter(None, (results[other].seconds for other in names))) / results[OURS].seconds

    return Target(name or f"speed over {names[0]}", figure, goal)


def making_on(device: str) -> contextlib.AbstractContextManager[Any]:
    """New tensors and modules go to the device. It slows each op, so nothing is timed inside it."""
    return contextlib.nullcontext() if device == "cpu" else torch.device(device)


def measure(case: Case, device: str) -> Results:
    results, runs, expected = {name: Figures() for name in case.contenders}, {}, None
    for name, set_up in case.contenders.items():
        figures = results[name]
        try:
            with warnings.catch_warnings(action="ignore"):
                with making_on(device):
                    contender = set_up()
                if device != "cpu":
                    contender.run()  # compiling and tuning take memory of their own
                counted = peak_bytes(contender.run, device) if case.counts_memory else (None, contender.run())
                figures.peak_bytes, returned = counted  # also the warm-up
                figures.quality = contender.quality and contender.quality(returned)
                if contender.outputs:
                    outputs = [output.detach().clone() for output in contender.outputs(returned)]
                    expected = expected or outputs
                    figures.error = _error(outputs, expected)
            del returned, counted
        except ImportError as error:
            figures.status = f"not installed ({error.name})"
        except Exception as error:
            figures.status = f"failed: {type(error).__name__}: {next(iter(str(error).splitlines()), '')[:80]}"
        else:
            figures.is_approximate = contender.is_approximate
            if figures.error is None or figures.error <= case.tolerance or contender.is_approximate:
                runs[name] = contender.run
            else:
                figures.status = f"wrong answer (error {figures.error:.1e})"
    with warnings.catch_warnings(action="ignore"):
        timings = interleave(runs, case.rounds, case.budget, device, case.settle)
    for name, times in timings.items():
        low, median, high = statistics.quantiles(times, method="inclusive")
        results[name].seconds, results[name].spread, results[name].rounds = (median, (high - low) / median, len(times))
    return results


def judge(target: Target, results: Results) -> dict[str, Any]:
    try:
        figure = target.figure(results)
    except (TypeError, ValueError):  # a contender that it needs did not run
        figure = None
    met = None if figure is None else figure <= target.goal if target.at_most else figure >= target.goal
    return {"name": target.name, "figure": figure, "goal": target.goal, "at_most": target.at_most, "met": met}


def _error(outputs: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    if [x.shape for x in outputs] != [x.shape for x in expected]:
        return float("inf")
    errors = [
        (a.float() - b.float()).norm() / b.float().norm().clamp(min=1e-30)
        for a, b in zip(outputs, expected, strict=True)
    ]
    return torch.stack(errors).max().item()
