"""Reductions: along a row's columns, or over the rows of each item."""

import math
from typing import Any

import torch

from ...kernels.linear import DTYPES
from ...kernels.rowwise import Formula, apply
from ..frame import Frame
from ..graph import Node
from ..lowering import Lowering
from ..steps import Grid, Map, Pick, Read, RowIndex
from ..views import Axis, Buffer, Columns, View, contiguous_strides, run_of
from .formulas import formula_rule, mean


@formula_rule("sum mean amax")
def reduce(low: Lowering, node: Node, x: Node, dims: Any = None, keepdim: bool = False, **_: Any) -> View | None:
    view = low.views.get(x)
    if view is None or not dims or x.dtype not in DTYPES:
        return None
    dims = sorted(dim % len(x.shape) for dim in dims)
    if len(dims) == 1 and view.columns(dims):
        frame = Frame(low, x.shape, [x], dims[0])
        value, size = frame.read(x), frame.shape[-1]
        formula = mean(value, size) if node.name == "mean" else Formula(node.name, (value,), size)
        result: View | None = frame.result(formula, node.dtype, reduced=dims[0])
    else:
        result = _over_items(low, view, dims, node.name, node.dtype)
    if result is None or keepdim:
        return result
    return result._replace(dims=tuple(dim for n, dim in enumerate(result.dims) if n not in dims))


@formula_rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def pool_all(low: Lowering, node: Node, x: Node, sizes: list[Any]) -> View | None:
    if x not in low.views or any(size != 1 for size in sizes):
        return None
    return _over_items(low, low.views[x], list(range(len(x.shape)))[-len(sizes) :], "mean", node.dtype)


def _over_items(low: Lowering, view: View, dims: list[int], how: str, dtype: torch.dtype) -> View | None:
    """The dims must be the last axes. They stay, with the size 1."""
    factors, space = view.factors(dims), view.buffer.space
    kept = len(space) - len(factors)
    if sorted(x.number if isinstance(x, Axis) else -1 for x in factors) != list(range(kept, len(space))):
        return None
    others = [dim for dim in range(len(view.dims)) if dim not in dims]
    columns = [x for x in view.factors(others) if isinstance(x, Columns)]
    if [x.stride for x in columns] != contiguous_strides([x.size for x in columns]):
        view = low.copied(view, others)
    out = Buffer(space[:kept], math.prod(x.size for x in columns), dtype)
    grid = Grid(space, math.prod(space[:kept]), space[kept:])
    low.steps.append(Map(out, Formula("read", (), Read(view.buffer, view.offset, (1,))), (out.width,), (how, grid)))
    return View(out, tuple(() if n in dims else dim for n, dim in enumerate(view.dims)))


@formula_rule("group_norm")
def group_norm(
    low: Lowering, node: Node, x: Node, groups: int, weight: Node | None, bias: Node | None, eps: float, _: bool
) -> View | None:
    """Two passes find each item's mean and variance, and a third applies them."""
    rank, channels = len(x.shape), x.shape[1]
    view = low.arranged(x, [0, *range(2, rank)], [1], in_order=True) if x in low.views else None
    if view is None or rank < 3:
        return None
    view = low.in_a_row(view, [1])
    space, kept, size = view.buffer.space, len(view.dims[0]), channels // groups
    grid = Grid(space, math.prod(space[:kept]), space[kept:])
    index = RowIndex(space[:kept], space, tuple(map(Pick, range(kept)))) if kept else None

    def of_groups(formula: Formula, finish: Any) -> Formula:
        """Its mean over each item's group, for each channel."""
        means = Buffer(space[:kept], channels, torch.float32)
        low.steps.append(Map(means, formula, (channels,), ("mean", grid)))
        each = Formula("read", (), Read(means, 0, (size, 1) if size > 1 else (1,)))
        shape = (groups, size) if size > 1 else (channels,)
        result = low.mapped(finish(mean(each, size) if size > 1 else each), shape, space[:kept], torch.float32)
        return Formula("read", (), Read(result, 0, (1,), index))

    value = Formula("read", (), Read(view.buffer, view.offset, (1,)))
    centred = apply("sub", value, of_groups(value, lambda found: found))
    inverse = of_groups(
        apply("mul", centred, centred), lambda found: apply("div", 1, apply("sqrt", apply("add", found, eps)))
    )
    formula = apply("mul", centred, inverse)
    for op, vector in (("mul", weight), ("add", bias)):
        if vector is not None:
            buffer = low.imported(vector, vector.shape, vector.shape, [], [0], torch.float32).buffer
            formula = apply(op, formula, Formula("read", (), Read(buffer, 0, (1,))))
    return View(low.mapped(formula, (channels,), space, node.dtype), view.with_dim(1, run_of(channels)).dims)
