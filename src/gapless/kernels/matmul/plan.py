"""Finds each item's matrices in their tensors, and cuts the products into square blocks."""

from typing import Any, NamedTuple

import numpy as np
import torch

from ..offsets import Integers, checked, running_sum, spans
from .reference import Side

BLOCK_FIELDS = 12  # rows, depth and columns; then for a, b and the result, the start and the two strides


class Product(NamedTuple):
    """The operator's arguments."""

    a: torch.Tensor
    b: torch.Tensor
    rows: Side
    depth: Side
    columns: Side
    flip_a: bool
    flip_b: bool
    flip: bool
    total: int

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = self.a.shape[2:3] * (self.rows is None), self.b.shape[-1:] * (self.columns is None)
        return (self.total, self.a.size(1), *rows, *columns)

    def multiplications(self) -> int:
        """For one head."""
        rows, depth, columns = np.broadcast_arrays(*self._sizes())
        return int((rows * depth) @ columns)

    def _sizes(self) -> list[Any]:
        """Of the rows, the depth and the columns: each an int, or an array of lengths."""
        lengths = [None if offsets is None else checked(offsets).lengths for offsets in self[2:5]]
        batches = {len(each) for each in lengths if each is not None}
        if len(batches) != 1:
            raise ValueError(
                f"a ragged matrix product needs offsets of one batch, but they count {sorted(batches)} items."
            )
        static = self.a.shape[2:3], self.a.shape[-1:], self.b.shape[-1:]
        return [sum(size) if each is None else each for each, size in zip(lengths, static, strict=True)]

    def blocks(self, out: torch.Tensor, side: int) -> Integers:
        """`(blocks, BLOCK_FIELDS)`. Raises unless the operands fit."""
        m, k, n = self._sizes()
        rows, depth, columns = np.broadcast_arrays(m, k, n)
        across = -(-columns // side)
        item, block = spans(-(-rows // side) * across)
        i, j = (side * index for index in np.divmod(block, across[item]))
        fields = [np.minimum(rows[item] - i, side), depth[item], np.minimum(columns[item] - j, side)]
        for x, name, shape, flipped, row, column in (
            (self.a, "a", (m, k), self.flip_a, i, 0),
            (self.b, "b", (k, n), self.flip_b, 0, j),
            (out, "the result", (m, n), self.flip, i, j),
        ):
            located = _locate(x, name, shape, len(rows), self.a.size(1), flipped)
            start, down, along = (np.broadcast_to(each, len(rows))[item] for each in located)
            fields += [start + row * down + column * along, down, along]
        return np.stack(fields, axis=1)


def _locate(x: torch.Tensor, name: str, shape: tuple[Any, Any], batch: int, heads: int, flipped: bool) -> list[Any]:
    """Checks an operand against its sizes, each an int or an array of lengths. Gives each item's start and strides."""
    ragged = [size for size in shape if not isinstance(size, int)]
    counts = np.prod([np.ones(batch, np.int64), *ragged], axis=0)
    expected = (int(counts.sum()), heads, *(size for size in shape if isinstance(size, int)))
    if x.shape != expected:
        raise ValueError(f"a ragged matrix product needs {name} as {expected}, not {tuple(x.shape)}.")
    step, static = x.stride(0), iter(x.stride()[2:])
    strides: list[Any] = [next(static) if isinstance(size, int) else step for size in shape]
    if len(ragged) == 2:
        strides = [step, step * shape[0]] if flipped else [step * shape[1], step]
    return [running_sum(counts)[:-1] * step, *strides]
