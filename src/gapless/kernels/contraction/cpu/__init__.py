"""Cuts a contraction into tasks and launches its kernel. All but the edges is checked before they come here."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ....jit import Kernel, current_target
from ...devices import host_tensor
from ...memory import new_result, unit_stride
from ..plan import RECEIVER, SAMPLE, SENDER, SHARED, Contraction, Edges
from . import nodes
from .convolution import convolution
from .edges import sorted_edges
from .program import contraction as contraction_kernel
from .rows import BATCH
from .schedule import Schedule, Settings, fits

BUDGET = 6000  # FMAs with immediates in one kernel. Each takes 1 ms to compile, and a table runs at most a sixth slower
_MATRIX_BATCH = 48
_TASKS = 8  # for each thread, where tasks need no copies of their own
_COPIES = 0.08  # of all operands and results: the most memory for the threads' copies of the senders' results
_MOVED = 0.08  # likewise, for the nodes' rows in another layout, which with few edges would also not repay their time


class _Plan:
    """A contraction's kernel. A *copied* result has a copy for each task, and a *covered* one needs no clearing."""

    def __init__(
        self, contraction: Contraction, dtype: torch.dtype, held: str | None, budget: int, is_recast: bool
    ) -> None:
        shared = any(
            path.mixed and contraction.operands[path.factors[-2].source or 0].rows == SHARED
            for path in contraction.paths
        )
        self.batch = BATCH if held else _MATRIX_BATCH if shared else 1
        schedule = Schedule(contraction, Settings(_lanes(dtype), held, self.batch, budget, is_recast))
        self.code: Kernel = (convolution if is_recast else contraction_kernel)(schedule, dtype)
        self.tables = schedule.tables.arguments(dtype)
        self.covered = [schedule.covers(n) for n in range(len(contraction.results))]
        self.copied = [result.rows not in (SAMPLE, held) for result in contraction.results]
        self.work = sum(
            path.channels * path.repeats * (len(path.terms.coefficients) + path.mixed * path.factors[-1].block.dim)
            for path in contraction.paths
        )


_plan = functools.cache(_Plan)


def _lanes(dtype: torch.dtype) -> int:
    return current_target().vector_bytes // dtype.itemsize


@functools.cache
def _recast(contraction: Contraction, held: str | None, lanes: int, budget: int) -> nodes.Recast | None:
    is_suited = held and nodes.is_channelwise(contraction, held) and fits(contraction, budget)
    return nodes.recast(contraction, held, lanes) if held and is_suited else None


def _elements(contraction: Contraction, counts: dict[str, int]) -> int:
    return sum([counts[rows] * size for rows, size in contraction.operands + contraction.results])


@functools.cache
def _split(contraction: Contraction) -> list[tuple[Contraction, str, list[int]]]:
    """The senders' results and the others, each with the node to sort by and with the results' old numbers."""
    found = []
    for held in (SENDER, RECEIVER):
        mine = [(result.rows == SENDER) == (held == SENDER) for result in contraction.results]
        found.append((contraction.keeping(mine), held, [n for n, flag in enumerate(mine) if flag]))
    return [part for part in found if part[2]]


def contract(
    contraction: Contraction, operands: Sequence[torch.Tensor], edges: Edges | None, counts: dict[str, int]
) -> list[torch.Tensor]:
    """Raises `OutOfRange` for a bad edge, before any arithmetic."""
    operands, counts = [unit_stride(x) for x in operands], counts | {SHARED: 1}
    if edges is None:
        return _launch(contraction, operands, None, None, counts)
    sent = sum(counts[rows] * size for rows, size in contraction.results if rows == SENDER)
    threads = torch.get_num_threads()
    if threads == 1 or threads * sent <= _COPIES * _elements(contraction, counts):
        return _launch(contraction, operands, edges, RECEIVER, counts)
    results: dict[int, torch.Tensor] = {}
    for part, held, numbers in _split(contraction):  # a second pass over the edges in place of the copies
        results |= dict(zip(numbers, _launch(part, operands, edges, held, counts), strict=True))
    return [results[n] for n in range(len(results))]


def _launch(
    contraction: Contraction,
    operands: Sequence[torch.Tensor],
    edges: Edges | None,
    held: str | None,
    counts: dict[str, int],
) -> list[torch.Tensor]:
    dtype, samples, lanes = operands[0].dtype, counts[SAMPLE], _lanes(operands[0].dtype)
    recast = _recast(contraction, held, lanes, BUDGET)
    if recast and counts[SENDER] * recast.moved > _MOVED * _elements(contraction, counts):
        recast = None
    contraction, moved, returned, _ = recast or (contraction, {}, {}, 0)
    plan = _plan(contraction, dtype, held, BUDGET, recast is not None)
    tasks_for_thread = 1 if any(plan.copied) else _TASKS
    tasks = max(min(torch.get_num_threads() * tasks_for_thread, samples // plan.batch), 1)
    arguments: dict[str, Any] = dict(plan.tables)
    if edges is None:
        arguments["bounds"] = host_tensor(np.arange(tasks + 1) * samples // tasks)
    else:
        arguments |= sorted_edges(*(edges if held == SENDER else edges[::-1]), counts[SENDER], tasks)
    operands = [nodes.to_kernel(x, moved[n], lanes) if n in moved else x for n, x in enumerate(operands)]
    for n, x in enumerate(operands):
        arguments |= {f"operand{n}": x, f"stride{n}": x.stride(0)}
    results = []
    for n, (rows, size) in enumerate(contraction.results):
        shape = (size,) if rows == SHARED else (counts[rows], size)
        results.append(new_result((tasks, *shape) if plan.copied[n] and tasks > 1 else shape, dtype))
        if plan.copied[n] or not plan.covered[n]:
            results[-1].zero_()
        arguments |= {f"result{n}": results[-1], f"copy{n}": math.prod(shape)}
    plan.code.launch(tasks, plan.work * samples, **arguments)
    for n, x in enumerate(results):
        if n in returned:
            results[n] = nodes.from_kernel(x, returned[n])
        elif plan.copied[n] and tasks > 1:
            results[n] = x.sum(0)
    return results
