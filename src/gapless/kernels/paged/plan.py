"""The layout of a paged cache, and the tables that say which of its keys each query sees.

A token's keys and values, for all layers, are in one *slot*. A *page* has `PAGE` slots, and is laid out as
`(layers, key heads, PAGE, dim + value dim)`. A sequence lists its slots, so any number of sequences can share one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..offsets import Integers, running_sum, spans

PAGE_BITS = 5
PAGE = 1 << PAGE_BITS
PIECE = 48  # the most tokens of one task
# The columns of a table of pieces. A piece's tokens are the last ones of its keys, unless they attend to a source.
FIELDS = ("row", "tokens", "first_slot", "keys")
UNLIMITED = 2**30  # a window wider than any sequence


class Variant(NamedTuple):
    """What the code depends on."""

    dtype: torch.dtype
    heads: int  # of the keys
    group: int  # the query heads of each
    dim: int
    value_dim: int
    is_causal: bool
    has_bias: bool

    def __str__(self) -> str:
        heads = f"{self.heads} x {self.group} heads of {self.dim} and {self.value_dim}"
        return f"{self.dtype}, {heads}" + ", causal" * self.is_causal + ", bias" * self.has_bias

    @property
    def cells(self) -> int:
        """That a layer takes in a page."""
        return self.heads * PAGE * (self.dim + self.value_dim)


class Layer(NamedTuple):
    variant: Variant
    start: int  # within a page
    scale: float
    window: int = UNLIMITED  # how many keys a causal query sees, its own included
    bias: torch.Tensor | None = None  # fp32 `(query heads, reach)`: the last column is for a query's own key


class Memory(NamedTuple):
    """Pages come in blocks, so a cache grows without a copy."""

    blocks: Sequence[torch.Tensor]  # each `(pages, cells of a page)`
    pages: torch.Tensor  # how many elements each page lies past the start of the first block


class Reads(NamedTuple):
    pieces: torch.Tensor  # their number, and then the `FIELDS` of each
    slots: torch.Tensor  # of all the sequences, one after the other


def piece_table(tokens: Integers, keys: Integers, is_causal: bool) -> Integers:
    """For sequences with so many queries and keys. Their rows follow each other, and so do their slots."""
    rows, first_slots = running_sum(tokens)[:-1], running_sum(keys)[:-1]
    if tokens.max(initial=0) > PIECE:
        owner, number = spans(-(-tokens // PIECE))
        done = number * PIECE
        size = np.minimum(tokens[owner] - done, PIECE)
        later = tokens[owner] - done - size if is_causal else 0
        rows, tokens, first_slots, keys = rows[owner] + done, size, first_slots[owner], keys[owner] - later
    table = np.empty(1 + len(FIELDS) * len(rows), np.int64)
    table[0] = len(rows)
    table[1:].reshape(-1, len(FIELDS)).T[:] = rows, tokens, first_slots, keys
    return table
