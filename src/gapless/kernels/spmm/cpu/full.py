"""A matrix that is stored with its zeros, times a few tokens. BLAS would first spend longer packing the matrix."""

import torch

from ....jit import Builder, Launch, Matrix, Value, kernel, minimum, routine
from ....jit.tiles import new_tile
from ..cost import FULL_TOKENS
from .panels import ACTIVATIONS
from .product import bias_of

FULL_ROWS = 48  # of a task
_TOKENS = 4  # of a register tile


def full_launch(shape: tuple[int, int], tokens: int, stride: int, dtype: torch.dtype, activation: str | None) -> Launch:
    """It takes x, the values, the bias and the result."""
    assert tokens <= FULL_TOKENS
    (rows, columns), code = shape, full_product(dtype, activation)
    sizes = {"rows": rows, "columns": columns, "tokens": tokens, "x_stride": stride}
    return Launch(code, -(-rows // FULL_ROWS), rows * columns * tokens, ("x", "values", "bias", "out"), **sizes)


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
    """Past the last of the `rows`, it reads that one again."""
    dtype = weights.data.dtype
    lines = [weights.at(minimum(r, rows - 1)).data for r in range(height)]
    totals = [[k.variable(k.vector(0, dtype)) for _ in range(tokens)] for _ in lines]
    for at, count in k.strips(columns, k.lanes(dtype)):
        loaded = [line.load(at, count) for line in lines]
        for line in lines:
            line.prefetch(at + columns * height, level=2)
        for t in range(tokens):
            features = x.at(t).data.load(at, count)
            for row, weight in zip(totals, loaded, strict=True):
                row[t].fma(weight, features)
    for r, row in enumerate(totals):
        for t, total in enumerate(row):
            sums.at(t).data[r] = total.get().reduce(Value.__add__)
