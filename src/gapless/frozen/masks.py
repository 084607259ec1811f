"""Reads attention's masks before any kernel runs: which rows are padding, and what is left for the kernel to add.

A key that no query sees changes no other row, so its own row need not be computed.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from .graph import Uncapturable
from .rows import Rows
from .steps import Grid, Mask
from .views import Space

_HIDDEN = -1e4  # a bias of this or less leaves a key no weight, beside a key with a bias near 0
_VISIBLE = -1e3
_LEAST_PADDING = 0.02  # with less, outputs whose padding is computed on demand cost more than they save


class Sight(NamedTuple):
    """A mask for the attention kernel. Each item takes the leading corner of the bias."""

    bias: torch.Tensor | None
    is_causal: bool


def find_padding(rows: Rows, biases: dict[Mask, torch.Tensor | None], spaces: Collection[Space]) -> None:
    """Fills `rows.kept`, for those of the spaces that have enough padding."""
    kept: dict[Space, Any] = {}
    for mask, bias in biases.items():
        space, shape = mask.keys.space, rows.shape((mask.keys.items, *mask.keys.sizes))
        if space in spaces:
            seen = np.True_ if bias is None else _is_seen(bias).numpy()
            kept[space] = kept.get(space, False) | np.broadcast_to(seen, shape).ravel()
    rows.kept.update({space: x for space, x in kept.items() if 0 < x.mean() <= 1 - _LEAST_PADDING})
    for mask, bias in biases.items():
        # A query whose keys are all hidden by a finite bias weighs them all, the padding too.
        weighs_padding = mask.keys.space in rows.kept and bias is not None and bias.is_floating_point()
        is_blind = weighs_padding and bias is not None and _has_blind_query(rows, mask, bias, _VISIBLE)
        if is_blind or (mask.is_causal and mask.queries.space in rows.kept):
            rows.kept.clear()


def _is_seen(bias: torch.Tensor) -> torch.Tensor:
    """`(items, keys)`"""
    return bias.any((1, 2)) if bias.dtype == torch.bool else ~(bias.amax((1, 2)) <= _HIDDEN)


def _has_blind_query(rows: Rows, mask: Mask, bias: torch.Tensor, limit: float) -> bool:
    is_blind = (bias.amax(3) <= limit).any(1).numpy()
    return bool((is_blind & _kept(rows, mask.queries)[:, : is_blind.shape[1] if is_blind.shape[1] > 1 else None]).any())


def _kept(rows: Rows, grid: Grid) -> np.ndarray[Any, Any]:
    """`(items, length)`: the places that have a row."""
    if grid.space in rows.kept:
        return rows.kept[grid.space].reshape(rows.shape((grid.items, *grid.sizes)))
    lengths = rows.sizes(grid)
    return np.arange(lengths.max(initial=0)) < lengths


def sight_of(rows: Rows, mask: Mask, bias: torch.Tensor | None) -> Sight:
    """The bias is `(items, heads, queries, keys)` with the padding, of which any size may be 1."""
    if bias is None:
        return Sight(None, mask.is_causal)
    if mask.needs_a_key and _has_blind_query(Rows(rows.items, rows.ragged), mask, bias, -math.inf):
        raise Uncapturable("a query sees no key, for which softmax gives NaN")
    real = []
    for dim, grid in ((2, mask.queries), (3, mask.keys)):
        kept = _kept(rows, grid)
        lengths = kept.sum(axis=1, keepdims=True)
        leading = np.arange(lengths.max(initial=0)) < lengths
        if bias.size(dim) > 1 and not np.array_equal(kept[:, : leading.shape[1]], leading):
            places = torch.from_numpy(np.argsort(~kept, axis=1, kind="stable"))
            bias = bias.take_along_dim(places.view(len(places), 1, *((-1, 1) if dim == 2 else (1, -1))), dim)
        bias = bias.narrow(dim, 0, min(bias.size(dim), leading.shape[1]))
        real.append(leading)
    if bias.size(1) == 1:
        pairs = real[0][:, :, None] & real[1][:, None, :]
        clear = (bias if bias.dtype == torch.bool else bias == 0)[:, 0].numpy()
        if not (pairs & ~clear).any():
            return Sight(None, False)
        earlier = np.tri(*pairs.shape[1:], dtype=np.bool_)
        hidden = ~clear if bias.dtype == torch.bool else (bias <= _HIDDEN)[:, 0].numpy()
        if not (pairs & ~np.where(earlier, clear, hidden)).any():
            return Sight(None, True)
    bias = torch.where(bias, 0.0, -math.inf) if bias.dtype == torch.bool else bias
    return Sight(bias.float().mT.contiguous().mT, False)  # the kernel has the queries along its lanes
