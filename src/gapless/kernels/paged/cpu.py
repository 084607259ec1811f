"""The paged cache on a CPU. Scores have the keys along the lanes.

A task is one key head of a piece, so the query heads that share it read its keys once. With few queries, as in a
decoding step, keys and values are used where they lie. With many, each block of them is first copied into tiles.
"""

from typing import Any, NamedTuple

import torch

from ...jit import (
    CACHE_LINE,
    Builder,
    Launch,
    Matrix,
    Pointer,
    Value,
    described_kernel,
    exp,
    maximum,
    minimum,
    routine,
    where,
)
from ...jit.tiles import clear_tile, load_tile, multiply, new_tile, register_tile, store_tile, transpose
from ..attention.cpu.steps import Heads, finite
from .plan import FIELDS, PAGE, PAGE_BITS, PIECE, Layer, Memory, Reads, Variant

_WIDE = torch.float32
_KEYS = 64  # of a block
_ROWS = 48  # of a tile of scores
_FEW = 12  # queries, up to which copying the keys costs more than it saves
_AHEAD = 32  # keys, by which the prefetches lead
_APPENDED = 16  # tokens of a task


class Cache:
    """Declares the arguments that say where a layer's keys are."""

    def __init__(self, k: Builder, variant: Variant) -> None:
        self.data, self._pages = k.pointer("memory", variant.dtype), k.pointer("pages", torch.int64)
        self._start, self._width = k.integer("start"), variant.dim + variant.value_dim

    def place(self, slot: Value, head: Value) -> Value:
        """Of a key. Its value follows it."""
        return self._pages[slot >> PAGE_BITS] + self._start + (head * PAGE + (slot & PAGE - 1)) * self._width


class Keys(NamedTuple):
    """A block of keys. `places` goes on past the last of them, with places that can be read."""

    data: Pointer
    places: Pointer
    size: Value

    def at(self, j: Value) -> Pointer:
        return self.data + self.places[j]


@described_kernel
def paged_append(k: Builder, variant: Variant) -> None:
    key, value, cache = Heads(k, "key", variant.dtype), Heads(k, "value", variant.dtype), Cache(k, variant)
    slots, tokens = k.pointer("slots", torch.int64), k.integer("tokens")
    with k.tasks() as task, k.loop(task * _APPENDED, minimum((task + 1) * _APPENDED, tokens)) as row:
        with k.loop(0, variant.heads) as head:
            target = cache.data + cache.place(slots[row], head)
            for source, start, size in ((key, 0, variant.dim), (value, variant.dim, variant.value_dim)):
                for at, count in k.strips(size, k.lanes(_WIDE)):
                    target.store(start + at, source.at(row, head).data.load(at, count), count)


@described_kernel
def paged_attention(k: Builder, variant: Variant) -> None:
    """It takes its number of tasks from the table of pieces, so one launch serves every step."""
    _, heads, group, dim, value_dim, is_causal, has_bias = variant
    query, out, cache = Heads(k, "query", variant.dtype), Heads(k, "out", variant.dtype), Cache(k, variant)
    pieces, slots = k.pointer("pieces", torch.int64), k.pointer("slots", torch.int64)
    bias, reach, window = k.pointer("bias", _WIDE), k.integer("reach"), k.integer("window")
    scale, lanes = k.real("scale", _WIDE), k.lanes(_WIDE)
    queries, outputs = new_tile(k, _WIDE, PIECE * group, dim), new_tile(k, _WIDE, PIECE * group, value_dim)
    peaks, sums, decays = (k.scratch(_WIDE, size) for size in (PIECE * group, PIECE * group * lanes, _ROWS))
    key_tile, value_tile = new_tile(k, _WIDE, dim, _KEYS), new_tile(k, _WIDE, _KEYS, value_dim)
    scores, places = new_tile(k, _WIDE, _ROWS, _KEYS), k.scratch(torch.int64, _KEYS + _AHEAD)

    def soften(i: Value, row: Value, start: Value, size: Value) -> None:
        """Turns a row of scores into weights, and leaves in `decays` what the earlier outputs must shrink by."""
        own = keys - tokens + row // group - start  # the query's own key, counted from the block's first
        found = []
        for at in range(0, _KEYS, lanes):
            score, is_seen = scores.at(i).data.load(at), k.first_lanes(size - at, lanes)
            if is_causal:
                is_seen = k.first_lanes(own + 1 - at, lanes) & ~k.first_lanes(own + 1 - window - at, lanes)
            if has_bias:
                score += bias.load_where((head * group + row % group + 1) * reach - 1 - own + at, is_seen)
            found.append(where(is_seen, score, -torch.inf))
        old = k.vector(peaks[row], _WIDE)
        peak = old
        for score in found:
            peak = maximum(score, peak)
        peaks[row] = largest = peak.reduce(maximum)
        shift = finite(k.vector(largest, _WIDE))
        decay = exp(old - shift)
        total = sums.load(row * lanes) * decay
        for n, score in enumerate(found):
            weight = exp(score - shift)
            scores.at(i).data.store(n * lanes, weight)
            total += weight
        sums.store(row * lanes, total)
        decays.store(i, decay, 1)

    count = pieces[0]
    with k.tasks(count * heads) as task:
        head = task // count  # the pieces of a head follow each other, so keys that they share stay in cache
        first_row, tokens, first_slot, keys = (pieces[1 + task % count * len(FIELDS) + n] for n in range(len(FIELDS)))
        rows = tokens * group
        with k.loop(0, tokens) as token:
            load_tile(k, queries.at(token * group), query.heads_at(first_row + token, head * group), group, dim, scale)
        clear_tile(k, outputs, rows)
        with k.loop(0, rows) as row:
            peaks[row] = -torch.inf
            sums.store(row * lanes, k.vector(0, _WIDE))

        lowest = maximum(keys - tokens + 1 - window, 0) if is_causal else 0
        with k.blocks(lowest, keys, _KEYS) as (start, size):
            with k.loop(0, _KEYS + _AHEAD, unroll=4) as j:
                places[j] = cache.place(slots[first_slot + minimum(start + j, keys - 1)], head)
            block, is_few = Keys(cache.data, places, size), rows <= _FEW
            with k.when(start.equals(lowest)), k.loop(0, minimum(size, _AHEAD)) as j:
                _prefetch(block.at(j), 0, dim + value_dim)
            with k.when(~is_few):
                _copy_block(k, key_tile, value_tile, block, dim, value_dim)
            with k.blocks(0, rows, _ROWS) as (at, height):
                with k.when(is_few):
                    _score_in_place(k, scores, queries, block, height, dim)
                with k.when(~is_few):
                    multiply(k, scores, queries.at(at), key_tile, height, dim, size, False)
                with k.loop(0, height) as i:
                    soften(i, at + i, start, size)
                with k.when(is_few):
                    _weigh_in_place(k, outputs, scores, decays, block, height, dim, value_dim)
                with k.when(~is_few):
                    multiply(k, outputs.at(at), scores, value_tile, height, size, value_dim, decays)

        with k.loop(0, rows) as row:
            peaks[row] = 1 / sums.load(row * lanes).reduce(Value.__add__)
        with k.loop(0, tokens) as token:
            target, row = out.heads_at(first_row + token, head * group), token * group
            store_tile(k, target, outputs.at(row), group, value_dim, peaks + row)


def _prefetch(data: Pointer, start: int, stop: int) -> None:
    for at in range(start, stop, CACHE_LINE // data.dtype.itemsize):
        data.prefetch(at, level=2)


def _vectors(k: Builder, size: int) -> list[tuple[int, int | None]]:
    """Where each starts, and its size if it isn't whole."""
    lanes = k.lanes(_WIDE)
    return [(at, None if at + lanes <= size else size - at) for at in range(0, size, lanes)]


@routine
def _copy_block(k: Builder, key_tile: Matrix, value_tile: Matrix, keys: Keys, dim: int, value_dim: int) -> None:
    """The keys are transposed."""
    lanes = k.lanes(_WIDE)
    with k.loop(0, keys.size, lanes) as j:
        for at, count in k.strips(dim, lanes):
            for n, column in enumerate(transpose([keys.at(j + n).load(at, count) for n in range(lanes)])):
                key_tile.at(at + n).data.store(j, column)
    with k.loop(0, keys.size) as j:
        _prefetch(keys.at(j + _AHEAD), 0, dim + value_dim)
        for at, count in k.strips(value_dim, lanes):
            value_tile.at(j).data.store(at, keys.at(j).load(dim + at, count))


@routine
def _score_in_place(k: Builder, scores: Matrix, queries: Matrix, keys: Keys, rows: Value, dim: int) -> None:
    """A vector of keys at a time, so that their dot products are summed across the lanes together."""
    lanes, vectors = k.lanes(_WIDE), _vectors(k, dim)
    with k.loop(0, keys.size, lanes) as j:
        with k.loop(j + _AHEAD, j + _AHEAD + lanes) as ahead:
            _prefetch(keys.at(ahead), 0, dim)
        with k.loop(0, rows) as row:
            query, totals = [queries.at(row).data.load(at, count) for at, count in vectors], []
            for n in range(lanes):
                key, total = keys.at(j + n), k.variable(k.vector(0, _WIDE))
                for part, (at, count) in zip(query, vectors, strict=True):
                    total.fma(part, key.load(at, count))
                totals.append(total.get())
            scores.at(row).data.store(j, _sum_of_each(totals))


def _sum_of_each(vectors: list[Value]) -> Value:
    """Lane `n` of the result is the sum of vector `n`. There are as many vectors as lanes."""
    even, odd = range(0, 2 * len(vectors), 2), range(1, 2 * len(vectors), 2)
    while len(vectors) > 1:
        vectors = [a.shuffle(b, even) + a.shuffle(b, odd) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


@routine
def _weigh_in_place(
    k: Builder, outputs: Matrix, weights: Matrix, decays: Pointer, keys: Keys, rows: Value, dim: int, value_dim: int
) -> None:
    """`outputs = outputs * decays + weights @ values`, in register tiles of up to four rows."""
    vectors, width = _vectors(k, value_dim), register_tile(k.target)[1]
    with k.blocks(0, rows, 4) as (first, size):
        for height in k.cases(size, range(1, 5)):
            for strip in (vectors[n : n + width] for n in range(0, len(vectors), width)):
                lines = [first + i for i in range(height)]
                totals = [[k.variable(outputs.at(i).data.load(at) * decays[i]) for at, _ in strip] for i in lines]
                with k.loop(0, keys.size) as j:
                    _prefetch(keys.at(j + _AHEAD), dim + strip[0][0], dim + strip[-1][0] + 1)
                    values = [keys.at(j).load(dim + at, count) for at, count in strip]
                    for i, line in zip(lines, totals, strict=True):
                        for total, value in zip(line, values, strict=True):
                            total.fma(weights.at(i).data[j], value)
                for i, line in zip(lines, totals, strict=True):
                    for total, (at, _) in zip(line, strip, strict=True):
                        outputs.at(i).data.store(at, total)


def append_launch(layer: Layer, tokens: int, **strides: int) -> Launch:
    """It takes the keys, the values, the first block, the pages and the slots. `strides` are as `Heads` names them."""
    tasks, work = -(-tokens // _APPENDED), tokens * layer.variant.cells // PAGE
    changing = ("key", "value", "memory", "pages", "slots")
    return Launch(paged_append(layer.variant), tasks, work, changing, start=layer.start, tokens=tokens, **strides)


def attention_launch(layer: Layer, tokens: int, **strides: int) -> Launch:
    """It takes the queries, the result, the first block, the pages, and then the reads."""
    variant, changing = layer.variant, ("query", "out", "memory", "pages", "pieces", "slots")
    fixed: dict[str, Any] = {"start": layer.start, "scale": layer.scale, "window": layer.window, "bias": layer.bias}
    fixed["reach"] = 0 if layer.bias is None else layer.bias.size(1)
    work = 8 * tokens * variant.group * variant.cells  # as for some hundred keys
    return Launch(paged_attention(variant), tokens * variant.heads, work, changing, **fixed, **strides)


def append(key: torch.Tensor, value: torch.Tensor, layer: Layer, memory: Memory, slots: torch.Tensor) -> None:
    strides = Heads.arguments(key=key, value=value)
    tensors = strides.pop("key"), strides.pop("value"), memory.blocks[0], memory.pages, slots
    append_launch(layer, len(key), **strides)(*tensors)


def attend(query: torch.Tensor, layer: Layer, memory: Memory, reads: Reads) -> torch.Tensor:
    out = query.new_empty(*query.shape[:2], layer.variant.value_dim)
    strides = Heads.arguments(query=query, out=out)
    tensors = strides.pop("query"), strides.pop("out"), memory.blocks[0], memory.pages, *reads
    attention_launch(layer, len(query), **strides)(*tensors)
    return out
