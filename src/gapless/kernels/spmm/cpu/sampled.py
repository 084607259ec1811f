"""The gradient of the values: `grad.T @ x`, at the pattern only."""

import torch

from ....dtypes import compute_dtype
from ....jit import Builder, Matrix, Pointer, Value, fma, kernel, routine
from ....jit.tiles import new_tile
from .walk import Access, Run, Walk


@kernel
def sparse_sampled(
    k: Builder, dtype: torch.dtype, index: torch.dtype, heights: tuple[int, ...], reads: Access, grads: Access
) -> None:
    """A task is a part of the rows and every `shares`th slab. It alone adds to those values, panel after panel."""
    walk = Walk(k, dtype, index, heights)
    vectors, width, depth, most_rows = walk.sizes
    x, grad = (access.declare(k, name, dtype, walk.tokens, width) for access, name in ((reads, "x"), (grads, "grad")))
    out, images, shares = k.pointer("out", compute_dtype(dtype)), k.integer("images"), k.integer("shares")
    panel, held = new_tile(k, dtype, depth, width), new_tile(k, dtype, most_rows, width)
    with k.tasks() as task, k.loop(0, images * walk.panels) as number:
        part, tokens = task // shares, walk.panel(number)
        first, rows = walk.rows(part)
        used = (tokens.size + k.lanes(dtype) - 1) // k.lanes(dtype)
        grad.load(held, tokens, first, rows)
        x.prepare(tokens)
        for column, size in walk.slabs(part, task % shares, shares):
            x.load(panel, tokens, column, size)
            for row, run in walk.runs(part, column):
                for count in k.cases(used, range(1, vectors + 1)):
                    _sample(k, out, run, held.at(row - first), panel.at(0 - column), count)


@routine
def _sample(k: Builder, out: Pointer, run: Run, grads: Matrix, panel: Matrix, vectors: int) -> None:
    """A row's gradients stay in registers. Nonzeros go four at a time, which share the sum across the lanes."""
    lanes = k.lanes(out.dtype)
    strip, most = range(0, vectors * lanes, lanes), min(4, lanes)
    for rows, length, columns, sums in run.each(k, out, grads, vectors * lanes):
        with k.loop(0, run.height) as r:
            held, whole = [rows.at(r).data.load(at) for at in strip], length - length % most
            for start, stop, size in ((0, whole, most), (whole, length, 1)):
                with k.loop(start, stop, size) as i:
                    features = [panel.at(columns[i + n].to(torch.int64)).data.in_register() for n in range(size)]
                    totals = [held[0] * feature.load() for feature in features]
                    for at, grad in zip(strip[1:], held[1:], strict=True):
                        totals = [fma(grad, f.load(at), total) for f, total in zip(features, totals, strict=True)]
                    cells = sums.at(r, i).data
                    cells.store(0, cells.load(lanes=size) + _across_lanes(totals))


def _across_lanes(vectors: list[Value]) -> Value:
    """A lane for each vector, with the sum of that vector's lanes."""
    size, lanes = len(vectors), vectors[0].lanes or 1
    evens = [n - n % size + 2 * n % size + (2 * (n % size) >= size) * lanes for n in range(lanes)]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(b, evens) + a.shuffle(b, [n + 1 for n in evens]) for a, b in pairs]
    total = vectors[0]
    while lanes > size:
        lanes //= 2
        total = total.shuffle(total, range(lanes)) + total.shuffle(total, range(lanes, 2 * lanes))
    return total
