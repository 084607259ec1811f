"""Tokens times a dense weight, with the outputs along the lanes.

The tokens are only broadcast, so they are read where they lie and any number of them fills the lanes. A task's
tokens stay in cache while the weights stream past, a *chunk* at a time, each prefetched during the one before.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ....dtypes import compute_dtype
from ....jit import (
    CACHE_LINE,
    PAIR,
    Builder,
    Index,
    Matrix,
    Pointer,
    Target,
    Value,
    described_kernel,
    fma,
    minimum,
    routine,
    where,
)
from ....jit.tiles import load_tile, new_tile
from ...epilogue import Epilogue
from ..weights import Format
from .finish import Affine, Finish

MOST_TOKENS = 144  # of a task
_CHUNK = 256  # inputs
_STEP = 16  # weights that one prefetch stands for
PANEL_FIELDS = ("weights", "input", "output", "count")  # where a panel's weights, inputs and outputs start
_MOST_HEIGHT = 8  # each token of a tile takes a register for its address

# `find(rows, first, count)` sets `rows[t * MOST_TOKENS + i]` to the row of x that tap `t` of token `first + i` reads,
# or to -1 for zeros.
Find = Callable[[Pointer, Value, Value], None]


def tile_height(target: Target, format: Format) -> int:
    vectors = format.width * compute_dtype(format.dtype).itemsize // target.vector_bytes
    return min((target.registers - vectors - 2) // vectors, _MOST_HEIGHT)


class Chunk(NamedTuple):
    """Some taps of some channels. In pairs, a channel is two."""

    weights: Pointer  # `(taps * channels, width)`
    taps: Value
    channels: Value


@described_kernel
def dense_product(k: Builder, format: Format, epilogue: Epilogue) -> None:
    def find(rows: Pointer, first: Value, count: Value) -> None:
        with k.loop(0, count) as i:
            rows[i] = first + i

    write_product(k, format, epilogue, 1, find)


def write_product(k: Builder, format: Format, epilogue: Epilogue, taps: int, find: Find) -> None:
    """A task is `block` tokens, and one of `parts` runs of panels."""
    dtype, width, pair = format.activations, format.width, 1 + format.is_paired
    held = PAIR if format.is_paired else format.dtype
    x_held, x_pair = (dtype, 1) if format.is_widened else (held, pair)
    x = Matrix(k.pointer("x", dtype).view(x_held), k.integer("x_stride") // x_pair)
    out, finish = Matrix(k.pointer("out", dtype), k.integer("out_stride")), Finish.declare(k, epilogue, dtype)
    weights, panels = k.pointer("values", format.dtype).view(held), k.pointer("panels", torch.int64)
    bias, scale = k.pointer("bias", dtype), k.pointer("scale", compute_dtype(dtype))
    tokens, block, parts, panel_count = map(k.integer, ("tokens", "block", "parts", "panel_count"))
    channels = k.integer("depth") // (taps * pair)
    rows, sums = k.scratch(torch.int64, taps * MOST_TOKENS), new_tile(k, dtype, MOST_TOKENS, width)
    zeros = k.scratch(x_held, _CHUNK * pair // x_pair)
    transposed = None if format.is_packed else new_tile(k, held, _CHUNK, width)
    for at, _ in k.strips(_CHUNK * pair // x_pair, k.lanes(x_held)):
        zeros.store(at, k.vector(0, x_held))
    height = tile_height(k.target, format)
    span = minimum(channels, _CHUNK)
    taps_together = k.value(_CHUNK, torch.int64) // span

    with k.tasks() as task:
        first, part = task // parts * block, task % parts
        count = minimum(tokens - first, block)
        tiles = (count + height - 1) // height
        short, taller = count // tiles, count % tiles
        find(rows, first, count)
        with k.loop(part * panel_count // parts, (part + 1) * panel_count // parts) as n:
            start, column, output, outputs = (panels[n * len(PANEL_FIELDS) + i] for i in range(len(PANEL_FIELDS)))
            panel = weights + start // pair
            with k.loop(0, taps, taps_together) as tap, k.loop(0, channels, span) as channel:
                sizes = minimum(taps - tap, taps_together), minimum(channels - channel, span)
                is_last = (tap + taps_together >= taps) & (channel + span >= channels)
                if transposed is None:
                    chunk = Chunk(panel + (tap * channels + channel) * width, *sizes)
                    ahead = Matrix(chunk.weights + sizes[0] * sizes[1] * width, _CHUNK)
                else:
                    load_tile(k, transposed, Matrix(panel + channel, 1, channels), sizes[1], outputs)
                    chunk = Chunk(transposed.data, *sizes)
                    ahead = Matrix(panel + where(is_last, width * channels, channel + span), channels)
                with k.loop(0, tiles) as tile:
                    token, size = tile * short + minimum(tile, taller), short + (tile < taller).to(torch.int64)
                    inputs = x.at(0, (column + channel * pair) // x_pair)
                    source = Source(inputs, rows + (tap * MOST_TOKENS + token), zeros)
                    # Each tile prefetches its own share of the next chunk.
                    is_first, mine = (tap + channel).equals(0), ahead.at(tile * _STEP % width)
                    place = first + token, output
                    with k.when(is_last):
                        _prefetch(k, (out.at(*place), *finish.at(*place).operands), size, width)
                    for used in k.cases(size, range(1, height + 1)):
                        _multiply(k, sums.at(token), source, chunk, mine, is_first, used)
                    with k.when(is_last):
                        affine = Affine(scale, bias, output)
                        _store(k, out.at(*place), sums.at(token), affine, finish.at(*place), size, outputs)


def _prefetch(k: Builder, tiles: tuple[Matrix, ...], rows: Value, width: int) -> None:
    """What the epilogue will touch arrives while the sums are computed."""
    with k.loop(0, rows) as row:
        for tile in tiles:
            for at in range(0, width, CACHE_LINE // tile.data.dtype.itemsize):
                tile.at(row).data.prefetch(at, level=2)


class Source(NamedTuple):
    x: Matrix
    rows: Pointer
    zeros: Pointer  # stands for a row that doesn't exist


@routine
def _multiply(
    k: Builder, sums: Matrix, source: Source, chunk: Chunk, ahead: Matrix, is_first: Value, height: int
) -> None:
    """Each channel costs a load for each vector and a broadcast for each token. It prefetches a line of `ahead`."""
    assert isinstance(sums.row, int)
    held, lanes = chunk.weights.dtype, k.lanes(sums.data.dtype)
    strip = range(0, sums.row, lanes)
    totals = [[k.variable(k.vector(0, sums.data.dtype)) for _ in strip] for _ in range(height)]

    def add(starts: list[Pointer], channel: Value, vectors: list[Value]) -> None:
        for start, row in zip(starts, totals, strict=True):
            factor = k.vector(start[channel], start.dtype)
            for total, vector in zip(row, vectors, strict=True):
                total.fma(factor, vector)

    with k.loop(0, chunk.taps) as tap:
        rows = [source.rows[tap * MOST_TOKENS + i] for i in range(height)]
        starts = [source.x.at(row).data.or_else(row >= 0, source.zeros) for row in rows]
        done = tap * chunk.channels
        with k.loop(0, chunk.channels, unroll=2) as channel:
            step = done + channel
            if not isinstance(ahead.row, int):
                ahead.at(step >> 4).data.prefetch((step & 15) * _STEP, level=2)
            elif height > 1 or not (k.target.is_zen and k.target.name == "avx2"):
                ahead.data.prefetch(step * _STEP, level=2)  # its rows lie one after the other
            elif held.itemsize < 4:  # one token streams fastest there with a short lead for halves, and none for fp32
                chunk.weights.prefetch((step + 32) * _STEP, level=2)
            vectors = [chunk.weights.load(step * sums.row + at) for at in strip]
            if held == PAIR and source.x.data.dtype != PAIR:  # a bf16 is the upper half of its fp32
                add(starts, 2 * channel, [(vector << 16).view(torch.float32) for vector in vectors])
                add(starts, 2 * channel + 1, [(vector & 0xFFFF0000).view(torch.float32) for vector in vectors])
            else:
                add(starts, channel, vectors)
    cells = [(sums.at(i, at).data, row[j]) for i, row in enumerate(totals) for j, at in enumerate(strip)]
    with k.when(~is_first):
        for cell, total in cells:
            total.set(total + cell.load())
    for cell, total in cells:
        cell.store(0, total)


@routine
def _store(
    k: Builder, out: Matrix, sums: Matrix, affine: Affine, finish: Finish, tokens: Value, outputs: Value
) -> None:
    assert isinstance(sums.row, int)
    lanes = k.lanes(sums.data.dtype)

    def store(starts: list[Index], count: Value | None) -> None:
        scales, biases = affine.load(k, starts, count)
        with k.loop(0, tokens) as i:
            for at, scale, bias in zip(starts, scales, biases, strict=True):
                activated = finish.activate(fma(sums.at(i).data.load(at), scale, bias))
                out.at(i).data.store(at, finish.at(i).combine(activated, at, count), count)

    with k.when(outputs.equals(sums.row)):
        store(list(range(0, sums.row, lanes)), None)
    with k.when(outputs < sums.row), k.blocks(0, outputs, lanes) as (at, count):
        store([at], count)
