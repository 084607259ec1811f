"""Finds the one program of which each sample's recording is an instance."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from ..layout import Layout
from ..trees import leaves, mapped
from .operators import TABLES
from .rehearsal import Result, Untraceable

_COUNTS = {"total": lambda x: x.total, "longest": lambda x: x.longest[0], "items": lambda x: x.batch}
_LARGEST_CONSTANT = 256


@dataclasses.dataclass(frozen=True)
class Count:
    """`factor * count + shift`, for the count of this name of the graph's batch of this number."""

    batch: int
    name: str
    factor: int
    shift: int


@dataclasses.dataclass(frozen=True)
class Table:
    """One of `operators.TABLES`, for the graph's batch of this number."""

    batch: int
    name: str
    shape: tuple[int | Count, ...]
    dtype: torch.dtype


def depends_on_lengths() -> Untraceable:
    return Untraceable("it is planned from the items' lengths, in a way that the graph can't compute")


def general(trees: Sequence[Any], layouts: Sequence[Sequence[Layout]]) -> Any:
    """The tree of each sample as one, with a `Count` or a `Table` where they differ.

    `layouts[batch][sample]` are those of the graph's batches.
    """
    skeletons = [mapped(lambda _: None, tree) for tree in trees]
    if any(skeleton != skeletons[0] for skeleton in skeletons):
        raise depends_on_lengths()
    columns = iter(zip(*map(leaves, trees), strict=True))
    return mapped(lambda _: _leaf(next(columns), layouts), trees[0])


def _leaf(found: Sequence[Any], layouts: Sequence[Sequence[Layout]]) -> Any:
    first = found[0]
    if all(isinstance(x, int | np.integer) and not isinstance(x, bool) for x in found):
        return _count([int(x) for x in found], layouts)
    if any(type(x) is not type(first) for x in found):
        raise depends_on_lengths()
    if isinstance(first, torch.Tensor):
        return _table(found, layouts)
    if isinstance(first, Result):
        agree = all(x.position == first.position for x in found)
    elif isinstance(first, Node):
        agree = all(x is first for x in found)
    else:
        agree = all(repr(x) == repr(first) for x in found)  # NaN too
    if not agree:
        raise depends_on_lengths()
    return first


def _count(found: list[int], layouts: Sequence[Sequence[Layout]]) -> int | Count:
    if len(set(found)) == 1:
        return found[0]
    for name, count_of in _COUNTS.items():
        for batch, samples in enumerate(layouts):
            counts = [count_of(layout) for layout in samples]
            if counts[0] == counts[1]:
                continue
            factor = (found[1] - found[0]) // (counts[1] - counts[0])
            shift = found[0] - factor * counts[0]
            if found == [factor * count + shift for count in counts]:
                return Count(batch, name, factor, shift)
    raise depends_on_lengths()


def _table(found: Sequence[torch.Tensor], layouts: Sequence[Sequence[Layout]]) -> Table | torch.Tensor:
    first = found[0]
    if any(x.dtype != first.dtype for x in found):
        raise depends_on_lengths()
    if first.numel() <= _LARGEST_CONSTANT and all(torch.equal(x, first) for x in found):
        return first
    for name, table_of in TABLES.items():
        for batch, samples in enumerate(layouts):
            pairs = zip(found, samples, strict=True)
            if all(np.array_equal(x.flatten().double().numpy(), table_of(layout)) for x, layout in pairs):
                return Table(batch, name, general([tuple(x.shape) for x in found], layouts), first.dtype)
    raise depends_on_lengths()
