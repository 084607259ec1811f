"""A sparse matrix times many tokens."""

import contextlib

import torch

from ....dtypes import compute_dtype
from ....jit import PAIR, Builder, Index, Matrix, Pointer, Value, Variable, amx, kernel, routine
from ....jit.pairs import pair
from ....jit.tiles import new_tile
from ...epilogue import Epilogue
from ...linear.cpu.finish import Finish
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
    epilogue: Epilogue,
    matrix_depth: int = 0,
) -> None:
    """A task is one panel of tokens and one part of the rows. Its sums stay in L2 while slabs pass through L1.

    With `matrix_depth`, the pattern has blocks of that many pairs of columns, and they go to the matrix unit.
    """
    walk = Walk(k, dtype, index, heights)
    vectors, width, depth, most_rows = walk.sizes
    x, out = (access.declare(k, name, dtype, walk.tokens, width) for access, name in ((reads, "x"), (writes, "out")))
    assert not isinstance(out, Windows)
    held = PAIR if reads.kind == "pairs" else dtype
    values, bias = k.pointer("values", dtype).view(held), k.pointer("bias", dtype)
    finish = Finish.declare(k, epilogue, dtype)
    panel, sums = new_tile(k, held, depth, width), new_tile(k, dtype, most_rows, width)
    with amx.configured(k, matrix_depth) if matrix_depth else contextlib.nullcontext(), k.tasks() as task:
        part, tokens = task % walk.part_count, walk.panel(task // walk.part_count)
        first, rows = walk.rows(part)
        used = (tokens.size + k.lanes(dtype) - 1) // k.lanes(dtype)
        start_from_bias(k, sums, bias, first, rows)
        x.prepare(tokens)
        for column, size in walk.slabs(part):
            x.load(panel, tokens, column, size)
            for row, run in walk.runs(part, column):
                for count in k.cases(used, range(1, vectors + 1)):
                    operands = sums.at(row - first), run, values, panel.at(0 - column), count
                    _multiply_blocks(k, *operands, matrix_depth) if matrix_depth else _multiply(k, *operands)
        out.store(sums, tokens, first, rows, finish)


def start_from_bias(k: Builder, sums: Matrix, bias: Pointer, first: Value, rows: Value) -> None:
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
    lanes, most = k.lanes(values.dtype), (k.target.registers - 2) // (run.height + (run.height > 1))
    passes = -(-vectors // most)
    merges = run.height > 1 and values.dtype == torch.bfloat16 and k.target.multiplies_pairs
    for rows, length, columns, weights in run.each(k, values, sums, vectors * lanes):
        paired: Index = length - length % 2 if merges else 0
        spans = [(0, paired, 2)] * merges + [(paired, length, 1)]
        for n in range(passes):
            strip = range(n * vectors // passes * lanes, (n + 1) * vectors // passes * lanes, lanes)
            totals = [[k.variable(rows.at(r).data.load(at)) for at in strip] for r in range(run.height)]
            for start, stop, step in spans:
                with k.loop(start, stop, step) as i:
                    features = [panel.at(columns[i + m].to(torch.int64)).data for m in range(step)]
                    add_columns(k, totals, features, strip, weights.at(0, i))
            for r, line in enumerate(totals):
                for at, total in zip(strip, line, strict=True):
                    rows.at(r).data.store(at, total)


def add_columns(
    k: Builder, totals: list[list[Variable]], columns: list[Pointer], strip: range, weights: Matrix
) -> None:
    """Adds a column of a group's weights times a strip of that feature's tokens; or two bf16 columns, as pairs."""
    columns = [column.in_register() if len(totals) == 1 and len(strip) > 1 else column for column in columns]
    tokens = [pair(*(c.load(at) for c in columns)) if len(columns) > 1 else columns[0].load(at) for at in strip]
    dtype = PAIR if len(columns) > 1 else weights.data.dtype
    for r, line in enumerate(totals):
        weight = k.vector(weights.at(r).data.view(dtype)[0], dtype)
        for total, vector in zip(line, tokens, strict=True):
            total.fma(weight, vector)


@routine
def _multiply_blocks(
    k: Builder, sums: Matrix, run: Run, values: Pointer, panel: Matrix, vectors: int, depth: int
) -> None:
    """A group's rows of values are equally long, so the matrix unit loads a block of them from where it is."""
    for segment in run.each(k, values, sums, 0):
        with amx.summing(k, segment.rows, vectors, True) as step, k.loop(0, segment.length, depth) as i:
            step(segment.values.at(0, i), panel.at(segment.columns[i].to(torch.int64)))
