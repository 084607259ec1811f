"""`python -m benchmarks.balance [THREADS]`: how evenly each kernel's tasks would share a machine with many threads.

The tasks are cut for that many threads, timed one by one on this machine, and dealt out as the threads would take them.
That shows the cut. It shows neither the memory's bandwidth nor the cost of starting threads.
"""

import argparse
import heapq
import time
from typing import Any
from unittest import mock

import torch

from gapless.jit import threads
from gapless.jit.builder import NEXT_TASK, NEXT_THREAD, TASK_COUNT

from .workloads import WORKLOADS, Workload

_REPEATS = 20  # with only a few, the first task of a launch still finds its caches cold


def task_times(work: Workload, count: int) -> list[list[float]]:
    """For each launch. A task's time is the least of some repeats, less that of a launch with no task."""
    launches: list[list[float]] = []

    def timed(entry: Any, block: Any, first: int, stop: int) -> float:
        block[NEXT_TASK], block[NEXT_THREAD], block[TASK_COUNT] = first, 0, stop
        start = time.perf_counter()
        entry(block)
        return time.perf_counter() - start

    def one_by_one(entry: Any, block: Any, team: int) -> None:
        tasks = block[TASK_COUNT]
        idle = min(timed(entry, block, 0, 0) for _ in range(_REPEATS))
        times = [max(timed(entry, block, n, n + 1) - idle, 0) for n in range(tasks)]
        launches.append(times if team > 1 else [sum(times)])

    repeats = []
    with mock.patch.object(torch, "get_num_threads", lambda: count), mock.patch.object(threads, "run", one_by_one):
        for _ in range(_REPEATS):
            launches = []
            work.run()
            repeats.append(launches)
    return [[min(same) for same in zip(*times, strict=True)] for times in zip(*repeats, strict=True)]


def finish(times: list[float], count: int) -> float:
    free = [0.0] * count
    for taken in times:
        heapq.heapreplace(free, free[0] + taken)
    return max(free)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("threads", type=int, nargs="?", default=64)
    count = parser.parse_args().threads
    print(f"| Call | Tasks in a launch | Busy share of {count} threads | Speed over one thread |\n" + "|---" * 4 + "|")
    for name, make in WORKLOADS.items():
        torch.manual_seed(0)
        work = make()
        alone, launches = sum(map(sum, task_times(work, 1))), task_times(work, count)
        taken = sum(finish(times, count) for times in launches)
        busy = sum(map(sum, launches)) / (count * taken)
        print(f"| {name} | {max(map(len, launches))} | {busy:.0%} | {alone / taken:.0f}x |", flush=True)


if __name__ == "__main__":
    main()
