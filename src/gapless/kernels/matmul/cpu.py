"""One kernel for every arrangement of ragged matrices: a table gives each block its strides."""

import torch

from ...dtypes import compute_dtype
from ...jit import Builder, Matrix, current_target, kernel, round_up
from ...jit.target import Target
from ...jit.tiles import clear_tile, load_tile, multiply, new_tile, register_tile, store_tile
from ..devices import host_tensor
from ..memory import new_result
from .plan import BLOCK_FIELDS, Product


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
        rows, depth, columns, *places = (table[task * BLOCK_FIELDS + field] for field in range(BLOCK_FIELDS))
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


def run(product: Product) -> torch.Tensor:
    out = new_result(product.shape, product.a.dtype)
    table, work = product.blocks(out, block_size(current_target(), out.dtype)), product.multiplications()
    tensors, heads = {"a": product.a, "b": product.b, "c": out}, out.size(1)
    strides = {f"{name}_head": tensor.stride(1) for name, tensor in tensors.items()}
    ragged_matmul(out.dtype).launch(
        len(table), heads * work, table=host_tensor(table), heads=heads, **tensors, **strides
    )
    return out
