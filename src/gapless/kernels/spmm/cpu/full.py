"""A matrix that is stored with its zeros, times tokens. It is read where it is: BLAS would first pack it."""

import math

import torch

from ....jit import (
    CACHE_LINE,
    Builder,
    Launch,
    Matrix,
    Target,
    Value,
    current_target,
    kernel,
    minimum,
    round_up,
    routine,
    where,
)
from ....jit.tiles import multiply, new_tile, register_tile
from ..cost import FULL_TOKENS
from .panels import ACTIVATIONS, Rows, Tokens
from .product import bias_of, start_from_bias

FULL_ROWS = 48  # of a task
_TOKENS = 4  # of a register tile
_AHEAD = 128  # weights
_FEW_FROM_L2 = 48  # tokens, past which a panel in L2 is the faster
_CHANGING = ("x", "values", "bias", "out")


def full_launch(shape: tuple[int, int], tokens: int, stride: int, dtype: torch.dtype, activation: str | None) -> Launch:
    """It takes x, the values, the bias and the result."""
    (rows, columns), work = shape, shape[0] * shape[1] * tokens
    sizes = {"rows": rows, "columns": columns, "tokens": tokens, "x_stride": stride}
    if tokens <= (_FEW_FROM_L2 if current_target().is_intel_avx512 else FULL_TOKENS):
        return Launch(full_product(dtype, activation), -(-rows // FULL_ROWS), work, _CHANGING, **sizes)
    (width, _, most_rows), threads = _sizes(current_target(), dtype), torch.get_num_threads()
    panels = -(-tokens // width)
    parts = round_up(-(-rows // most_rows), threads // math.gcd(threads, panels) if panels < 4 * threads else 1)
    share = round_up(-(-rows // parts), FULL_ROWS)
    code = full_product_of_many(dtype, activation)
    return Launch(code, panels * -(-rows // share), work, _CHANGING, **sizes, out_stride=rows, share=share)


def _sizes(target: Target, dtype: torch.dtype) -> tuple[int, int, int]:
    """The tokens and the columns of a panel, and the rows of a task.

    On Intel's AVX-512, a panel in L2 keeps the FMAs busy, and the long runs of weights then need no prefetch.
    """
    row_bytes = register_tile(target)[1] * target.vector_bytes
    panel_bytes = target.l2_bytes // 6 if target.is_intel_avx512 else 2 * target.l1_bytes // 3
    depth, rows = round_up(panel_bytes // row_bytes, 32), target.l2_bytes // (2 * row_bytes)
    return row_bytes // dtype.itemsize, depth, round_up(rows, FULL_ROWS)


@kernel
def full_product_of_many(k: Builder, dtype: torch.dtype, activation: str | None) -> None:
    """Tokens lie along the lanes, as in the sparse product. A task is a panel of them and `share` rows."""
    rows, columns, count, share = map(k.integer, ("rows", "columns", "tokens", "share"))
    x, out = Rows(k, "x", dtype, count), Rows(k, "out", dtype, count)
    weights, bias = Matrix(k.pointer("values", dtype), columns), k.pointer("bias", dtype)
    (width, depth, most_rows), height = _sizes(k.target, dtype), register_tile(k.target)[0]
    panel, sums = new_tile(k, dtype, depth, width), new_tile(k, dtype, most_rows, width)
    with k.tasks() as task:
        panels = (count + width - 1) // width
        token, first = task % panels * width, task // panels * share
        tokens, held = Tokens(0, token, minimum(count - token, width)), minimum(rows - first, share)
        start_from_bias(k, sums, bias, first, held)
        with k.blocks(0, columns, depth) as (column, span):
            x.load(panel, tokens, column, span)
            with k.blocks(0, held, height) as (row, size):
                part = weights.at(first + row, column)
                if not k.target.is_intel_avx512:
                    with k.loop(0, span, CACHE_LINE // dtype.itemsize) as at:
                        for r in range(height):
                            part.at(2 * height + r).data.prefetch(at, level=2)
                multiply(k, sums.at(row), part, panel, size, span, tokens.size, True)
        out.store(sums, tokens, first, held, activation)


@kernel
def full_product(k: Builder, dtype: torch.dtype, activation: str | None) -> None:
    """Features lie along the lanes, so both operands are read where they are."""
    rows, columns, tokens = k.integer("rows"), k.integer("columns"), k.integer("tokens")
    x, weights = Matrix(k.pointer("x", dtype), k.integer("x_stride")), Matrix(k.pointer("values", dtype), columns)
    bias, out = k.pointer("bias", dtype), Matrix(k.pointer("out", dtype), rows)
    sums, height = new_tile(k, dtype, FULL_TOKENS, FULL_ROWS), 3 * (k.target.registers // 16)
    with k.tasks() as task:
        first = task * FULL_ROWS
        count = minimum(rows - first, FULL_ROWS)
        with k.loop(0, count, height) as row, k.blocks(0, tokens, _TOKENS) as (token, size):
            for used in k.cases(size, range(1, _TOKENS + 1)):
                tile, part = sums.at(token, row), weights.at(first + row)
                _dots(k, tile, part, x.at(token), count - row, columns, height, used)
        with k.loop(0, tokens) as token:
            line = sums.at(token).data
            with k.loop(0, count) as row:
                line[row] = line[row] + bias_of(k, bias, first + row)
            for at, size_or_all in k.strips(count, k.lanes(dtype)):
                out.at(token, first).data.store(at, ACTIVATIONS[activation](line.load(at, size_or_all)), size_or_all)


@routine
def _dots(
    k: Builder, sums: Matrix, weights: Matrix, x: Matrix, rows: Value, columns: Value, height: int, tokens: int
) -> None:
    """Past the last of the `rows`, it reads that one again.

    Zen is fastest with the next rows prefetched into L2. That costs Ice Lake a sixth, and it wants a short lead to L1.
    """
    dtype = weights.data.dtype
    lines = [weights.at(minimum(r, rows - 1)).data for r in range(height)]
    totals = [[k.variable(k.vector(0, dtype)) for _ in range(tokens)] for _ in lines]
    for at, count in k.strips(columns, k.lanes(dtype)):
        loaded = [line.load(at, count) for line in lines]
        for line in lines:
            if k.target.is_zen:
                line.prefetch(at + columns * height, level=2)
            else:
                line.prefetch(at + _AHEAD + where(at + _AHEAD < columns, 0, columns * (height - 1)))
        for t in range(tokens):
            features = x.at(t).data.load(at, count)
            for row, weight in zip(totals, loaded, strict=True):
                row[t].fma(weight, features)
    for r, row in enumerate(totals):
        for t, total in enumerate(row):
            sums.at(t).data[r] = total.get().reduce(Value.__add__)
