"""Checks edges and sorts them by one of their nodes. A node's edges keep their order, so its sum repeats exactly."""

from typing import Any

import torch

from ....jit import Builder, kernel, where
from ...memory import new_result
from ..plan import OutOfRange

LOOKAHEAD = 16  # entries past the last edge, which kernels read to prefetch


class Sorted:
    """A kernel's view of one array: a word that is 0 if the edges are sound, then these in turn.

    `starts` has where each node's edges start, `order` the edges' numbers, `others` their other nodes, and `bounds`
    each task's first node.
    """

    def __init__(self, k: Builder) -> None:
        self.status, self.edges, self.nodes = k.pointer("sorted", torch.int64), k.integer("edges"), k.integer("nodes")
        self.starts = self.status + 1
        self.order = self.starts + (self.nodes + 2)
        self.others = self.order + (self.edges + LOOKAHEAD)
        self.bounds = self.others + (self.edges + LOOKAHEAD)


@kernel
def sort_edges(k: Builder, index: torch.dtype) -> None:
    """A counting sort. It reads the user's indices once, so they can't change between the check and the use."""
    given = [(k.pointer(name, index), k.integer(f"{name}_stride")) for name in ("keys", "partners")]
    found, copy, tasks = Sorted(k), k.pointer("copy", torch.int64), k.integer("task_count")
    starts, order, others, bounds = found.starts, found.order, found.others, found.bounds
    edges, nodes = found.edges, found.nodes
    with k.tasks():
        sound = k.variable(k.value(1, torch.bool))
        with k.loop(0, edges) as edge:
            for n, (data, stride) in enumerate(given):
                copy[2 * edge + n] = node = data[edge * stride].to(torch.int64)
                sound.set(sound & (node >= 0) & (node < nodes))
        found.status[0] = bounds[0] = where(sound, 0, -1)
        with k.when(sound):
            with k.loop(0, nodes + 2) as node:
                starts[node] = 0
            with k.loop(0, edges) as edge:
                starts[copy[2 * edge] + 2] = starts[copy[2 * edge] + 2] + 1
            with k.loop(2, nodes + 2) as node:
                starts[node] = starts[node] + starts[node - 1]
            with k.loop(0, edges) as edge:
                start = starts + (copy[2 * edge] + 1)
                at = start[0]
                order[at], others[at], start[0] = edge, copy[2 * edge + 1], at + 1
            with k.loop(edges, edges + LOOKAHEAD) as at:
                order[at] = others[at] = 0
            reached = k.variable(0)
            with k.loop(1, tasks) as task:
                with k.repeat(lambda: starts[reached] < task * edges // tasks):
                    reached.set(reached + 1)
                bounds[task] = reached
            bounds[tasks] = nodes


def sorted_edges(keys: torch.Tensor, partners: torch.Tensor, nodes: int, tasks: int) -> dict[str, Any]:
    """The arguments of a `Sorted`."""
    edges = keys.size(0)
    if keys.dtype != partners.dtype:
        keys, partners = keys.long(), partners.long()
    array = new_result((1 + (nodes + 2) + 2 * (edges + LOOKAHEAD) + (tasks + 1),), torch.int64)
    found = {"sorted": array, "edges": edges, "nodes": nodes}
    given = {"keys": keys, "keys_stride": keys.stride(0), "partners": partners, "partners_stride": partners.stride(0)}
    copy = new_result((2 * edges,), torch.int64)
    sort_edges(keys.dtype).launch(1, edges, copy=copy, task_count=tasks, **given, **found)
    if array.numpy()[0]:
        raise OutOfRange
    return found
