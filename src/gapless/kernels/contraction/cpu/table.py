"""One path as a loop over a table of its coefficients: slower for each term, but its code does not grow with them."""

import functools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ....jit import Builder, Index, Matrix, Pointer, Value, routine
from ...devices import host_tensor
from ..plan import Terms
from .immediates import Use


class Table(NamedTuple):
    """The terms, sorted by the result's component. That index is delta-coded, as the `runs` of terms that share it."""

    runs: Pointer
    picks: Pointer  # for each term, the component of each factor that has several
    coefficients: Pointer


class Tables:
    """All of a kernel's tables, end to end."""

    def __init__(self) -> None:
        self._arrays: tuple[list[int], list[int], list[float]] = ([], [], [])
        self._starts: dict[tuple[Terms, tuple[int, ...], int], tuple[int, ...]] = {}

    def add(self, terms: Terms, dims: tuple[int, ...], by: int) -> tuple[int, ...]:
        """Where the table for the derivative by factor `by` starts in each array."""
        if (terms, dims, by) not in self._starts:
            self._starts[terms, dims, by] = tuple(len(array) for array in self._arrays)
            picks, order = np.array(terms.picks), np.argsort(terms.picks[by], kind="stable")
            varying = [n for n, dim in enumerate(dims) if n != by and dim > 1]
            self._arrays[0].extend(np.bincount(picks[by], minlength=dims[by]).tolist())
            self._arrays[1].extend(picks[varying][:, order].T.flatten().tolist())
            self._arrays[2].extend(np.array(terms.coefficients)[order].tolist())
        return self._starts[terms, dims, by]

    def arguments(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        kinds = (np.int32, np.uint16, np.float64 if dtype == torch.float64 else np.float32)
        return {
            name: host_tensor(np.array(array, dtype=kind))
            for name, array, kind in zip(Table._fields, self._arrays, kinds, strict=True)
        }


def with_table(k: Builder, uses: tuple[Use, ...], by: int, table: Table, width: int) -> None:
    """The derivative by one factor. Sizes and strides are run-time values, so that most paths share the code."""

    def loose(matrix: Matrix | None) -> Matrix:
        assert matrix is not None
        return Matrix(matrix.data, k.value(matrix.row, torch.int64))

    use, others = uses[by], uses[:by] + uses[by + 1 :]
    varying = tuple((loose(other.source), other.is_vector) for other in others if other.dim > 1)
    fixed = tuple((loose(other.source), other.is_vector) for other in others if other.dim == 1)
    add = use.add or use.twin != by
    _walk(k, loose(use.result), k.value(use.dim, torch.int64), use.is_vector, add, varying, fixed, table, width)


Source = tuple[Matrix, bool]  # and whether it is a vector


@routine
def _walk(
    k: Builder,
    result: Matrix,
    dim: Value,
    is_vector: bool,
    add: bool,
    varying: tuple[Source, ...],
    fixed: tuple[Source, ...],
    table: Table,
    width: int,
) -> None:
    """Reading a term is shared by several vectors of channels. Factors with one component multiply the sums."""
    dtype = result.data.dtype
    if not is_vector and not add:
        with k.loop(0, dim) as c:
            result.at(c).data.store(0, k.vector(0, dtype))
    for first, strip in _groups(k, width, k.lanes(dtype)):
        start = k.variable(0)
        with k.loop(0, dim) as c:
            totals, stop = [k.variable(k.vector(0, dtype)) for _ in strip], start + table.runs[c].to(torch.int64)
            with k.loop(start.get(), stop) as term:
                scale, vectors = table.coefficients[term], []
                for n, (matrix, has_channels) in enumerate(varying):
                    row = matrix.at(table.picks[term * len(varying) + n].to(torch.int64)).data
                    if has_channels:
                        vectors.append((row + first).in_register())
                    else:
                        scale = scale * row[0]
                scales = k.vector(scale, dtype)
                for at, total in zip(strip, totals, strict=True):
                    entries = [row.load(at) for row in vectors] or [k.vector(1, dtype)]
                    total.fma(functools.reduce(operator.mul, entries[1:], scales), entries[0])
            start.set(stop)
            for at, total in zip(strip, totals, strict=True):
                entries = [m.data.load(first + at) if has_channels else m.data[0] for m, has_channels in fixed]
                value, cell = functools.reduce(operator.mul, entries, total.get()), result.at(c).data
                cell = cell + (first + at) if is_vector else cell
                cell.store(0, value + cell.load() if add or not is_vector else value)


def _groups(k: Builder, width: int, lanes: int) -> Iterator[tuple[Index, range]]:
    size = min(8 * lanes, width)
    with k.loop(0, width - width % size, size) as first:
        yield first, range(0, size, lanes)
    if width % size:
        yield width - width % size, range(0, width % size, lanes)
