"""Attention, on operands wherever their products left them."""

import math
from typing import Any

import torch

from ...kernels.linear import DTYPES
from ..graph import Node
from ..lowering import Lowering, rule
from ..sizes import Size, are_equal
from ..steps import Attention, Grid, Heads, Mask
from ..views import Axis, Buffer, Columns, View, merged, regrouped, run_of


@rule("scaled_dot_product_attention spelled_out_attention")
def attend(
    low: Lowering,
    node: Node,
    query: Node,
    key: Node,
    value: Node,
    bias: Node | None,
    _dropout: float,
    is_causal: bool,
    scale: Size = None,
    enable_gqa: bool = False,
) -> View | None:
    rank = len(node.shape)
    if node.dtype not in DTYPES or rank not in (3, 4) or (is_causal and bias is not None):
        return None
    found = [_heads(low, x) if len(x.shape) == rank and 0 not in x.shape else None for x in (query, key, value)]
    if found[0] is None or found[1] is None or found[2] is None:
        return None
    (q, queries, view), (k, keys, _), (v, values, _) = found[0], found[1], found[2]
    is_alike = keys == values and are_equal(queries.items, keys.items) and k.heads == v.heads and not q.heads % k.heads
    if not is_alike or not are_equal(queries.items * q.heads, math.prod(node.shape[:-2])):
        return None
    if not (enable_gqa and rank == 4) and not all(map(are_equal, key.shape[:-2], query.shape[:-2])):
        return None
    given: Any = bias
    shape: tuple[Size, ...] = ()
    if bias is not None:
        shape = (1,) * (rank - len(bias.shape)) + bias.shape
        if rank == 3:
            shape = (*((1, 1) if shape[0] == 1 else (queries.items, q.heads)), *shape[1:])
        elif not are_equal(node.shape[1], q.heads):
            return None
        if low.sources[bias].is_late:
            if bias.dtype == torch.bool or node.name == "spelled_out_attention":  # see `Mask.needs_a_key`
                return None
            given = low.imported(bias, shape, shape, range(4), [], torch.float32).buffer
    mask = Mask(queries, keys, given, shape, is_causal, node.name == "spelled_out_attention")
    out, stats = Buffer(queries.space, q.heads * v.dim, node.dtype), Buffer(queries.space, 2 * q.heads, torch.float32)
    low.steps.append(Attention(out, q, k, v, mask, 1 / math.sqrt(q.dim) if scale is None else scale, stats))
    axes = [x for x in view.factors(range(rank - 2)) if isinstance(x, Axis)]
    factors = [*axes, *run_of(q.heads, v.dim), *view.dims[-2], *run_of(v.dim)]
    dims = regrouped(factors, node.shape, low.hints)
    return None if dims is None else View(out, dims)


def _heads(low: Lowering, x: Node) -> tuple[Heads, Grid, View] | None:
    """Before the length come the axes of the items, and then the heads. Heads that only repeat are left out."""
    rank, view = len(x.shape), low.views.get(x)
    if view is None or not _has_items_then_heads(view):
        view = low.arranged(x, [0, rank - 2], [1, 3] if rank == 4 else [2], in_order=True)
    if view is None:
        return None
    heads = merged([each for each in view.factors(range(rank - 2)) if isinstance(each, Columns)])
    features: Any = view.columns([-1])
    if len(heads) == 2 and isinstance(heads[1], Columns) and not heads[1].stride:
        heads.pop()
    if len(heads) > 1 or len(features) > 1 or any(each.stride != 1 for each in features):
        view = low.copied(view, range(rank))
        heads = merged([each for each in view.factors(range(rank - 2)) if isinstance(each, Columns)])
    head: Any = heads[0] if heads else Columns(1, 0)
    space = view.buffer.space
    grid = Grid(space, math.prod(space[: len(space) - len(view.dims[-2])]), (x.shape[-2],))
    return Heads(view.buffer, view.offset, head.size, head.stride, x.shape[-1]), grid, view


def _has_items_then_heads(view: View) -> bool:
    leading, length = view.factors(range(len(view.dims) - 2)), view.dims[-2]
    items = len(view.buffer.space) - len(length)
    numbers = [x.number if isinstance(x, Axis) else -1 for x in (*leading[:items], *length)]
    return numbers == list(range(len(view.buffer.space)))
