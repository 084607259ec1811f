"""Wall-clock time, taken so that a ratio survives a noisy machine."""

import gc
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

Result = TypeVar("Result")


def seconds(run: Callable[[], Result], device: str = "cpu") -> tuple[float, Result]:
    """How long one call takes, its queued device work included, and what it returns."""
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    result = run()
    wait()
    return time.perf_counter() - start, result


def interleave(
    runs: Mapping[str, Callable[[], object]],
    rounds: int,
    budget: float = 0.0,
    device: str = "cpu",
    settle: bool = False,
) -> dict[str, list[float]]:
    """Times each run once a round, for at least `rounds` rounds and `budget` seconds. Warm them up first.

    The order rotates, so that no run always inherits the same neighbour's caches and free memory.
    With `settle`, each timed call follows an untimed one of its own, as it would in a loop.
    """
    names, start = list(runs), time.perf_counter()
    times: dict[str, list[float]] = {name: [] for name in names}
    done = 0
    gc.collect()
    while names and (done < rounds or time.perf_counter() - start < budget):
        for name in names[done % len(names) :] + names[: done % len(names)]:
            if settle:
                runs[name]()
            times[name].append(seconds(runs[name], device)[0])
        done += 1
    return times
