"""Lays out a step: which tokens are computed, in which passes, and which keys each one sees."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..kernels.offsets import Integers, running_sum, spans
from ..kernels.paged import Memory, piece_table
from .work import Keys, Work

NO_SLOTS = np.empty(0, np.int64)


@dataclasses.dataclass(eq=False)
class Source:
    """An item's rows of an encoder's output, until their keys and values are in `slots`."""

    states: torch.Tensor | None
    slots: Integers = dataclasses.field(default_factory=lambda: NO_SLOTS)


class Sequence(NamedTuple):
    """It never changes, so beams may continue one in several ways."""

    pending: list[int]  # ids that are still to be computed
    padding: int = 0  # on its left in the stock batch
    source: Source | None = None
    slots: Integers = NO_SLOTS  # of the tokens before the pending ones

    def then(self, token: int) -> Sequence:
        return Sequence([token], self.padding, self.source, self.slots)


def common_start(a: list[int], b: list[int]) -> int:
    size = min(len(a), len(b))
    differences = np.flatnonzero(np.not_equal(a[:size], b[:size]))
    return int(differences[0]) if len(differences) else size


def passes(
    sequences: list[Sequence], counts: Integers, ids: Integers, most: int, memory: Memory, sources: Memory
) -> Iterator[Work]:
    """The sequences have all their slots, of which the last `counts` are for the `ids`. Passes are equally long."""
    lengths, rows = np.array([len(x.slots) for x in sequences]), running_sum(counts)
    slots, first_slots = np.concatenate([x.slots for x in sequences]), running_sum(lengths)
    owners, places = spans(counts)
    positions = places + (lengths - counts)[owners]
    columns, new = positions + np.array([x.padding for x in sequences])[owners], slots[first_slots[owners] + positions]
    number = -(-len(ids) // most)
    for n in range(number):
        start, stop = n * len(ids) // number, (n + 1) * len(ids) // number
        first, last = owners[start], owners[stop - 1] + 1
        ends = np.minimum(rows[first + 1 : last + 1], stop)
        tokens, later = ends - np.maximum(rows[first:last], start), rows[first + 1 : last + 1] - ends
        own = Keys(memory, piece_table(tokens, lengths[first:last] - later, True), slots[first_slots[first] :])
        source = _source_keys(sequences[first:last], tokens, sources) if sequences[0].source else None
        part, wanted = slice(start, stop), ends[later == 0] - 1 - start
        yield Work(ids[part], positions[part], columns[part], new[part], wanted, own, source)


def _source_keys(sequences: list[Sequence], tokens: Integers, memory: Memory) -> Keys:
    """Neighbours with one source, as beams are, read it together."""
    sources = [x.source for x in sequences if x.source]
    starts = [n for n, source in enumerate(sources) if n == 0 or source is not sources[n - 1]]
    slots = [sources[n].slots for n in starts]
    pieces = piece_table(np.add.reduceat(tokens, starts), np.array(list(map(len, slots))), False)
    return Keys(memory, pieces, np.concatenate(slots))
