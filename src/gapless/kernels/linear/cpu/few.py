"""A few tokens times a weight as torch stores it. Inputs lie along the lanes, so both are read where they are."""

import torch

from ....dtypes import compute_dtype
from ....jit import CACHE_LINE, Builder, Matrix, Value, kernel, minimum, routine, where
from ....jit.tiles import new_tile
from ...epilogue import Epilogue
from .finish import Finish

FEW_TOKENS = 48  # at most
FEW_ROWS = 48  # of a task
_TOKENS = 4  # of a register tile
_AHEAD = 128  # weights


@kernel
def dense_product_of_few(k: Builder, stored: torch.dtype, dtype: torch.dtype, epilogue: Epilogue) -> None:
    """`stored` is the dtype of the weights."""
    rows, columns, tokens = k.integer("rows"), k.integer("depth"), k.integer("tokens")
    x, weights = Matrix(k.pointer("x", dtype), k.integer("x_stride")), Matrix(k.pointer("values", stored), columns)
    bias, out = k.pointer("bias", dtype), Matrix(k.pointer("out", dtype), k.integer("out_stride"))
    sums, height = new_tile(k, dtype, FEW_TOKENS, FEW_ROWS), 3 * (k.target.registers // 16)
    finish = Finish.declare(k, epilogue, dtype)
    with k.tasks() as task:
        first = task * FEW_ROWS
        count = minimum(rows - first, FEW_ROWS)
        with k.loop(0, count, height) as row, k.blocks(0, tokens, _TOKENS) as (token, size):
            for used in k.cases(size, range(1, _TOKENS + 1)):
                tile, part = sums.at(token, row), weights.at(first + row)
                _dots(k, tile, part, x.at(token), count - row, columns, height, used)
        for at, size_or_all in k.strips(count, k.lanes(dtype)):
            shift = k.variable(k.vector(0, compute_dtype(dtype)))
            with k.when(bias.is_given()):
                shift.set(bias.load(first + at, size_or_all))
            with k.loop(0, tokens) as token:
                activated = finish.activate(sums.at(token).data.load(at, size_or_all) + shift)
                result = finish.at(token, first).combine(activated, at, size_or_all)
                out.at(token, first).data.store(at, result, size_or_all)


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
        if k.target.is_zen:  # in the order of memory
            for ahead in range(0, height * k.lanes(dtype), CACHE_LINE // dtype.itemsize):
                weights.data.prefetch((columns + at) * height + ahead, level=2)
        else:
            for line in lines:
                line.prefetch(at + _AHEAD + where(at + _AHEAD < columns, 0, columns * (height - 1)))
        for t in range(tokens):
            features = x.at(t).data.load(at, count)
            for row, weight in zip(totals, loaded, strict=True):
                row[t].fma(weight, features)
    for r, row in enumerate(totals):
        for t, total in enumerate(row):
            sums.at(t).data[r] = total.get().reduce(Value.__add__)
