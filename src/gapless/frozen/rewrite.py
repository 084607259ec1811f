"""Simplifies a graph: shares equal nodes, drops unused ones, and finds attention that is spelled out."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from ..padded.values import unexpanded
from .graph import Graph, Node, in_order
from .sizes import are_equal

aten = torch.ops.aten
_ABSORBING = -1e9  # adding a score to this or less is the same as putting it in the score's place


def simplify(graph: Graph) -> dict[Node, Node]:
    """Works in place, and returns what stands for each of the old outputs."""
    outputs = list(graph.outputs)
    _drop_unused(graph)
    _share(graph)
    users = Counter(x for node in graph.nodes for x in node.operands()) + Counter(graph.outputs)
    for node in graph.nodes:
        if node.name in ("matmul", "bmm"):
            _fuse_attention(node, users)
    graph.nodes = in_order(graph.nodes)
    _drop_unused(graph)
    _share(graph)
    return dict(zip(outputs, graph.outputs, strict=True))


def _drop_unused(graph: Graph) -> None:
    used = set(in_order([*graph.outputs, *graph.checks]))
    graph.nodes = [node for node in graph.nodes if node in used]


def _share(graph: Graph) -> None:
    first: dict[Hashable, Node] = {}
    same: dict[Node, Node] = {}
    for node in graph.nodes:
        node.change_arguments(lambda x: same[x] if isinstance(x, Node) else x)
        if _changes_nothing(node):
            same[node] = node.args[0]
        elif node.op is None or node.is_random:
            same[node] = node
        else:
            same[node] = first.setdefault((node.op, key_of(node.args), key_of(list(node.kwargs.items()))), node)
    graph.nodes = [node for node in graph.nodes if same[node] is node]
    graph.outputs, graph.checks = [same[x] for x in graph.outputs], [same[x] for x in graph.checks]


def key_of(x: Any) -> Hashable:
    """Tells apart 1, 1.0 and True, and 0.0 and -0.0."""
    if isinstance(x, list | tuple):
        return tuple(map(key_of, x))
    kind: Any = type(x)
    return kind, x.hex() if type(x) is float else x


def _changes_nothing(node: Node) -> bool:
    if node.name == "cat":  # as a cache does with its first keys
        filled = [x for x in node.args[0] if 0 not in x.shape]
        if len(filled) == 1 and filled[0].dtype == node.dtype:
            node.op, node.args = aten.alias.default, (filled[0],)
            return True
    keeps_order = node.name in ("reshape", "expand") or (node.name == "slice" and node.args[4] == 1)
    return keeps_order and _have_one_shape(node, node.args[0])


def _have_one_shape(a: Node, b: Node) -> bool:
    return len(a.shape) == len(b.shape) and all(map(are_equal, a.shape, b.shape))


def _fuse_attention(node: Node, users: Counter[Node]) -> None:
    """Turns `softmax(query @ key * scale + biases) @ value` into one op."""
    weights, value = node.args
    while weights.name == "to" and users[weights] == 1:
        weights = weights.args[0]
    rank = len(node.shape)
    if weights.name not in ("softmax", "_softmax") or users[weights] > 1 or rank not in (3, 4):
        return
    if len(weights.shape) != rank or weights.args[1] % rank != rank - 1:
        return
    scores, scale, biases = weights.args[0], 1.0, []
    while scores.name not in ("matmul", "bmm", "baddbmm"):
        if users[scores] > 1 or (step := _undo(scores, scale)) is None:
            return
        scores, scale, bias = step
        biases += [] if bias is None else [bias]
    if scores.name == "baddbmm":
        if scale != 1 or scores.kwargs.get("beta", 1) != 1 or type(scores.kwargs.get("alpha", 1)) not in (int, float):
            return
        scale, biases = scores.kwargs.get("alpha", 1), [*biases, scores.args[0]]
    query, key = scores.args[-2:]
    operands = query, key, value
    if users[scores] > 1 or not _have_one_shape(scores, weights) or any(x.dtype != node.dtype for x in operands):
        return
    if any(len(x.shape) != rank or not all(map(are_equal, x.shape[:-2], node.shape[:-2])) for x in operands):
        return
    order = [*range(rank - 2), rank - 1, rank - 2]
    key = Node(aten.permute.default, (key, order), {}, tuple(key.shape[dim] for dim in order), key.dtype)
    total = None
    for bias in biases:
        total = bias if total is None else _sum(total, bias)
    if total is not None and total.dtype != node.dtype:
        total = Node(aten.to.dtype, (total, node.dtype, False, False, None), {}, total.shape, node.dtype)
    node.op, node.args, node.kwargs = spelled_out_attention, (query, key, value, total, 0.0, False), {"scale": scale}


def spelled_out_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor | None,
    _p: float,
    _causal: bool,
    scale: float,
) -> torch.Tensor:
    """It takes the arguments of `scaled_dot_product_attention`, but gives NaN for a query that sees no key."""
    scores = query @ key.mT * scale
    return (scores if bias is None else scores + bias).softmax(-1) @ value


def _undo(scores: Node, scale: float) -> tuple[Node, float, Node | None] | None:
    """The scores before their last op, their scale, and the bias that it added."""
    if not scores.args or not isinstance(before := scores.args[0], Node) or not before.dtype.is_floating_point:
        return None
    if not _have_one_shape(before, scores) or scores.kwargs:
        return None
    other: Any = scores.args[1] if len(scores.args) > 1 else None
    if scores.name == "to":
        return before, scale, None
    if scores.name in ("mul", "div") and type(other) in (int, float) and other > 0:
        return before, scale * other if scores.name == "mul" else scale / other, None
    if scores.name == "add" and isinstance(other, Node) and other.dtype.is_floating_point and scale == 1:
        return before, scale, other
    if scores.name == "masked_fill" and scale == 1 and type(fill := scores.args[2]) is float and fill <= _ABSORBING:
        return before, scale, Node(_hiding, (other, fill, scores.dtype), {}, scores.args[1].shape, scores.dtype)
    return None


def _hiding(hidden: torch.Tensor, fill: float, dtype: torch.dtype) -> torch.Tensor:
    return hidden.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, fill)


def _sum(a: Node, b: Node) -> Node:
    rank = max(len(a.shape), len(b.shape))
    left, right = ((1,) * (rank - len(x.shape)) + x.shape for x in (a, b))
    shape = tuple(m if n == 1 else n for m, n in zip(left, right, strict=True))
    return Node(_add_biases, (a, b, dtype := torch.promote_types(a.dtype, b.dtype)), {}, shape, dtype)


def _add_biases(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A table that all items share is not repeated for a mask that hides nothing."""
    shape, terms = torch.broadcast_shapes(a.shape, b.shape), [unexpanded(a), unexpanded(b)]
    small, large = sorted(terms, key=torch.numel)
    return (small + large if small.any() else large).to(dtype).expand(shape)
