"""Copies values between their compact form and a dense matrix, or into the order of the transposed pattern."""

import operator

import torch

from ....jit import Builder, Pointer, Value, kernel, minimum, where

_AHEAD = 8192  # bytes: the hardware's prefetcher stops at each page, and while a row's values are picked out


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


@kernel
def sparse_read(k: Builder, dtype: torch.dtype, bits: torch.dtype, index: torch.dtype) -> None:
    """Takes the pattern's values from a dense matrix, in one pass. For each band, counts the nonzeros of both."""
    offsets, indices = k.pointer("offsets", torch.int32), k.pointer("indices", index)
    bands, counts = k.pointer("bands", torch.int64), k.pointer("counts", torch.int64)
    values, dense = k.pointer("values", dtype).view(bits), k.pointer("dense", dtype).view(bits)
    columns = k.integer("columns")
    with k.tasks() as band:
        in_dense = k.variable(0)
        with k.loop(bands[band], bands[band + 1]) as row:
            line, start, stop = dense + row * columns, offsets[row].to(torch.int64), offsets[row + 1].to(torch.int64)
            in_dense.set(in_dense + _nonzeros(k, line, columns, _AHEAD // bits.itemsize))
            with k.loop(start, stop, unroll=4) as i:
                values[i] = line[indices[i].to(torch.int64)]
        start, stop = offsets[bands[band]].to(torch.int64), offsets[bands[band + 1]].to(torch.int64)
        counts[2 * band], counts[2 * band + 1] = in_dense, _nonzeros(k, values + start, stop - start, 0)


def _nonzeros(k: Builder, floats: Pointer, size: Value, ahead: int) -> Value:
    """The floats are given as integers, so that a NaN or a subnormal counts, and a negative zero does not."""
    lanes = k.lanes(floats.dtype)
    total = k.variable(k.value(0, torch.int32, lanes))
    for at, count in k.strips(size, lanes):
        if ahead:
            floats.prefetch(at + ahead, 2)
        total.set(total + where((floats.load(at, count) << 1).differs(0), k.value(1, torch.int32, lanes), 0))
    return total.reduce(operator.add).to(torch.int64)


REORDER_TASK = 1 << 14


@kernel
def sparse_reorder(k: Builder, dtype: torch.dtype) -> None:
    values, order, out = k.pointer("values", dtype), k.pointer("order", torch.int32), k.pointer("out", dtype)
    count = k.integer("count")
    with k.tasks() as task, k.loop(task * REORDER_TASK, minimum((task + 1) * REORDER_TASK, count), unroll=4) as i:
        out[i] = values[order[i].to(torch.int64)]
