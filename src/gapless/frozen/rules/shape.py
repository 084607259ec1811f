"""Ops that only say where cells are."""

from typing import Any

from ...kernels.linear import DTYPES
from ...kernels.rowwise import Formula
from ..graph import Node
from ..lowering import Lowering, rule
from ..sizes import Size, is_symbolic
from ..steps import Pick, Read, RowIndex
from ..views import Axis, Columns, Dim, View, contiguous_strides, regrouped, run_of


@rule("permute")
def permute(low: Lowering, node: Node, x: Node, order: list[int]) -> View | None:
    view = low.views.get(x)
    return view and view._replace(dims=tuple(view.dims[dim] for dim in order))


@rule("reshape")
def reshape(low: Lowering, node: Node, x: Node, _: Any) -> View | None:
    view = low.views.get(x)
    if view is None:
        return None
    dims = regrouped(view.factors(), node.shape, low.hints)
    if dims is None and view.buffer.dtype in DTYPES:  # runs of columns may merge once they are in order
        view = low.copied(view, range(len(x.shape)))
        dims = regrouped(view.factors(), node.shape, low.hints)
    return None if dims is None else view._replace(dims=dims)


@rule("expand")
def expand(low: Lowering, node: Node, x: Node, *_: Any) -> View | None:
    view = low.views.get(x)
    if view is None:
        return None
    pairs = list(zip(((),) * (len(node.shape) - len(x.shape)) + view.dims, node.shape, strict=True))
    if any(not dim and is_symbolic(size) for dim, size in pairs):
        return None
    return view._replace(dims=tuple(dim or run_of(size, 0) for dim, size in pairs))


@rule("slice")
def cut(low: Lowering, node: Node, x: Node, dim: int, start: Size, _: Size, step: Size) -> View | None:
    return _part(low, x, dim, start or 0, node.shape[dim], step)


@rule("narrow")
def narrow(low: Lowering, node: Node, x: Node, dim: int, start: Size, _: Size) -> View | None:
    return _part(low, x, dim, start, node.shape[dim], 1)


@rule("select")
def select(low: Lowering, node: Node, x: Node, dim: int, index: Size) -> View | None:
    view = _part(low, x, dim, index, 1, 1)
    return view and view.with_dim(dim % len(x.shape))


def _part(low: Lowering, x: Node, dim: int, start: Any, size: Size, step: Size) -> View | None:
    view, dim = low.views.get(x), dim % len(x.shape)
    if view is None or isinstance(start, Node) or is_symbolic(step):
        return None
    if not view.dims[dim]:
        return view if size == 1 else None
    if len(view.dims[dim]) == 1 and isinstance(axis := view.dims[dim][0], Axis):
        return _take(low, view, dim, axis, Pick(None, start, step), size)
    columns = view.columns([dim])
    if columns is None or len(columns) > 1 or is_symbolic(start) or is_symbolic(size):
        return None
    first = max(start + columns[0].size, 0) if start < 0 else start
    return view.with_dim(dim, run_of(size, columns[0].stride * step), offset=first * columns[0].stride)


def _take(low: Lowering, view: View, dim: int, axis: Axis, pick: Pick, size: Size) -> View | None:
    """Some positions along an axis are rows of another space, so they are copied."""
    if view.buffer.dtype not in DTYPES:
        return None
    source = view.buffer.space
    kept = [n for n in range(len(source)) if n != axis.number or size != 1]
    target = tuple(size if n == axis.number else source[n] for n in kept)
    picks = [Pick(kept.index(n) if n in kept else None) for n in range(len(source))]
    picks[axis.number] = pick._replace(axis=picks[axis.number].axis)
    columns = sorted((x for x in view.factors() if isinstance(x, Columns) and x.stride), key=lambda x: -x.stride)
    shape = tuple(x.size for x in columns) or (1,)
    read = Read(
        view.buffer, view.offset, tuple(x.stride for x in columns) or (0,), RowIndex(source, target, tuple(picks))
    )
    strides = dict(zip(columns, contiguous_strides(shape), strict=False))

    def renumbered(factors: Dim) -> Dim:
        return tuple(
            Axis(kept.index(x.number), target[kept.index(x.number)])
            if isinstance(x, Axis)
            else Columns(x.size, strides.get(x, 0))
            for x in factors
            if isinstance(x, Columns) or x.number in kept
        )

    return View(
        low.mapped(Formula("read", (), read), shape, target, view.buffer.dtype), tuple(map(renumbered, view.dims))
    )
