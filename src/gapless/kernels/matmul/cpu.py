"""One kernel for every arrangement of ragged matrices: a table gives each block its strides."""

from typing import NamedTuple

import numpy as np
import torch

from ...jit import Builder, compute_dtype, current_target, kernel, round_up
from ...jit.target import Target
from ...jit.tiles import Matrix, clear_tile, load_tile, multiply, new_tile, register_tile, store_tile
from ..offsets import Integers, host_tensor, spans


class Operand(NamedTuple):
    """Where each item's matrix lies in a tensor, in elements."""

    tensor: torch.Tensor
    start: Integers
    row: Integers | int
    column: Integers | int


def block_size(target: Target, dtype: torch.dtype) -> int:
    """The side of a square block: whole register tiles, with one block of `b` about the size of L1."""
    size = compute_dtype(dtype).itemsize
    return round_up(int((target.l1_bytes / size) ** 0.5), register_tile(target)[1] * target.vector_bytes // size)


@kernel
def ragged_matmul(k: Builder, dtype: torch.dtype) -> None:
    """A task is one block of one item's result, for every head: heads often share cache lines."""
    side, table, heads = block_size(k.target, dtype), k.pointer("table", torch.int64), k.integer("heads")
    operands = [(k.pointer(name, dtype), k.integer(f"{name}_head")) for name in "abc"]
    left, right, sums = (new_tile(k, dtype, side, side) for _ in range(3))
    with k.tasks() as task, k.loop(0, heads) as head:
        rows, depth, columns, *places = (table[task * 12 + field] for field in range(12))
        a, b, c = (
            Matrix(data + (places[3 * n] + head * stride), places[3 * n + 1], places[3 * n + 2])
            for n, (data, stride) in enumerate(operands)
        )
        clear_tile(k, sums, rows)
        with k.blocks(0, depth, side) as (at, size):
            load_tile(k, left, a.at(0, at), rows, size)
            load_tile(k, right, b.at(at), size, columns)
            multiply(k, sums, left, right, rows, size, columns, True)
        store_tile(k, c, sums, rows, columns)


def run(a: Operand, b: Operand, c: Operand, rows: Integers, depth: Integers, columns: Integers) -> None:
    side, heads = block_size(current_target(), c.tensor.dtype), c.tensor.size(1)
    across = -(-columns // side)
    item, block = spans(-(-rows // side) * across)
    i, j = (side * index for index in np.divmod(block, across[item]))
    fields = [np.minimum(rows[item] - i, side), depth[item], np.minimum(columns[item] - j, side)]
    for operand, row, column in ((a, i, 0), (b, 0, j), (c, i, j)):
        down, along = (np.broadcast_to(stride, rows.shape)[item] for stride in (operand.row, operand.column))
        fields += [operand.start[item] + row * down + column * along, down, along]
    tensors = {"a": a.tensor, "b": b.tensor, "c": c.tensor}
    ragged_matmul(c.tensor.dtype).launch(
        len(item),
        heads * int((rows * (depth + 1)) @ columns),
        table=host_tensor(np.stack(fields, axis=1)),
        heads=heads,
        **tensors,
        **{f"{name}_head": tensor.stride(1) for name, tensor in tensors.items()},
    )
