"""The random generator, for any kernel that drops, and dropout itself."""

from typing import Any

import torch

from ...jit import Builder, Value, kernel, minimum, where
from ..memory import new_result
from . import reference
from .reference import COLUMNS, MULTIPLIERS

_ROWS_PER_TASK = 32


class Dropper:
    """Declares a kernel's dropout arguments and hashes with them, as `reference.keeps` does.

    Rows and columns are hashed once each into keys, which leaves six instructions for a vector of cells.
    """

    def __init__(self, k: Builder, dtype: torch.dtype) -> None:
        seed = k.integer("seed")
        self._low, self._high = seed.to(torch.int32), (seed >> 32).to(torch.int32)
        self._threshold, self._gain = k.integer("threshold").to(torch.int32), k.real("gain", dtype)

    @staticmethod
    def arguments(seed: torch.Tensor, p: float) -> dict[str, Any]:
        if not 0 <= p <= 1:
            raise ValueError(f"a dropout probability must be between 0 and 1, not {p}.")
        return {"seed": int(seed), "threshold": reference.threshold(p), "gain": reference.gain(p)}

    def row_key(self, row: Value) -> Value:
        return _mix(_mix(row.to(torch.int32) + self._low) ^ self._high)

    def column_key(self, column: Value) -> Value:
        return _mix(_mix(column.to(torch.int32) + self._high) + self._low)

    def factor(self, row_key: Value, column_key: Value) -> Value:
        """What a cell is multiplied by: 0 or 1 / (1 - p)."""
        return where(_scramble(row_key ^ column_key) >= self._threshold, self._gain, 0.0)


def _scramble(x: Value) -> Value:
    x = x * MULTIPLIERS[0]
    return (x ^ x >> 15) * (MULTIPLIERS[1] - 2**32)


def _mix(x: Value) -> Value:
    x = _scramble(x ^ x >> 16)
    return x ^ x >> 16


@kernel
def dropout(k: Builder, dtype: torch.dtype) -> None:
    x, out, size = k.pointer("x", dtype), k.pointer("out", dtype), k.integer("size")
    dropper, lanes = Dropper(k, dtype), k.lanes(dtype)
    column_keys = k.scratch(torch.int32, COLUMNS)
    with k.loop(0, COLUMNS, lanes) as column:
        column_keys.store(column, dropper.column_key(k.iota(lanes) + column.to(torch.int32)))
    with k.tasks() as task, k.loop(task * _ROWS_PER_TASK, (task + 1) * _ROWS_PER_TASK) as row:
        start, row_key = row * COLUMNS, dropper.row_key(row)
        with k.when(start < size):
            for j, count in k.strips(minimum(size - start, COLUMNS), lanes):
                factor = dropper.factor(row_key, column_keys.load(j, lanes=lanes))
                out.store(start + j, x.load(start + j, count) * factor, count)


def run(x: torch.Tensor, seed: torch.Tensor, p: float) -> torch.Tensor:
    out, size = new_result(x.shape, x.dtype), x.numel()
    tasks = -(-size // (COLUMNS * _ROWS_PER_TASK))
    dropout(x.dtype).launch(tasks, 4 * size, x=x.contiguous(), out=out, size=size, **Dropper.arguments(seed, p))
    return out
