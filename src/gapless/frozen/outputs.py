"""A run's results as the tensors that the stock call returns."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..padded import Modes
from ..padded.outputs import lazy
from ..padded.rows import Rows as Known
from ..padded.values import Packed, from_rows, unpacked
from .binding import Binding, Results
from .graph import Node
from .moves import as_ragged, exporter, in_memory_order, row_values
from .sizes import value_of
from .views import axis_dims

Complete = Callable[[], list[Any]]  # gives all the outputs, with their padding
Make = Callable[[Results, Complete | None], Any]


def output_makers(binding: Binding) -> list[Make]:
    """One for each leaf of the output. With no way to complete it, padding holds zeros."""
    makers, seen = [], set()
    for number, leaf in enumerate(binding.program.leaves):
        view = binding.program.views.get(leaf) if isinstance(leaf, Node) else None
        is_shared = view is None or view.buffer.owner in seen or view.buffer.owner in binding.program.imported
        seen.add(view and view.buffer.owner)
        makers.append(_maker(binding, number, is_shared))
    return makers


def _maker(binding: Binding, number: int, must_copy: bool) -> Make:
    """An output must share no memory with another, an input, or anything that later calls use."""
    program, rows = binding.program, binding.rows
    leaf, order = program.leaves[number], program.orders[number]
    if not isinstance(leaf, Node):
        size = value_of(leaf, rows.values)
        return lambda results, complete: size
    view = program.views.get(leaf)
    if view is None:
        return lambda results, complete: in_memory_order(results[leaf], order, must_copy)
    owner, space = view.buffer.owner, view.buffer.space
    if space not in rows.kept and not rows.is_ragged(space):
        export = exporter(view, rows)
        return lambda results, complete: in_memory_order(export(results[owner]), order, must_copy)
    dims, count = axis_dims(view) or [], rows.count(space)

    def make(results: Results, complete: Complete | None) -> torch.Tensor:
        values = row_values(view, results[owner], count)
        values = values.clone() if must_copy else values
        if space not in rows.kept:
            return as_ragged(values, view, dims, rows)
        value = from_rows(values, Known.of(rows.kept[space].reshape(rows.shape(space))), dims, rows.shape(leaf.shape))
        assert isinstance(value, Packed)
        if complete is None:
            return in_memory_order(unpacked(value), order, False)
        return lazy(value, functools.partial(_leaf, complete, number), Modes.now(values.device))

    return make


def _leaf(complete: Complete, number: int) -> torch.Tensor:
    return complete()[number]
