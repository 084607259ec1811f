"""Launches a contraction's generated Triton kernels. All but the edges is checked before they come here."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ....jit.gpu import GpuKernel, Tile, generated, tiles_in, wide
from ...devices import on_device
from ...first_run import Draw, guarded
from ...memory import unit_stride
from .. import reference
from ..plan import RECEIVER, SAMPLE, SENDER, SHARED, Block, Contraction, Edges, Factor, Operand, Path, Terms
from .edges import Graph, graph_of
from .jobs import Job, Plan
from .source import kernel_source, rows_together, slots

_LIGHT = 300  # terms in a job: with more, two rows to a thread spill, and take long to compile
_PARTS, _PART_SAMPLES = 128, 16  # a shared result has at most so many partial sums, of at least so many samples


@functools.cache
def _plan(contraction: Contraction) -> tuple[Plan, list[GpuKernel]]:
    plan = Plan(contraction)
    return plan, [generated(kernel_source(contraction, jobs), "contraction") for jobs in plan.kernels]


def _tiles(jobs: list[Job]) -> list[Tile]:
    """With `rows` of 2, a program takes twice the samples."""
    second = Tile(2, warps=8 if jobs[0].uses_dot else 4, stages=1)
    return [Tile(1, stages=1), *[second] * (max(job.terms for job in jobs) <= _LIGHT)]


def contract(
    contraction: Contraction, operands: Sequence[torch.Tensor], edges: Edges | None, counts: dict[str, int]
) -> list[torch.Tensor]:
    """Raises `OutOfRange` for a bad edge, before any arithmetic."""
    graph = edges and graph_of(*edges, counts[SENDER])
    return run(operands, contraction, edges, counts, graph)


def sample(draw: Draw, contraction: Contraction, dtype: torch.dtype) -> tuple[Any, ...]:
    counts, edges = {SAMPLE: 7, SENDER: 3, RECEIVER: 3}, None
    operands = [draw(dtype, *[counts.get(rows, 0)] * (rows != SHARED), size) for rows, size in contraction.operands]
    if contraction.on_graph:
        senders, receivers = on_device(np.array([[2, 0, 1, 2, 2, 0, 2], [0, 2, 2, 0, 2, 2, 0]]), draw.device)
        edges = senders, receivers
    return operands, contraction, edges, counts, edges and Graph(*edges, counts[SENDER])


def _examples() -> list[tuple[Contraction, torch.dtype]]:
    """A cross product on a graph, channel-wise and mixing its channels, with the gradients of each."""
    cross = Terms.of(np.cross(np.eye(3)[:, None], np.eye(3))[:, :, None])
    x, y, found = Factor(Block(0, 3, 1, 3), 0, None), Factor(Block(0, 3, 1), 1, None), []
    for rows, size, weights, out, mixed, dtype in (
        (SAMPLE, 40, Block(0, 1, 1, 1), Block(0, 3, 1, 3), 0, torch.float64),
        (SHARED, 1600, Block(0, 1, 1, 40, mixed=1), Block(0, 3, 1, mixed=3), 40, torch.float32),
    ):
        path = Path((x, y, Factor(weights, 2, None), Factor(out, None, 0)), cross, 40, mixed=mixed)
        product = Contraction(
            (Operand(SENDER, 120), Operand(SAMPLE, 3), Operand(rows, size)), (Operand(RECEIVER, 120),), (path,)
        )
        found += [(product, dtype), (product.derivative([True], [True] * 3), dtype)]
    return found


@guarded(
    "tensor products",
    reference=lambda operands, contraction, edges, counts, _: reference.contract(contraction, operands, edges, counts),
    kind=lambda operands, contraction, *_: (contraction, operands[0].dtype),
    sample=sample,
    examples=_examples(),
)
def run(
    operands: Sequence[torch.Tensor], contraction: Contraction, edges: Any, counts: dict[str, int], graph: Graph | None
) -> list[torch.Tensor]:
    (plan, kernels), like, samples = _plan(contraction), operands[0], counts[SAMPLE]
    counts, arguments, results = counts | {SHARED: min(max(samples // _PART_SAMPLES, 1), _PARTS)}, dict[str, Any](), []
    for n, (rows, size) in enumerate(contraction.results):
        results.append((like.new_empty if plan.covered[n] else like.new_zeros)((plan.copies[n] * counts[rows], size)))
        arguments[f"result{n}"] = results[-1]
    for n, x in enumerate(map(unit_stride, operands)):
        arguments |= {f"operand{n}": x, f"step{n}": x.stride(0)}
    for jobs, kernel in zip(plan.kernels, kernels, strict=True):
        held, total = jobs[0].held, sum(slots(job, jobs) for job in jobs)

        def programs(tile: Tile, jobs: Any = jobs, held: str = held, total: int = total) -> int:
            return total * (counts[held] if held == SHARED else tiles_in(counts[held], rows_together(jobs) * tile.rows))

        work = samples * sum(job.terms * job.pieces[0].path.channels for job in jobs)
        given = arguments | (graph.sorted_for(held) if graph else {}) | {"samples": samples, "held": counts[held]}
        kernel.launch(_tiles(jobs), work, programs, WIDE=wide(like.dtype), **given)
    return [
        x.sum(0) if rows == SHARED else x.view(copies, counts[rows], size).sum(0) if copies > 1 else x
        for x, copies, (rows, size) in zip(results, plan.copies, contraction.results, strict=True)
    ]
