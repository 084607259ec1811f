"""Ragged matrix products in Triton. A program is one block of one head's result."""

import functools

import torch
import triton.language as tl

from ...jit.gpu import Tile, gpu_kernel, wide
from ..devices import on_device
from ..first_run import Draw, guarded
from ..offsets import of_lengths
from . import reference
from .plan import BLOCK_FIELDS, Product

_FIELDS = tl.constexpr(BLOCK_FIELDS)
_TILES = [Tile(32, depth=32), Tile(64, depth=16)]


@gpu_kernel
def ragged_matmul(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, table: tl.tensor, heads: tl.int32, a_head: tl.int64, b_head: tl.int64,
    c_head: tl.int64, WIDE: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    block, head = table + (tl.program_id(0) // heads).to(tl.int64) * _FIELDS, (tl.program_id(0) % heads).to(tl.int64)
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    in_rows, depth, in_columns = i < tl.load(block), tl.load(block + 1), j < tl.load(block + 2)
    left, left_step = a + head * a_head + tl.load(block + 3) + i * tl.load(block + 4), tl.load(block + 5)
    right, right_step = b + head * b_head + tl.load(block + 6) + j * tl.load(block + 8), tl.load(block + 7)
    total = tl.zeros((ROWS, ROWS), WIDE)
    for start in range(0, depth, DEPTH):
        k = start + tl.arange(0, DEPTH)
        x = tl.load(left + k[None, :] * left_step, in_rows & (k[None, :] < depth), 0.0)
        y = tl.load(right + k[:, None] * right_step, in_columns & (k[:, None] < depth), 0.0)
        total = tl.dot(x, y, total, input_precision=PRECISION, out_dtype=WIDE)
    places = head * c_head + tl.load(block + 9) + i * tl.load(block + 10) + j * tl.load(block + 11)
    tl.store(c + places, total, in_rows & in_columns)


def _sample(draw: Draw, dtype: torch.dtype) -> list[Product]:
    rows, columns = of_lengths([70, 0, 3]).tensor, of_lengths([5, 2, 66]).tensor
    a, b = draw(dtype, 73, 2, 40), draw(dtype, 73, 2, 40)
    return [Product(a, b, rows, None, columns, False, False, False, 70 * 5 + 3 * 66)]


@guarded(
    "ragged matrix products",
    reference=lambda product: reference.matmul(*product[:-1]).contiguous(),
    kind=lambda product: (product.a.dtype,),
    sample=_sample,
    examples=[(torch.float32,), (torch.bfloat16,)],
    work=lambda product: product.multiplications() * product.shape[1],
)
def run(product: Product) -> torch.Tensor:
    a, b, out = product.a, product.b, product.a.new_empty(product.shape)
    table = functools.cache(lambda tile: on_device(product.blocks(out, tile.rows), out.device))
    ragged_matmul.launch(
        _TILES,
        product.multiplications() * out.size(1),
        lambda tile: len(table(tile)) * out.size(1),
        a=a,
        b=b,
        c=out,
        table=table,
        heads=out.size(1),
        a_head=a.stride(1),
        b_head=b.stride(1),
        c_head=out.stride(1),
        WIDE=wide(out.dtype),
    )
    return out
