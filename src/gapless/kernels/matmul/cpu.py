"""One kernel for every arrangement of ragged matrices: a table gives each block its strides.

A matrix with two ragged dims is stored as `(pairs, heads)`, so its heads are interleaved. A group of heads is then
worked on together, and moves between memory and its tiles in transposed squares.
"""

import math
from typing import NamedTuple

import torch

from ...dtypes import compute_dtype
from ...jit import (
    CACHE_LINE,
    Builder,
    Index,
    Matrix,
    Pointer,
    Value,
    current_target,
    kernel,
    minimum,
    round_up,
    routine,
)
from ...jit.target import Target
from ...jit.tiles import clear_tile, load_tile, multiply, new_tile, register_tile, store_tile, transpose
from ..devices import host_tensor
from ..memory import new_result
from .plan import BLOCK_FIELDS, Product

_MOST_HEADS = 8  # in a group: the tiles of more would not fit in L2


class _Tiles(NamedTuple):
    """One for each head of a group. A cache line between them keeps their rows out of each other's sets."""

    data: Pointer
    side: int
    group: int

    @classmethod
    def new(cls, k: Builder, dtype: torch.dtype, side: int, group: int) -> "_Tiles":
        return cls(k.scratch(compute_dtype(dtype), group * (side * side + CACHE_LINE)), side, group)

    def of(self, head: Index) -> Matrix:
        return Matrix(self.data + head * (self.side * self.side + CACHE_LINE // self.data.dtype.itemsize), self.side)


def block_size(target: Target, dtype: torch.dtype) -> int:
    """The side of a square block: whole register tiles, with one block of each matrix about filling L1."""
    size = compute_dtype(dtype).itemsize
    return round_up(int((target.l1_bytes / size / 3) ** 0.5), register_tile(target)[1] * target.vector_bytes // size)


@kernel
def ragged_matmul(k: Builder, dtype: torch.dtype, group: int) -> None:
    """A task is one block of one item's result, for every head."""
    side, table, heads = block_size(k.target, dtype), k.pointer("table", torch.int64), k.integer("heads")
    operands = [(k.pointer(name, dtype), k.integer(f"{name}_head")) for name in "abc"]
    a_head, b_head, c_head = (stride for _, stride in operands)
    left, sums = (_Tiles.new(k, dtype, side, group) for _ in range(2))
    right = new_tile(k, dtype, side, side)
    with k.tasks() as task, k.loop(0, heads, group) as first:
        rows, depth, columns, *places = (table[task * BLOCK_FIELDS + field] for field in range(BLOCK_FIELDS))
        a, b, c = (
            Matrix(data + (places[3 * n] + first * stride), places[3 * n + 1], places[3 * n + 2])
            for n, (data, stride) in enumerate(operands)
        )
        with k.loop(0, group) as head:
            clear_tile(k, sums.of(head), rows)
        with k.blocks(0, depth, side) as (at, size):
            _load(k, left, a.at(0, at), a_head, rows, size)
            with k.loop(0, group) as head:
                load_tile(k, right, _shifted(b.at(at), head * b_head), size, columns)
                multiply(k, sums.of(head), left.of(head), right, rows, size, columns, True)
        _store(k, c, sums, c_head, rows, columns)


def _shifted(matrix: Matrix, by: Index) -> Matrix:
    return matrix._replace(data=matrix.data + by)


@routine
def _load(k: Builder, tiles: _Tiles, source: Matrix, stride: Value, rows: Value, columns: Value) -> None:
    group = tiles.group
    is_interleaved = stride.equals(1) & k.value(group > 1, torch.bool)
    with k.when(~is_interleaved), k.loop(0, group) as head:
        load_tile(k, tiles.of(head), _shifted(source, head * stride), rows, columns)
    if group > 1:
        with k.when(is_interleaved), k.loop(0, rows) as i:
            for j, count in k.strips(columns, group):
                square = [cell.load(lanes=group) for cell in _cells(source.at(i, j), group, count)]
                for n, row in enumerate(transpose(square)):
                    tiles.of(n).at(i).data.store(j, row)


@routine
def _store(k: Builder, target: Matrix, tiles: _Tiles, stride: Value, rows: Value, columns: Value) -> None:
    group = tiles.group
    is_interleaved = stride.equals(1) & k.value(group > 1, torch.bool)
    with k.when(~is_interleaved), k.loop(0, group) as head:
        store_tile(k, _shifted(target, head * stride), tiles.of(head), rows, columns)
    if group > 1:
        with k.when(is_interleaved), k.loop(0, rows) as i:
            for j, count in k.strips(columns, group):
                square = transpose([tiles.of(n).at(i).data.load(j, lanes=group) for n in range(group)])
                # Backwards, so that the last column's own values replace those of the padding.
                for cell, heads in reversed(list(zip(_cells(target.at(i, j), group, count), square, strict=True))):
                    cell.store(0, heads)


def _cells(row: Matrix, group: int, count: Index | None) -> list[Pointer]:
    """The first `group` columns. The last of `count` stands in for those after it."""
    return [row.at(0, n if count is None else minimum(count - 1, n)).data for n in range(group)]


def run(product: Product) -> torch.Tensor:
    out, target = new_result(product.shape, product.a.dtype), current_target()
    table, work = product.blocks(out, block_size(target, out.dtype)), product.multiplications()
    tensors, heads = {"a": product.a, "b": product.b, "c": out}, out.size(1)
    strides = {f"{name}_head": tensor.stride(1) for name, tensor in tensors.items()}
    group = math.gcd(heads, _MOST_HEADS, target.vector_bytes // compute_dtype(out.dtype).itemsize)
    ragged_matmul(out.dtype, group).launch(
        len(table), heads * work, table=host_tensor(table), heads=heads, **tensors, **strides
    )
    return out
