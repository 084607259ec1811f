"""What the forward and the backward kernel share: their arguments, their tiling and the scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ....dtypes import compute_dtype
from ....jit import Builder, Matrix, Pointer, Target, Value, maximum, minimum, round_up, where
from ....jit.tiles import load_tile, multiply, new_tile, register_tile
from ...dropout.cpu import Dropper
from ...memory import unit_stride
from ..plan import FIELDS, PAIR_STRIDES, Variant
from .factors import Factors, PairedFactors


class Tiling(NamedTuple):
    queries: int  # in a tile of scores
    keys: int
    resident: int  # queries (forward) or keys (backward) that stay in L2 while the others stream past


def tiling(target: Target, variant: Variant, operands: int) -> Tiling:
    """Whole register tiles, such that the scores fill about half of L1 and the resident rows about all of L2."""
    size = compute_dtype(variant.dtype).itemsize
    height, width = register_tile(target)
    queries = round_up(8 * height, width * target.vector_bytes // size)
    keys = round_up(target.l1_bytes // (2 * size * queries), 4 * height)
    rows = target.l2_bytes // (operands * size * (variant.dim + variant.value_dim + 1))
    unit = queries if operands == 1 else keys
    return Tiling(queries, keys, min(max(rows // unit, 1), 20) * unit)


class Heads:
    """A `(total, heads, dim)` argument."""

    def __init__(self, k: Builder, name: str, dtype: torch.dtype) -> None:
        self._data, self._row, self._head = (
            k.pointer(name, dtype),
            k.integer(f"{name}_row"),
            k.integer(f"{name}_head"),
        )

    @staticmethod
    def arguments(**tensors: torch.Tensor) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, tensor in tensors.items():
            tensor = found[name] = unit_stride(tensor)
            found[f"{name}_row"], found[f"{name}_head"], _ = tensor.stride()
        return found

    def at(self, row: Value, head: Value) -> Matrix:
        return Matrix(self._data + (row * self._row + head * self._head), self._row)

    def heads_at(self, row: Value, head: Value) -> Matrix:
        """A matrix whose rows are the heads from this one on."""
        return Matrix(self.at(row, head).data, self._head)


class Pairs:
    """An argument with an entry for each query and key: dense with four dims, or packed as `(pairs, heads)`."""

    def __init__(self, k: Builder, name: str, dtype: torch.dtype) -> None:
        self._data, self._strides = k.pointer(name, dtype), [k.integer(f"{name}_{s}") for s in PAIR_STRIDES]

    def of(self, task: SimpleNamespace, head: Value) -> Matrix:
        """One head of the task's item, as (keys, queries)."""
        item, per_head, query, key, pair = self._strides
        start = task.item * item + task.pair_start * pair + head * per_head
        return Matrix(self._data + start, key, query + task.keys * pair)


class Block(NamedTuple):
    """A tile of scores: its first query and key within the item, and how many of each."""

    query: Value
    queries: Value
    key: Value
    keys: Value


class Attention:
    """The arguments and the steps that forward and backward share."""

    def __init__(self, k: Builder, variant: Variant, operands: int) -> None:
        self.k, self.variant, self.tiling = k, variant, tiling(k.target, variant, operands)
        self.dtype, self.lanes = compute_dtype(variant.dtype), k.lanes(variant.dtype)
        self.query, self.key, self.value, self.out = (
            Heads(k, n, variant.dtype) for n in ("query", "key", "value", "out")
        )
        self.heads, self.group, self.before, self.after = map(k.integer, ("heads", "group", "before", "after"))
        self.scale = k.real("scale", self.dtype)
        self.is_paired = variant.dtype == torch.bfloat16 and k.target.multiplies_pairs
        self.factors = PairedFactors(k, self.tiling.queries) if self.is_paired else Factors(k, self.dtype)
        # The scale goes into the queries as they are loaded, or else into what is made from them.
        self.early_scale = None if self.is_paired else self.scale
        self.late_scale = self.scale if self.is_paired else None
        self.scores = new_tile(k, self.dtype, self.tiling.keys, self.tiling.queries)
        self._table, self._stats, self._total = (
            k.pointer("table", torch.int64),
            k.pointer("stats", self.dtype),
            k.integer("total"),
        )
        if variant.bias is not None:
            self._bias = Pairs(k, "bias", variant.bias)
            self._bias_tile = new_tile(k, self.dtype, self.tiling.keys, self.tiling.queries)
        if variant.dropout:
            self._dropper = Dropper(k, self.dtype)
            self._column_keys = k.scratch(torch.int32, self.tiling.keys + self.lanes)

    @contextmanager
    def tasks(self) -> Iterator[SimpleNamespace]:
        with self.factors.prepared(), self.k.tasks() as number:
            yield SimpleNamespace(**{name: self._table[number * len(FIELDS) + i] for i, name in enumerate(FIELDS)})

    def stats(self, row: Value, head: Value) -> tuple[Pointer, Pointer]:
        """Each query's largest score, and 1 / its sum. As one logarithm, a mask of -1e9 would swallow the sum."""
        peaks = self._stats + (2 * head * self._total + row)
        return peaks, peaks + self._total

    def visible(self, first: Value, count: Value, start: Value, stop: Value) -> tuple[Value, Value]:
        """The part of keys [start, stop) that any of `count` queries from `first` on can see.

        It begins a whole number of pairs after `start`.
        """
        skipped = maximum(first - self.before - start, 0)
        return start + skipped - skipped % self.factors.step, minimum(stop, first + count + self.after)

    def score(self, task: SimpleNamespace, head: Value, keys: Matrix, queries: Matrix, block: Block) -> None:
        """Fills the tile of scores: products, plus the bias, with -inf outside the window."""
        k, scores = self.k, self.scores
        multiply(k, scores, keys, queries, block.keys, self.variant.dim, block.queries, False)
        if self.variant.bias is not None:
            bias = self._bias.of(task, head).at(block.key, block.query)
            load_tile(k, self._bias_tile, bias, block.keys, block.queries)
        if self.variant.bias is not None or self.late_scale is not None:
            with k.loop(0, block.keys) as j, k.loop(0, block.queries, self.lanes) as i:
                score = scores.at(j).data.load(i)
                score = score if self.late_scale is None else score * self.late_scale
                score = score if self.variant.bias is None else score + self._bias_tile.at(j).data.load(i)
                scores.at(j).data.store(i, score)
        lead = block.key - block.query  # how far the first key is ahead of the first query
        with k.when((lead + block.keys - 1 > self.after) | (lead - block.queries + 1 < -self.before)):
            with k.loop(0, block.keys) as j, k.loop(0, block.queries, self.lanes) as i:
                ahead = lead + j - i
                late = k.first_lanes(ahead - self.after, self.lanes)
                seen = k.first_lanes(ahead + self.before + 1, self.lanes) & ~late
                scores.at(j).data.store(i, where(seen, scores.at(j).data.load(i), -torch.inf))
        if self.variant.dropout:
            with k.loop(0, block.keys, self.lanes) as j:
                column = k.iota(self.lanes) + (block.key + j).to(torch.int32)
                self._column_keys.store(j, self._dropper.column_key(column))

    def dropout_key(self, row: Value, head: Value) -> Value | None:
        """The generator's keys for a vector of queries."""
        if not self.variant.dropout:
            return None
        rows = self.k.iota(self.lanes) + row.to(torch.int32)
        return self._dropper.row_key(rows * self.heads.to(torch.int32) + head.to(torch.int32))

    def dropped(self, row_key: Value | None, j: Value, *values: Value) -> list[Value]:
        """`values` after dropout, for key `j` of the block that was last scored."""
        if row_key is None:
            return list(values)
        factor = self._dropper.factor(row_key, self._column_keys[j])
        return [value * factor for value in values]


def finite(peak: Value) -> Value:
    """What to subtract from scores. While a query has seen only -inf, that must not be -inf too."""
    return where(peak.equals(-torch.inf), 0.0, peak)
