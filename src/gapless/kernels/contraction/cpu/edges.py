"""Sorts edges by one of their nodes. A node's edges keep their order, so its sum is the same in every run."""

import torch

from ....jit import Builder, kernel


@kernel
def sort_edges(k: Builder) -> None:
    """A counting sort. `starts` comes as zeros, with two more entries than there are nodes."""
    keys, partners, starts, order, others = (
        k.pointer(name, torch.int64) for name in ("keys", "partners", "starts", "order", "others")
    )
    edges, nodes = k.integer("edges"), k.integer("nodes")
    with k.tasks():
        with k.loop(0, edges) as edge:
            starts[keys[edge] + 2] = starts[keys[edge] + 2] + 1
        with k.loop(2, nodes + 2) as node:
            starts[node] = starts[node] + starts[node - 1]
        with k.loop(0, edges) as edge:
            at = starts[keys[edge] + 1]
            order[at], others[at], starts[keys[edge] + 1] = edge, partners[edge], at + 1


def sorted_edges(keys: torch.Tensor, partners: torch.Tensor, nodes: int, slack: int) -> dict[str, torch.Tensor]:
    """Where each node's edges start, their numbers followed by `slack` zeros, and their other nodes."""
    edges = len(keys)
    found = {
        "starts": keys.new_zeros(nodes + 2),
        "order": keys.new_zeros(edges + slack),
        "others": keys.new_empty(edges),
    }
    sort_edges().launch(1, edges, keys=keys, partners=partners, edges=edges, nodes=nodes, **found)
    return found
