"""A sparse matrix times many tokens."""

import torch

from ....dtypes import compute_dtype
from ....jit import Builder, Pointer, Value, Variable, kernel, routine
from ....jit.tiles import Matrix, new_tile
from .panels import Windows
from .walk import Access, Run, Walk


@kernel
def sparse_product(
    k: Builder,
    dtype: torch.dtype,
    index: torch.dtype,
    heights: tuple[int, ...],
    reads: Access,
    writes: Access,
    activation: str | None,
) -> None:
    """A task is one panel of tokens and one part of the rows. Its sums stay in L2 while slabs pass through L1."""
    walk = Walk(k, dtype, index, heights)
    vectors, width, depth, most_rows = walk.sizes
    x, out = (access.declare(k, name, dtype, walk.tokens, width) for access, name in ((reads, "x"), (writes, "out")))
    assert not isinstance(out, Windows)
    values, bias = k.pointer("values", dtype), k.pointer("bias", dtype)
    panel, sums = new_tile(k, dtype, depth, width), new_tile(k, dtype, most_rows, width)
    with k.tasks() as task:
        part, tokens = task % walk.part_count, walk.panel(task // walk.part_count)
        first, rows = walk.rows(part)
        used = (tokens.size + k.lanes(dtype) - 1) // k.lanes(dtype)
        _start_from_bias(k, sums, bias, first, rows)
        x.prepare(tokens)
        for column, size in walk.slabs(part):
            x.load(panel, tokens, column, size)
            for row, run in walk.runs(part, column):
                for count in k.cases(used, range(1, vectors + 1)):
                    _multiply(k, sums.at(row - first), run, values, panel.at(0 - column), count)
        out.store(sums, tokens, first, rows, activation)


def _start_from_bias(k: Builder, sums: Matrix, bias: Pointer, first: Value, rows: Value) -> None:
    assert isinstance(sums.row, int)
    with k.loop(0, rows) as row:
        start = k.vector(bias_of(k, bias, first + row), bias.dtype)
        for at in range(0, sums.row, k.lanes(bias.dtype)):
            sums.at(row).data.store(at, start)


def bias_of(k: Builder, bias: Pointer, row: Value) -> Value:
    found = k.variable(k.value(0, compute_dtype(bias.dtype)))
    with k.when(bias.is_given()):
        found.set(bias[row])
    return found.get()


@routine
def _multiply(k: Builder, sums: Matrix, run: Run, values: Pointer, panel: Matrix, vectors: int) -> None:
    """Each column of a segment costs `height` broadcasts and `vectors` loads for `height * vectors` FMAs."""
    lanes, most = k.lanes(values.dtype), (k.target.registers - 1) // (run.height + (run.height > 1))
    passes = -(-vectors // most)
    for rows, length, columns, weights in run.each(k, values, sums, vectors * lanes):
        for n in range(passes):
            strip = range(n * vectors // passes * lanes, (n + 1) * vectors // passes * lanes, lanes)
            totals = [[k.variable(rows.at(r).data.load(at)) for at in strip] for r in range(run.height)]
            with k.loop(0, length) as i:
                add_column(k, totals, panel.at(columns[i].to(torch.int64)).data, strip, weights.at(0, i))
            for r, line in enumerate(totals):
                for at, total in zip(strip, line, strict=True):
                    rows.at(r).data.store(at, total)


def add_column(k: Builder, totals: list[list[Variable]], column: Pointer, strip: range, weights: Matrix) -> None:
    """Adds a column of a group's weights times a strip of that feature's tokens."""
    column = column.in_register() if len(totals) == 1 and len(strip) > 1 else column
    tokens = [column.load(at) for at in strip]
    for r, line in enumerate(totals):
        weight = k.vector(weights.at(r).data[0], weights.data.dtype)
        for total, vector in zip(line, tokens, strict=True):
            total.fma(weight, vector)
