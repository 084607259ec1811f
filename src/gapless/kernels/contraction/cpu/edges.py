"""Checks edges and sorts them by one of their nodes. A node's edges keep their order, so its sum repeats exactly."""

import torch

from ....jit import Builder, kernel, where
from ..plan import OutOfRange


@kernel
def sort_edges(k: Builder, index: torch.dtype) -> None:
    """A counting sort. It reads the user's indices once, so they can't change between the check and the use."""
    given = [(k.pointer(name, index), k.integer(f"{name}_stride")) for name in ("keys", "partners")]
    copy, starts, order, others, bounds = (
        k.pointer(name, torch.int64) for name in ("copy", "starts", "order", "others", "bounds")
    )
    edges, nodes, tasks = k.integer("edges"), k.integer("nodes"), k.integer("task_count")
    with k.tasks():
        sound = k.variable(k.value(1, torch.bool))
        with k.loop(0, edges) as edge:
            for n, (data, stride) in enumerate(given):
                copy[2 * edge + n] = node = data[edge * stride].to(torch.int64)
                sound.set(sound & (node >= 0) & (node < nodes))
        bounds[0] = where(sound, 0, -1)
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
            reached = k.variable(0)
            with k.loop(1, tasks) as task:
                with k.repeat(lambda: starts[reached] < task * edges // tasks):
                    reached.set(reached + 1)
                bounds[task] = reached
            bounds[tasks] = nodes


def sorted_edges(keys: torch.Tensor, partners: torch.Tensor, nodes: int, tasks: int) -> dict[str, torch.Tensor]:
    """Each task's first node, where each node's edges start, the edges' numbers, and their other nodes."""
    edges = keys.size(0)
    if keys.dtype != partners.dtype:
        keys, partners = keys.long(), partners.long()
    sizes = {"bounds": tasks + 1, "starts": nodes + 2, "order": edges, "others": edges, "copy": 2 * edges}
    found = {name: keys.new_empty(size, dtype=torch.int64) for name, size in sizes.items()}
    given = {"keys": keys, "keys_stride": keys.stride(0), "partners": partners, "partners_stride": partners.stride(0)}
    sort_edges(keys.dtype).launch(1, edges, edges=edges, nodes=nodes, task_count=tasks, **given, **found)
    del found["copy"]
    if found["bounds"].numpy()[0]:
        raise OutOfRange
    return found
