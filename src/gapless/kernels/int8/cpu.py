"""The int8 products. A task rounds a block of tokens to bytes, which stay in cache while its panels stream past.

The dense one has the outputs along the lanes, and broadcasts four inputs of a token. The sparse one has the tokens
along the lanes, and interleaves the four inputs that a quad names.
"""

from typing import Any, NamedTuple

import torch

from ...jit import (
    Builder,
    Launch,
    Matrix,
    Pointer,
    Target,
    Value,
    current_target,
    described_kernel,
    fma,
    maximum,
    minimum,
    routine,
    where,
)
from ...jit.quads import add_products, interleaved, sums_in_16_bits, takes_signed_tokens
from ...jit.tiles import transpose
from ..epilogue import Epilogue
from ..linear.cpu import CHANGING, cut_into_tasks
from ..linear.cpu.finish import Affine, Finish
from ..quantised import BLOCK, padded
from .weights import PANEL_FIELDS, QUAD_WORDS, Format

_WORD, _REAL = torch.int32, torch.float32
_SPARSE_TOKENS = 64  # of a task: one input of them fills a cache line
_MOST_TOKENS, _MOST_BYTES = 96, 128 << 10  # of a dense task
_ROUNDING = 1.5 * 2**23  # adding it leaves the nearest integer in the lowest bits
_AHEAD = 256  # words, by which one token's prefetches lead


class Tokens(NamedTuple):
    """Token `t` stands for `lows[t] + steps[t] * bytes[t]`."""

    words: Matrix  # the bytes, four at a time
    lows: Pointer
    steps: Pointer

    def at(self, t: Value) -> "Tokens":
        return Tokens(self.words.at(t), self.lows + t, self.steps + t)


class Results(NamedTuple):
    """Where a panel's outputs go, and what is done to them first."""

    out: Matrix
    finish: Finish
    affine: Affine
    size: Value


def _task_sizes(target: Target, format: Format) -> tuple[int, int]:
    """The tokens of a register tile, and the most of a task."""
    if format.is_sparse:
        return target.vector_bytes, _SPARSE_TOKENS
    vectors, quads = 4 * format.width // target.vector_bytes, 1 + sums_in_16_bits(target)
    height = (target.registers - quads * (vectors + 2)) // vectors
    return height, max(min(_MOST_BYTES // format.depth, _MOST_TOKENS) // height, 2) * height


@described_kernel
def int8_product(k: Builder, format: Format, epilogue: Epilogue) -> None:
    """A task is `block` tokens, and one of `parts` runs of panels."""
    dtype, depth, width, is_sparse = format
    x, out = (Matrix(k.pointer(name, dtype), k.integer(f"{name}_stride")) for name in ("x", "out"))
    weights, panels = k.pointer("values", _WORD), k.pointer("panels", torch.int64)
    finish, bias, scale = Finish.declare(k, epilogue, dtype), k.pointer("bias", dtype), k.pointer("scale", _REAL)
    total, block, parts, panel_count = map(k.integer, ("tokens", "block", "parts", "panel_count"))
    (height, most), words = _task_sizes(k.target, format), padded(depth) // 4
    stride = words + 16  # so that rows of a power of two don't share their cache sets
    tokens = Tokens(Matrix(k.scratch(_WORD, most * stride), stride), k.scratch(_REAL, most), k.scratch(_REAL, most))
    row, sums = k.scratch(_REAL, 4 * words), Matrix(k.scratch(_WORD, most * width), width)
    columns, by_output = (k.scratch(_WORD, most * size * is_sparse) for size in (words, width))

    with k.tasks() as task:
        first, part = task // parts * block, task % parts
        count = minimum(total - first, block)
        with k.loop(0, count) as t:
            x.at(first + t + 1).data.prefetch(level=2)
            _round_token(k, tokens.at(t), x.at(first + t).data, row, depth, not is_sparse)
        tiles = (count + height - 1) // height
        if is_sparse:
            _transpose_tokens(k, columns, tokens.words, count, words)
        with k.loop(part * panel_count // parts, (part + 1) * panel_count // parts) as n:
            start, output, size = (panels[n * len(PANEL_FIELDS) + i] for i in range(len(PANEL_FIELDS)))
            panel, place = weights + start, (first, output)
            if is_sparse:
                for vectors in k.cases(tiles, range(1, most // height + 1)):
                    _multiply_sparse(k, sums, by_output, columns, panel, vectors)
            else:
                with k.blocks(0, count, height) as (t, tall):
                    # Each tile prefetches its own share of the next panel.
                    ahead = panel + where(count > 1, width * (words + 2) + t // height * _share(k, words), _AHEAD)
                    for used in k.cases(tall, range(1, height + 1)):
                        _multiply_dense(k, sums.at(t), tokens.words.at(t), panel + 2 * width, ahead, words, used)
            results = Results(out.at(*place), finish.at(*place), Affine(scale, bias, output), size)
            _store(k, results, sums, panel, tokens, count)


def _share(k: Builder, words: int) -> int:
    """The words that a tile prefetches: a cache line in each step."""
    return 16 * words // (1 + sums_in_16_bits(k.target))


@routine
def _round_token(k: Builder, token: Tokens, x: Pointer, row: Pointer, depth: int, rotates: bool) -> None:
    """`row` is scratch memory. A NaN or an infinity makes the step NaN, and so all of the token's results."""
    lanes = k.lanes(_REAL)
    lows, highs = ([k.variable(k.vector(n, _REAL)) for _ in range(2)] for n in (torch.inf, -torch.inf))
    poison = k.variable(k.vector(0, _REAL))
    for at, count in k.strips(depth, BLOCK):
        block = [x.load(at + n, None if count is None else count - n) for n in range(0, BLOCK, lanes)]
        block = _rotated(block) if rotates else block
        poison.fma(block[0] if rotates else sum(block[1:], block[0]), 0)
        for n, vector in enumerate(block):
            row.store(at + n * lanes, vector)
            lows[n % 2].set(minimum(vector, lows[n % 2]))
            highs[n % 2].set(maximum(vector, highs[n % 2]))
    low, high = minimum(*lows).reduce(minimum), maximum(*highs).reduce(maximum)
    step = maximum(high - low, 1e-30) / 255 + poison.get().reduce(Value.__add__)
    shift = 128 * takes_signed_tokens(k.target)
    token.lows[0], token.steps[0] = low + shift * step, step
    levels, target = 1 / step, token.words.data.view(torch.uint8)
    with k.loop(0, padded(depth), lanes, unroll=4) as at:
        target.store(at, fma(row.load(at) - low, levels, _ROUNDING - shift).view(_WORD).to(torch.uint8))


def _rotated(block: list[Value]) -> list[Value]:
    """The fast Hadamard transform: sums and differences of lanes at each distance, and then of vectors."""
    k, lanes = block[0].k, BLOCK // len(block)
    for distance in (1 << n for n in range(lanes.bit_length() - 1)):
        signs = where((k.iota(lanes) & distance).equals(0), k.vector(1, _REAL), -1)
        block = [fma(x, signs, x.shuffle(x, [n ^ distance for n in range(lanes)])) for x in block]
    for distance in (1 << n for n in range(len(block).bit_length() - 1)):
        block = [block[n ^ distance] - x if n & distance else x + block[n ^ distance] for n, x in enumerate(block)]
    return block


@routine
def _multiply_dense(
    k: Builder, sums: Matrix, tokens: Matrix, weights: Pointer, ahead: Pointer, words: int, height: int
) -> None:
    assert isinstance(sums.row, int)
    lanes, quads = k.lanes(_WORD), 1 + sums_in_16_bits(k.target)
    strip = range(0, sums.row, lanes)
    totals = [[k.variable(k.vector(0, _WORD)) for _ in strip] for _ in range(height)]
    with k.loop(0, words, quads, unroll=2) as word:
        if height > 1:
            ahead.prefetch(word * (16 // quads), level=2)
        for at in range(0, quads * sums.row, 16) if height == 1 else ():
            ahead.prefetch(word * sums.row + at, level=2)
        loaded = [[weights.load((word + n) * sums.row + at) for n in range(quads)] for at in strip]
        for t, line in enumerate(totals):
            inputs = [k.vector(tokens.at(t).data[word + n], _WORD) for n in range(quads)]
            for total, vectors in zip(line, loaded, strict=True):
                total.set(add_products(total.get(), list(zip(inputs, vectors, strict=True))))
    for t, line in enumerate(totals):
        for at, total in zip(strip, line, strict=True):
            sums.at(t).data.store(at, total)


@routine
def _transpose_tokens(k: Builder, columns: Pointer, tokens: Matrix, count: Value, words: int) -> None:
    """Gives each input a line of all the tokens. In a vector, byte `i` of lane `n` is token `i * lanes + n`.

    Past the last token it reads stale bytes, whose sums are never stored.
    """
    lanes = k.lanes(_WORD)
    with k.loop(0, count, 4 * lanes) as first, k.loop(0, words, lanes) as word:
        rows = [tokens.at(first + t).data.load(word) for t in range(4 * lanes)]
        groups = [transpose(rows[at : at + lanes]) for at in range(0, 4 * lanes, lanes)]
        for n, quads in enumerate(zip(*groups, strict=True)):
            for i, vector in enumerate(_bytes_transposed(*quads)):
                columns.store(((4 * (word + n) + i) * _SPARSE_TOKENS + first) // 4, vector)


def _bytes_transposed(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    """Within each lane."""
    for_pairs, for_halves = 0x00FF00FF, 0xFFFF

    def swapped(x: Value, y: Value, bits: int, mask: int) -> tuple[Value, Value]:
        change = (x >> bits ^ y) & mask
        return x ^ change << bits, y ^ change

    (a, b), (c, d) = swapped(a, b, 8, for_pairs), swapped(c, d, 8, for_pairs)
    (a, c), (b, d) = swapped(a, c, 16, for_halves), swapped(b, d, 16, for_halves)
    return [a, b, c, d]


@routine
def _multiply_sparse(
    k: Builder, sums: Matrix, by_output: Pointer, columns: Pointer, panel: Pointer, vectors: int
) -> None:
    """`by_output` is scratch memory, from which the sums are transposed into their tokens' rows."""
    assert isinstance(sums.row, int)
    lanes, width = k.lanes(_WORD), sums.row
    at = k.variable(3 * width)
    with k.loop(0, width) as output:
        totals = [k.variable(k.vector(0, _WORD)) for _ in range(4 * vectors)]
        stop = at + QUAD_WORDS * panel[2 * width + output].to(torch.int64)
        with k.loop(at.get(), stop, QUAD_WORDS) as quad:
            panel.prefetch(quad + _AHEAD // 2)
            numbers, weights = (panel + quad).view(torch.uint16), k.vector(panel[quad + 2], _WORD)
            lines = [columns + numbers[n].to(torch.int64) * (_SPARSE_TOKENS // 4) for n in range(4)]
            for v in range(vectors):
                mixed = interleaved([line.load(v * lanes) for line in lines])
                for total, inputs in zip(totals[4 * v :], mixed, strict=False):
                    total.set(add_products(total.get(), [(inputs, weights)]))
        at.set(stop)
        for n, total in enumerate(totals):
            by_output.store(output * _SPARSE_TOKENS + n * lanes, total)
    with k.loop(0, 4 * vectors) as m, k.loop(0, width, lanes) as output:
        rows = transpose([by_output.load((output + i) * _SPARSE_TOKENS + m * lanes) for i in range(lanes)])
        for lane, vector in enumerate(rows):
            sums.at(m // 4 * 4 * lanes + m % 4 + lane % 4 * lanes + lane // 4 * 4).data.store(output, vector)


@routine
def _store(k: Builder, results: Results, sums: Matrix, panel: Pointer, tokens: Tokens, count: Value) -> None:
    assert isinstance(sums.row, int)
    lanes, width, head = k.lanes(_REAL), sums.row, panel.view(_REAL)

    def store(starts: list[Any], size: Value | None) -> None:
        scales, biases = results.affine.load(k, starts, size)
        factors = [scale * head.load(at) for at, scale in zip(starts, scales, strict=True)]
        with k.loop(0, count) as t:
            for tile in (results.out, *results.finish.operands):  # what the next panel will touch
                tile.at(t).data.prefetch(2 * width - 1, level=2)
            for at, factor, bias in zip(starts, factors, biases, strict=True):
                total = fma(sums.at(t).data.load(at).to(_REAL), tokens.steps[t], head.load(width + at) * tokens.lows[t])
                activated = results.finish.activate(fma(total, factor, bias))
                results.out.at(t).data.store(at, results.finish.at(t).combine(activated, at, size), size)

    with k.when(results.size.equals(width)):
        store(list(range(0, width, lanes)), None)
    with k.when(results.size < width), k.blocks(0, results.size, lanes) as (at, size):
        store([at], size)


def product_launch(format: Format, epilogue: Epilogue, panels: torch.Tensor, tokens: int, **fixed: Any) -> Launch:
    """It takes `CHANGING`, then the epilogue's operands. `fixed` has their strides, and the sums' `scale` or None."""
    sizes = _task_sizes(current_target(), format)
    blocks, block, parts = cut_into_tasks(tokens, len(panels), *sizes, torch.get_num_threads())
    work = max(tokens, 4) * len(panels) * format.width * format.depth // 8
    fixed |= {"tokens": tokens, "block": block, "parts": parts, "panel_count": len(panels), "panels": panels}
    return Launch(int8_product(format, epilogue), blocks * parts, work, CHANGING + epilogue.operands, **fixed)
