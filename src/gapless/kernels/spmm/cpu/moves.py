"""Copies values between their compact form and a dense matrix, or into the order of the transposed pattern."""

import torch

from ....jit import Builder, kernel, minimum


@kernel
def sparse_move(k: Builder, bits: torch.dtype, index: torch.dtype, to_dense: bool) -> None:
    offsets, indices, bands = (
        k.pointer("offsets", torch.int32),
        k.pointer("indices", index),
        k.pointer("bands", torch.int64),
    )
    values, dense, columns = k.pointer("values", bits), k.pointer("dense", bits), k.integer("columns")
    lanes = k.lanes(bits)
    with k.tasks() as band, k.loop(bands[band], bands[band + 1]) as row:
        line = dense + row * columns
        if to_dense:
            for at, count in k.strips(columns, lanes):
                line.store(at, k.vector(0, bits), count)
        with k.loop(offsets[row].to(torch.int64), offsets[row + 1].to(torch.int64), unroll=4) as i:
            column = indices[i].to(torch.int64)
            if to_dense:
                line[column] = values[i]
            else:
                values[i] = line[column]


REORDER_TASK = 1 << 14


@kernel
def sparse_reorder(k: Builder, dtype: torch.dtype) -> None:
    values, order, out = k.pointer("values", dtype), k.pointer("order", torch.int32), k.pointer("out", dtype)
    count = k.integer("count")
    with k.tasks() as task, k.loop(task * REORDER_TASK, minimum((task + 1) * REORDER_TASK, count), unroll=4) as i:
        out[i] = values[order[i].to(torch.int64)]
