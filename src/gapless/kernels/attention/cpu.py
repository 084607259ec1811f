"""Fused, tiled attention for CPUs.

Scores are held as (keys, queries) with the queries along the lanes, so a softmax needs no horizontal
operation and any head size works. Operands are copied into tiles first: a head's rows lie kilobytes apart
and would evict each other from L1, and the copy also converts halves. Scratch memory has a fixed size.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ...jit import (
    Builder,
    Pointer,
    Target,
    Value,
    compute_dtype,
    current_target,
    exp,
    kernel,
    maximum,
    minimum,
    round_up,
    where,
)
from ...jit.tiles import (
    Matrix,
    clear_tile,
    load_tile,
    multiply,
    new_tile,
    register_tile,
    store_tile,
)
from ..dropout.cpu import Dropper
from ..memory import new_result, unit_stride
from ..offsets import Offsets
from .plan import FIELDS, Problem, backward_plan, forward_plan


class Variant(NamedTuple):
    """What a model fixes, and so what the code is specialised on."""

    dtype: torch.dtype
    dim: int
    value_dim: int
    bias: torch.dtype | None
    dropout: bool

    def __str__(self) -> str:
        dims = str(self.dim) if self.dim == self.value_dim else f"{self.dim} and {self.value_dim}"
        return (
            f"{self.dtype}, heads of {dims}" + ", bias" * (self.bias is not None) + ", dropout" * self.dropout
        )


class Tiling(NamedTuple):
    queries: int  # in a tile of scores
    keys: int
    resident: int  # queries (forward) or keys (backward) that stay in L2 while the others stream past


def tiling(target: Target, variant: Variant, operands: int) -> Tiling:
    """Whole register tiles, such that the scores fill about half of L1 and the resident rows half of L2."""
    size = compute_dtype(variant.dtype).itemsize
    height, width = register_tile(target)
    queries = round_up(8 * height, width * target.vector_bytes // size)
    keys = round_up(target.l1_bytes // (2 * size * queries), 4 * height)
    rows = target.l2_bytes // (2 * operands * size * (variant.dim + variant.value_dim + 1))
    unit = queries if operands == 1 else keys
    return Tiling(queries, keys, min(max(rows // unit, 1), 10) * unit)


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


class Pairs:
    """An argument with an entry for each query and key: dense with four dims, or packed as `(pairs, heads)`."""

    _STRIDES = ("item", "head", "query", "key", "pair")

    def __init__(self, k: Builder, name: str, dtype: torch.dtype) -> None:
        self._data, self._strides = k.pointer(name, dtype), [k.integer(f"{name}_{s}") for s in self._STRIDES]

    @classmethod
    def arguments(cls, name: str, tensor: torch.Tensor) -> dict[str, Any]:
        strides = [
            0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        strides = [*strides, 0] if tensor.dim() == 4 else [0, strides[1], 0, strides[0], strides[0]]
        return {name: tensor} | {
            f"{name}_{s}": stride for s, stride in zip(cls._STRIDES, strides, strict=True)
        }

    def of(self, task: SimpleNamespace, head: Value) -> Matrix:
        """One head of the task's item, as (keys, queries)."""
        item, per_head, query, key, pair = self._strides
        start = task.item * item + task.pair_start * pair + head * per_head
        return Matrix(self._data + start, key, query + task.keys * pair)


class Attention:
    """The arguments and the steps that forward and backward share."""

    def __init__(self, k: Builder, variant: Variant, operands: int) -> None:
        self.k, self.variant, self.tiling = k, variant, tiling(k.target, variant, operands)
        self.dtype, self.lanes = compute_dtype(variant.dtype), k.lanes(variant.dtype)
        self.query, self.key, self.value, self.out = (
            Heads(k, n, variant.dtype) for n in ("query", "key", "value", "out")
        )
        self.heads, self.group, self.before, self.after = map(
            k.integer, ("heads", "group", "before", "after")
        )
        self.scale = k.real("scale", self.dtype)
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
        with self.k.tasks() as number:
            yield SimpleNamespace(
                **{name: self._table[number * len(FIELDS) + i] for i, name in enumerate(FIELDS)}
            )

    def stats(self, row: Value, head: Value) -> tuple[Pointer, Pointer]:
        """Each query's largest score, and 1 / its sum. As one logarithm, a mask of -1e9 would swallow the sum."""
        peaks = self._stats + (2 * head * self._total + row)
        return peaks, peaks + self._total

    def visible(self, first: Value, count: Value, start: Value, stop: Value) -> tuple[Value, Value]:
        """The part of keys [start, stop) that any of `count` queries from `first` on can see."""
        return maximum(start, first - self.before), minimum(stop, first + count + self.after)

    def score(
        self, task: SimpleNamespace, head: Value, keys: Matrix, queries: Matrix, block: "Block"
    ) -> None:
        """Fills the tile of scores: products, plus the bias, with -inf outside the window."""
        k, scores = self.k, self.scores
        multiply(k, scores, keys, queries, block.keys, self.variant.dim, block.queries, False)
        if self.variant.bias is not None:
            bias = self._bias_tile
            load_tile(
                k, bias, self._bias.of(task, head).at(block.key, block.query), block.keys, block.queries
            )
            with k.loop(0, block.keys) as j, k.loop(0, block.queries, self.lanes) as i:
                scores.at(j).data.store(i, scores.at(j).data.load(i) + bias.at(j).data.load(i))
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


class Block(NamedTuple):
    """A tile of scores: its first query and key within the item, and how many of each."""

    query: Value
    queries: Value
    key: Value
    keys: Value


@kernel
def attention_forward(k: Builder, variant: Variant) -> None:
    """A task's queries stay resident while blocks of keys stream past, with a running softmax."""
    a = Attention(k, variant, operands=1)
    dim, value_dim, dtype, lanes, (tile, key_tile, resident) = (
        variant.dim,
        variant.value_dim,
        a.dtype,
        a.lanes,
        a.tiling,
    )
    panel_rows = round_up(dim, lanes)
    panels = new_tile(k, dtype, resident // tile * panel_rows, tile)  # each tile's queries, transposed
    keys, values = new_tile(k, dtype, key_tile, dim), new_tile(k, dtype, key_tile, value_dim)
    outputs = new_tile(k, dtype, resident, value_dim)
    peaks, sums, decays = k.scratch(dtype, resident), k.scratch(dtype, resident), k.scratch(dtype, tile)

    def soften(row: Value, head: Value, at: Value, block: Block) -> None:
        """Turns scores into weights, and leaves in `decays` what the earlier outputs must shrink by."""
        with k.loop(0, block.queries, lanes) as i:
            column, old = a.scores.at(0, i), peaks.load(at + i)
            peak, total = k.variable(old), k.variable(k.vector(0, dtype))
            with k.loop(0, block.keys, unroll=4) as j:
                peak.set(maximum(column.at(j).data.load(), peak))
            shift, row_key = _finite(peak), a.dropout_key(row + i, head)
            with k.loop(0, block.keys, unroll=2) as j:
                weight = exp(column.at(j).data.load() - shift)
                total.set(total + weight)
                column.at(j).data.store(0, *a.dropped(row_key, j, weight))
            decay = exp(old - shift)
            decays.store(i, decay)
            peaks.store(at + i, peak)
            sums.store(at + i, sums.load(at + i) * decay + total)

    with a.tasks() as task, k.loop(task.head, task.head_stop) as head:
        row, count = task.query_start + task.first, task.last - task.first
        with k.blocks(0, count, tile) as (at, size):
            load_tile(k, panels.at(at // tile * panel_rows), a.query.at(row + at, head).T, dim, size, a.scale)
        clear_tile(k, outputs, count)
        with k.loop(0, count, lanes) as i:
            peaks.store(i, k.vector(-torch.inf, dtype))
            sums.store(i, k.vector(0, dtype))

        with k.blocks(*a.visible(task.first, count, k.value(0, torch.int64), task.keys), key_tile) as (
            start,
            span,
        ):
            load_tile(k, keys, a.key.at(task.key_start + start, head // a.group), span, dim)
            load_tile(k, values, a.value.at(task.key_start + start, head // a.group), span, value_dim)
            with k.blocks(0, count, tile) as (at, size):
                low, high = a.visible(task.first + at, size, start, start + span)
                with k.when(low < high):
                    block = Block(task.first + at, size, low, high - low)
                    a.score(task, head, keys.at(low - start), panels.at(at // tile * panel_rows), block)
                    soften(row + at, head, at, block)
                    multiply(
                        k,
                        outputs.at(at),
                        a.scores.T,
                        values.at(low - start),
                        size,
                        block.keys,
                        value_dim,
                        decays,
                    )

        saved_peaks, saved_inverses = a.stats(row, head)
        for i, tail in k.strips(count, lanes):
            total = sums.load(i)
            inverse = where(total.equals(0), 0.0, 1 / total)
            sums.store(i, inverse)
            saved_peaks.store(i, _finite(peaks.load(i)), tail)
            saved_inverses.store(i, inverse, tail)
        store_tile(k, a.out.at(row, head), outputs, count, value_dim, sums)


@kernel
def attention_backward(k: Builder, variant: Variant, bias_grad: bool) -> None:
    """Keys and their gradients stay resident while tiles of queries stream past. Weights are recomputed."""
    a = Attention(k, variant, operands=2)
    dim, value_dim, dtype, lanes, (tile, key_tile, resident) = (
        variant.dim,
        variant.value_dim,
        a.dtype,
        a.lanes,
        a.tiling,
    )
    grad, key_grad, value_grad = (
        Heads(k, name, variant.dtype) for name in ("grad", "key_grad", "value_grad")
    )
    query_grad = Heads(k, "query_grad", dtype)  # summed across blocks of keys, so never a half
    pair_grad = Pairs(k, "bias_grad", dtype) if bias_grad else None
    keys, key_sums = new_tile(k, dtype, resident, dim), new_tile(k, dtype, resident, dim)
    values, value_sums = new_tile(k, dtype, resident, value_dim), new_tile(k, dtype, resident, value_dim)
    queries, query_sums, query_panel = (
        new_tile(k, dtype, tile, dim),
        new_tile(k, dtype, tile, dim),
        new_tile(k, dtype, dim, tile),
    )
    grads, grad_panel = new_tile(k, dtype, tile, value_dim), new_tile(k, dtype, value_dim, tile)
    score_grads, deltas = new_tile(k, dtype, key_tile, tile), k.scratch(dtype, tile)

    def load_queries(row: Value, head: Value, count: Value) -> None:
        """Queries and output gradients, each both ways round, and each query's `grad . out`."""
        load_tile(k, queries, a.query.at(row, head), count, dim, a.scale)
        load_tile(k, grads, grad.at(row, head), count, value_dim)
        load_tile(k, query_panel, queries.T, dim, count)
        load_tile(k, grad_panel, grads.T, value_dim, count)
        with k.loop(0, count) as i:
            dot = k.variable(k.vector(0, dtype))
            for j, tail in k.strips(value_dim, lanes):
                dot.fma(grads.at(i).data.load(j), a.out.at(row + i, head).data.load(j, tail))
            deltas[i] = dot.reduce(Value.__add__)

    def differentiate_softmax(row: Value, head: Value, block: Block) -> None:
        """Turns scores into dropped weights, and the weights' gradients into the scores'."""
        peaks, inverses = a.stats(row, head)
        with k.loop(0, block.queries, lanes) as i:
            peak, inverse, delta = (source.load(i, block.queries - i) for source in (peaks, inverses, deltas))
            row_key = a.dropout_key(row + i, head)
            with k.loop(0, block.keys, unroll=2) as j:
                score, score_grad = a.scores.at(j, i).data, score_grads.at(j, i).data
                weight = exp(score.load() - peak) * inverse
                kept, weight_grad = a.dropped(row_key, j, weight, score_grad.load())
                score.store(0, kept)
                score_grad.store(0, weight * (weight_grad - delta))

    def visit(task: SimpleNamespace, head: Value, at: Value, count: Value, start: Value, span: Value) -> None:
        """A tile of queries against the resident keys."""
        row, (low, high) = task.query_start + at, a.visible(at, count, start, start + span)
        clear_tile(k, query_sums, count)
        with k.when(low < high):
            load_queries(row, head, count)
        with k.blocks(low, high, key_tile) as (first, size):
            block, j = Block(at, count, first, size), first - start
            a.score(task, head, keys.at(j), query_panel, block)
            multiply(k, score_grads, values.at(j), grad_panel, size, value_dim, count, False)
            differentiate_softmax(row, head, block)
            multiply(k, value_sums.at(j), a.scores, grads, size, count, value_dim, True)
            multiply(k, key_sums.at(j), score_grads, queries, size, count, dim, True)
            multiply(k, query_sums, score_grads.T, keys.at(j), count, size, dim, True)
            if pair_grad:
                store_tile(k, pair_grad.of(task, head).at(first, at), score_grads, size, count)
        target, is_first = query_grad.at(task.grad_start + at, head), start.equals(task.first)
        with k.when(is_first):
            store_tile(k, target, query_sums, count, dim, a.scale)
        with k.when(~is_first):
            store_tile(k, target, query_sums, count, dim, a.scale, True)

    with a.tasks() as task, k.loop(task.head, task.head_stop) as key_head:
        # The first block of keys writes every query's gradient, so there is one even without keys.
        with k.loop(task.first, maximum(task.last, task.first + 1), resident) as start:
            row, span = task.key_start + start, minimum(task.last - start, resident)
            load_tile(k, keys, a.key.at(row, key_head), span, dim)
            load_tile(k, values, a.value.at(row, key_head), span, value_dim)
            clear_tile(k, key_sums, span)
            clear_tile(k, value_sums, span)
            is_first = start.equals(task.first)
            low = where(is_first, 0, maximum(start - a.after, 0))
            high = where(is_first, task.queries, minimum(start + span + a.before, task.queries))
            with (
                k.loop(key_head * a.group, (key_head + 1) * a.group) as head,
                k.blocks(low, high, tile) as (at, count),
            ):
                visit(task, head, at, count, start, span)
            store_tile(k, key_grad.at(row, key_head), key_sums, span, dim)
            store_tile(k, value_grad.at(row, key_head), value_sums, span, value_dim)


def _finite(peak: Value) -> Value:
    """What to subtract from scores. While a query has seen only -inf, that must not be -inf too."""
    return where(peak.equals(-torch.inf), 0.0, peak)


class Call(NamedTuple):
    """The checked arguments of one attention."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    queries: Offsets
    keys: Offsets
    bias: torch.Tensor | None
    seed: torch.Tensor | None
    scale: float
    before: int
    after: int
    p: float

    @property
    def variant(self) -> Variant:
        bias = None if self.bias is None else self.bias.dtype
        return Variant(self.query.dtype, self.query.size(2), self.value.size(2), bias, self.seed is not None)

    def problem(self, heads: int) -> Problem:
        return Problem(self.queries, self.keys, heads, self.before, self.after, torch.get_num_threads())

    def arguments(self, out: torch.Tensor, stats: torch.Tensor) -> dict[str, Any]:
        total, heads, _ = self.query.shape
        found = Heads.arguments(query=self.query, key=self.key, value=self.value, out=out)
        found.update(stats=stats, total=total, heads=heads, group=heads // self.key.size(1))
        found.update(scale=self.scale, before=self.before, after=self.after)
        if self.bias is not None:
            found.update(Pairs.arguments("bias", self.bias))
        if self.seed is not None:
            found.update(Dropper.arguments(self.seed, self.p))
        return found


def forward(call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    variant, (total, heads, _) = call.variant, call.query.shape
    out = new_result((total, heads, variant.value_dim), variant.dtype)
    stats = new_result((heads, 2, total), compute_dtype(variant.dtype))
    tile, _, resident = tiling(current_target(), variant, operands=1)
    plan = forward_plan(call.problem(heads), tile, resident)
    work = plan.scores * (variant.dim + variant.value_dim)
    attention_forward(variant).launch(len(plan.tasks), work, table=plan.tasks, **call.arguments(out, stats))
    return out, stats


def backward(
    call: Call, grad: torch.Tensor, out: torch.Tensor, stats: torch.Tensor, bias_grad: bool
) -> tuple[torch.Tensor, ...]:
    """The gradients of query, key, value and, as `(pairs, heads)`, the bias. The last is empty unless asked for."""
    variant, (total, heads, dim) = call.variant, call.query.shape
    dtype = compute_dtype(variant.dtype)
    plan = backward_plan(call.problem(call.key.size(1)), tiling(current_target(), variant, operands=2).keys)
    query_grad = new_result((total + len(plan.spare_rows), heads, dim), dtype)
    key_grad, value_grad = (new_result(x.shape, x.dtype) for x in (call.key, call.value))
    pairs = int(call.queries.lengths @ call.keys.lengths) if bias_grad else 0
    pair_grad = new_result((pairs, heads), dtype).zero_()
    arguments = call.arguments(out, stats) | Pairs.arguments("bias_grad", pair_grad)
    arguments |= Heads.arguments(grad=grad, query_grad=query_grad, key_grad=key_grad, value_grad=value_grad)
    work = 2 * plan.scores * (variant.dim + variant.value_dim)
    attention_backward(variant, bias_grad).launch(len(plan.tasks), work, table=plan.tasks, **arguments)
    if len(plan.spare_rows):
        query_grad = query_grad[:total].index_add(0, plan.spare_rows, query_grad[total:])
    return query_grad.to(variant.dtype), key_grad, value_grad, pair_grad
