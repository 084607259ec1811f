"""Makes a graph of half-precision tensors compute in fp32. Its weights stay halves until they are read."""

from typing import Any

import torch

from ..dtypes import HALVES
from .graph import Graph, Node


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.float()


def stored(node: Node) -> Node:
    """What a widened tensor is made from. Any other node stands for itself."""
    return node.args[0] if node.op is widened else node


def widen(graph: Graph) -> None:
    """Works in place. The inputs keep their dtypes, and the outputs that were halves become fp32."""
    wide: dict[Node, Node] = {}

    def change(x: Any) -> Any:
        if isinstance(x, Node):
            return wide.get(x, x)
        return torch.float32 if isinstance(x, torch.dtype) and x in HALVES else x

    nodes = []
    for node in graph.nodes:
        nodes.append(node)
        if node.op is not None:
            node.change_arguments(change)
            node.dtype = change(node.dtype)
        elif node.dtype in HALVES:
            wide[node] = Node(widened, (node,), {}, node.shape, torch.float32)
            nodes.append(wide[node])
    graph.nodes = nodes
