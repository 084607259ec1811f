"""Small matrices inside a kernel: moving them to and from scratch memory, and multiplying them there.

A *tile* is a matrix in scratch memory, in the compute dtype, whose rows are padded to whole vectors.
Loading one absorbs the source's dtype and strides, so the product needs neither masks nor conversions.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ..dtypes import compute_dtype
from . import amx
from .builder import Builder, round_up, routine
from .pairs import pairs_in
from .pointer import Matrix, Pointer
from .target import Target
from .values import PAIR, Index, Value, minimum, where


def register_tile(target: Target) -> tuple[int, int]:
    """The rows and vectors of sums that fit in registers, beside a row of `b`, a broadcast and a spare."""
    vectors = target.registers // 8
    return (target.registers - vectors - 2) // vectors, vectors


def new_tile(k: Builder, dtype: torch.dtype, rows: int, columns: int) -> Matrix:
    lanes = k.lanes(dtype)
    stride = round_up(columns, lanes)
    return Matrix(k.scratch(compute_dtype(dtype), round_up(rows, lanes) * stride), stride)


def clear_tile(k: Builder, tile: Matrix, rows: Index) -> None:
    with k.loop(0, rows * tile.row, k.lanes(tile.data.dtype), unroll=4) as at:
        tile.data.store(at, k.vector(0, tile.data.dtype))


@routine
def load_tile(
    k: Builder, tile: Matrix, source: Matrix, rows: Index, columns: Index, scale: Value | None = None
) -> None:
    """`tile = source * scale`. It reads nothing outside the source, and may write the tile's padding."""
    lanes = k.lanes(tile.data.dtype)

    def scaled(value: Value) -> Value:
        value = value.to(tile.data.dtype)
        return value if scale is None else value * scale

    for order in _memory_order(k, source):
        if order == "rows":
            with k.loop(0, rows) as i:
                for at, count in k.strips(columns, lanes):
                    tile.at(i).data.store(at, scaled(source.at(i).data.load(at, count, lanes)))
        elif order == "columns":
            with k.loop(0, columns, lanes) as j:
                # Past the last column, read that one again: the padding then holds ordinary numbers.
                starts = [source.data + minimum(j + n, columns - 1) * source.column for n in range(lanes)]
                for at, count in k.strips(rows, lanes):
                    for n, row in enumerate(transpose([start.load(at, count, lanes) for start in starts])):
                        tile.at(at + n).data.store(j, scaled(row))
        else:
            with k.loop(0, rows) as i, k.loop(0, columns, unroll=4) as j:
                tile.at(i).data[j] = scaled(source.at(i, j).data[0])


@routine
def store_tile(
    k: Builder,
    target: Matrix,
    tile: Matrix,
    rows: Index,
    columns: Index,
    scale: Value | Pointer | None = None,
    add: bool = False,
) -> None:
    """`target = tile * scale`, or `+=` with `add`. A pointer gives each row its own scale."""
    with k.loop(0, rows) as i:
        factor = scale[i] if isinstance(scale, Pointer) else scale
        source, row = tile.at(i), target.at(i)
        for order in _memory_order(k, row, ("rows",) if _is_one(tile.column) else ()):
            if order == "rows":
                for j, count in k.strips(columns, k.lanes(tile.data.dtype)):
                    value = source.data.load(j) if factor is None else source.data.load(j) * factor
                    row.data.store(j, value + row.data.load(j, count) if add else value, count)
            else:
                with k.loop(0, columns, unroll=4) as j:
                    cell, value = row.at(0, j).data, source.at(0, j).data[0]
                    value = value if factor is None else value * factor
                    cell[0] = value + cell[0] if add else value


def multiply(
    k: Builder, c: Matrix, a: Matrix, b: Matrix, rows: Index, depth: Index, columns: Index, add: bool | Pointer
) -> None:
    """`c = a @ b` on tiles, of which `a` may be transposed. With `add`, `c += a @ b`.

    If `add` is a pointer, each row of `c` is first scaled by its entry there.
    Rows and depth are exact, so stale scratch memory reaches only the padding of `c`.
    `a` and `b` may hold pairs along the depth. Where AMX is usable, the kernel must then have configured it.
    """
    depth = pairs_in(depth) if a.data.dtype == PAIR else depth
    if a.data.dtype == PAIR and _is_one(a.column) and amx.is_usable(k.target):
        deep = k.value(depth - depth % amx.SIDE, torch.int64)
        tall = where(deep > 0, rows - rows % amx.SIDE, 0)
        _multiply_matrices(k, c, a, b, tall, deep, columns, add)
        with k.when(deep < depth):
            _multiply_vectors(k, c, a.at(0, deep), b.at(deep), tall, depth - deep, columns, True)
        scales = add + tall if isinstance(add, Pointer) else add
        _multiply_vectors(k, c.at(tall), a.at(tall), b, rows - tall, depth, columns, scales)
    else:
        _multiply_vectors(k, c, a, b, rows, depth, columns, add)


@routine
def _multiply_matrices(
    k: Builder, c: Matrix, a: Matrix, b: Matrix, rows: Value, depth: Value, columns: Index, add: bool | Pointer
) -> None:
    """Whole registers of the matrix unit."""
    if isinstance(add, Pointer):
        with k.loop(0, rows) as i, k.loop(0, columns, amx.SIDE) as j:
            c.at(i).data.store(j, c.at(i).data.load(j) * add[i])
    for first, vectors in k.pieces((columns + amx.SIDE - 1) // amx.SIDE, amx.WIDTH):
        column = first * amx.SIDE
        with k.loop(0, rows, amx.SIDE) as i, amx.summing(k, c.at(i, column), vectors, add is not False) as step:
            with k.loop(0, depth, amx.SIDE) as at:
                step(a.at(i, at), b.at(at, column))


@routine
def _multiply_vectors(
    k: Builder, c: Matrix, a: Matrix, b: Matrix, rows: Index, depth: Index, columns: Index, add: bool | Pointer
) -> None:
    lanes = k.lanes(c.data.dtype)
    height, width = register_tile(k.target)
    for j, vectors in k.pieces((columns + lanes - 1) // lanes, width):
        for i, count in k.pieces(rows, height):
            scales = add + i if isinstance(add, Pointer) else add
            _multiply_registers(k, c.at(i, j * lanes), a.at(i), b.at(0, j * lanes), count, depth, vectors, scales)


def _multiply_registers(
    k: Builder, c: Matrix, a: Matrix, b: Matrix, rows: int, depth: Index, vectors: int, add: bool | Pointer
) -> None:
    """Each step along the depth loads `vectors` vectors and `rows` scalars for `rows * vectors` FMAs."""
    dtype = c.data.dtype
    lanes = k.lanes(dtype)

    def initial(i: int, j: int) -> Value:
        if add is False:
            return k.vector(0, dtype)
        old = c.at(i).data.load(j * lanes)
        return old * add[i] if isinstance(add, Pointer) else old

    sums = [[k.variable(initial(i, j)) for j in range(vectors)] for i in range(rows)]
    whole = (rows, vectors) == register_tile(k.target)
    with k.loop(0, depth, unroll=4 if whole else 1) as step:
        left, right = a.at(0, step), [b.at(step).data.load(j * lanes) for j in range(vectors)]
        for i, row in enumerate(sums):
            scalar = k.vector(left.at(i).data[0], a.data.dtype)
            for total, vector in zip(row, right, strict=True):
                total.fma(scalar, vector)
    for i, row in enumerate(sums):
        for j, total in enumerate(row):
            c.at(i).data.store(j * lanes, total)


def transpose(vectors: list[Value]) -> list[Value]:
    """Transposes a square of vectors: swaps blocks of halving size down to 128 bits, then interleaves within those."""
    vectors, lanes = list(vectors), len(vectors)
    size, group = lanes // 2, min(16 // vectors[0].dtype.itemsize, lanes)
    while size >= group:
        low = [lanes + n - size if n & size else n for n in range(lanes)]
        high = [pick + size for pick in low]
        for n in (n for n in range(lanes) if not n & size):
            a, b = vectors[n], vectors[n + size]
            vectors[n], vectors[n + size] = a.shuffle(b, low), a.shuffle(b, high)
        size //= 2
    for _ in range(group.bit_length() - 1):
        source = [n - n % group + n % group // 2 for n in range(lanes)]
        halves = [[at + half + n % 2 * lanes for n, at in enumerate(source)] for half in (0, group // 2)]
        vectors = [vectors[at].shuffle(vectors[at + group // 2], halves[n % 2]) for n, at in enumerate(source)]
    return vectors


def _memory_order(k: Builder, matrix: Matrix, wanted: tuple[str, ...] = ("rows", "columns")) -> Iterator[str]:
    """Whether "rows", "columns" or "neither" are contiguous. Unknown strides branch at run time."""
    strides = {order: matrix.column if order == "rows" else matrix.row for order in wanted}
    for order, stride in strides.items():
        if _is_one(stride):
            yield order
            return
    undecided = k.value(1, torch.bool)
    for order, stride in strides.items():
        if isinstance(stride, Value):
            with k.when(undecided & stride.equals(1)):
                yield order
            undecided = undecided & stride.differs(1)
    with k.when(undecided):
        yield "neither"


def _is_one(stride: Index) -> bool:
    return isinstance(stride, int) and stride == 1
