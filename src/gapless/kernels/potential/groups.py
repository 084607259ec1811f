"""A kernel's view of the atoms' groups, and of weights that differ by element."""

from typing import NamedTuple

import torch

from ...jit import Builder, Index, Matrix, Pointer, Value


class Group(NamedTuple):
    first: Value
    size: Value
    weights: Pointer


class Groups:
    """`groups` has each one's first atom, size and element. `weights` has the address of each element's."""

    def __init__(self, k: Builder, dtype: torch.dtype) -> None:
        self._table, self._weights = k.pointer("groups", torch.int64), k.pointer("weights", torch.int64)
        self._dtype = dtype

    def __getitem__(self, number: Index) -> Group:
        entry = self._table + 3 * number
        return Group(entry[0], entry[1], self._weights.address_at(entry[2]).view(self._dtype))


def rows(k: Builder, name: str, dtype: torch.dtype) -> Matrix:
    """Declares a matrix argument and its stride."""
    return Matrix(k.pointer(name, dtype), k.integer(f"{name}_size"))
