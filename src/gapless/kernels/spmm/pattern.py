"""Where a sparse matrix's nonzeros are. Its values are always in row-major order, whatever the machine."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch

from ...cached import cached_property
from ..devices import host_tensor
from ..offsets import Integers, running_sum

Derived = TypeVar("Derived")
LARGEST = 2**31 - 1  # of the rows, the columns and the nonzeros
_FORMAT = 1  # of the code, which pickles and exported programs hold
_HEADER = 4  # int32 fields: format, rows, columns, nonzeros
_SLACK = 64  # zero indices after the last, so that a kernel may read a whole vector of them
_REMEMBERED = 128  # choices and launches of a pattern: a few for each recent token count
_by_address: weakref.WeakValueDictionary[int, Pattern] = weakref.WeakValueDictionary()


class Pattern:
    """Checked, immutable CSR indices. `code` holds all of it in one tensor, which is how operators take it."""

    def __init__(self, shape: tuple[int, int], offsets: Any, indices: Any) -> None:
        self.rows, self.columns = self.shape = (int(shape[0]), int(shape[1]))
        self.count = len(indices)
        self.density = self.count / max(self.rows * self.columns, 1)
        _check(self.shape, np.asarray(offsets), np.asarray(indices))
        front = np.concatenate(([_FORMAT, *self.shape, self.count], offsets)).astype("<i4")
        back = np.pad(np.asarray(indices).astype(_index_type(self.columns)), (0, _SLACK))
        code = np.concatenate((front.view(np.uint8), back.view(np.uint8)))
        _, self.offsets, self.indices = _fields(code)
        self.code = host_tensor(code)
        self._derived: dict[Hashable, Any] = {}
        self._recent: dict[Hashable, Any] = {}
        _by_address[self.code.data_ptr()] = self

    @staticmethod
    def of(matrix: torch.Tensor) -> Pattern:
        """The pattern of a dense matrix's nonzeros."""
        mask = (matrix if matrix.dtype == torch.bool else matrix != 0).numpy(force=True)
        rows, columns = mask.shape
        places = np.flatnonzero(mask)
        offsets = np.searchsorted(places, np.arange(rows + 1) * columns)
        return Pattern((rows, columns), offsets, places - np.repeat(np.arange(rows) * columns, np.diff(offsets)))

    @staticmethod
    def decode(code: torch.Tensor) -> Pattern:
        """The pattern that has this code. A code from elsewhere, such as a saved program, is copied and checked."""
        found = _by_address.get(code.data_ptr()) or getattr(code, "_gapless_pattern", None)
        if found is None:
            if code.dtype != torch.uint8 or code.dim() != 1:
                raise ValueError(f"a pattern's code is a vector of bytes, not {code.dtype} of {tuple(code.shape)}.")
            found = code._gapless_pattern = Pattern(*_fields(code.numpy(force=True).copy()))  # type: ignore[attr-defined]
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        """Saved models name `Pattern.decode`, so it must stay importable from here and read every format."""
        return Pattern.decode, (self.code.clone(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Pattern:
        return self

    def derive(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        """Something that follows from the pattern, made once."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def remember(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        """The same for what also depends on a batch's size. Only the recent ones are kept."""
        found = self._recent.get(key)
        if found is None:
            if len(self._recent) >= _REMEMBERED:
                self._recent = {}
            found = self._recent[key] = make()
        return found

    def recall(self, key: Hashable) -> Any:
        """What is remembered for the key, if anything."""
        return self._recent.get(key)

    def row_of_each(self) -> Integers:
        return np.repeat(np.arange(self.rows), np.diff(self.offsets))

    def places(self) -> torch.Tensor:
        """Where each value is in the flattened dense matrix."""
        return host_tensor(self.row_of_each() * self.columns + self.indices)

    def some_rows(self, start: int, stop: int) -> tuple[Pattern, slice]:
        """The pattern of these rows, and which values are theirs."""
        first, last = int(self.offsets[start]), int(self.offsets[stop])

        def make() -> Pattern:
            return Pattern(
                (stop - start, self.columns), self.offsets[start : stop + 1] - first, self.indices[first:last]
            )

        return self if stop - start == self.rows else self.derive((start, stop), make), slice(first, last)

    def block_diagonal(self, groups: int) -> Pattern:
        """The same values, with each of `groups` equal runs of rows reading columns of its own."""

        def make() -> Pattern:
            shift = self.row_of_each() // (self.rows // groups) * self.columns
            return Pattern((self.rows, groups * self.columns), self.offsets, self.indices + shift)

        return self if groups == 1 else self.derive(("groups", groups), make)

    def paired(self) -> Pattern | None:
        """The pattern of pairs of columns, if its nonzeros all come in such pairs."""

        def make() -> Pattern | None:
            if self.columns % 2 or self.block[1] % 2:
                return None
            return Pattern((self.rows, self.columns // 2), self.offsets // 2, self.indices[::2] // 2)

        return self.derive("paired", make)

    def padded_indices(self) -> torch.Tensor:
        """The indices, and the zeros that follow them in the code."""
        return host_tensor(self.code.numpy()[4 * (_HEADER + self.rows + 1) :].view(self.indices.dtype))

    def transposed(self, taps: int = 1) -> tuple[Pattern, torch.Tensor]:
        """The pattern with `(row, (channel, tap))` moved to `(channel, (row, tap))`, and its values' old places."""

        def make() -> tuple[Pattern, torch.Tensor]:
            channels, tap = np.divmod(self.indices.astype(np.int64), taps)
            order = np.argsort(channels.astype(self.indices.dtype), kind="stable")
            offsets = running_sum(np.bincount(channels, minlength=self.columns // taps))
            moved = Pattern((self.columns // taps, self.rows * taps), offsets, (self.row_of_each() * taps + tap)[order])
            return moved, host_tensor(order.astype(np.int32))

        return self.derive(("transposed", taps), make)

    def repeats(self) -> np.ndarray[Any, np.dtype[np.bool_]]:
        """Whether each row has the same columns as the one before."""
        lengths, owners = np.diff(self.offsets), self.row_of_each()
        above = self.indices[np.maximum(np.arange(self.count) - lengths[owners], 0)]
        differences = np.bincount(owners[above != self.indices], minlength=self.rows)
        return (differences == 0) & (lengths == np.concatenate(([-1], lengths[:-1])))

    @cached_property
    def block(self) -> tuple[int, int]:
        """The largest blocks that are each full or empty. Those at the matrix's far edges may be cut short."""
        if not self.count:
            return 1, 1
        indices, joined = self.indices.astype(np.int64), np.zeros(self.count + 1, dtype=bool)
        joined[1:-1] = np.diff(indices) == 1
        joined[self.offsets] = False
        edges = np.concatenate((indices[~joined[:-1]], (indices[~joined[1:]] + 1) % self.columns))
        width = np.gcd.reduce(np.flatnonzero(np.bincount(edges)))
        return int(np.gcd.reduce(np.flatnonzero(~self.repeats()))) or self.rows, int(width) or self.columns


def _index_type(columns: int) -> np.dtype[Any]:
    return np.dtype("<u2" if columns <= 2**16 else "<i4")


def _fields(code: np.ndarray[Any, Any]) -> tuple[tuple[int, int], Any, Any]:
    """Views of a code's shape, offsets and indices."""
    version, rows, columns, count = np.resize(code, 4 * _HEADER).view("<i4").tolist()
    if version > _FORMAT:
        raise ValueError(f"this sparse pattern was saved in format {version}, newer than {_FORMAT}. Upgrade gapless.")
    split, index = 4 * (_HEADER + rows + 1), _index_type(columns)
    if min(version - 1, rows, count) < 0 or len(code) != split + (count + _SLACK) * index.itemsize:
        raise ValueError(f"a sparse pattern is damaged: {len(code)} bytes don't hold {rows} rows and {count} nonzeros.")
    return (rows, columns), code[4 * _HEADER : split].view("<i4"), code[split:].view(index)[:count]


def _check(shape: tuple[int, int], offsets: np.ndarray[Any, Any], indices: np.ndarray[Any, Any]) -> None:
    (rows, columns), count = shape, len(indices)
    if min(shape) < 0 or max(rows, columns, count) > LARGEST:
        raise ValueError(f"a {rows} x {columns} matrix with {count} nonzeros is past the limit of {LARGEST} for each.")
    if offsets.shape != (rows + 1,) or offsets[0] != 0 or offsets[-1] != count or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"the row offsets must be {rows + 1} numbers that rise from 0 to the {count} nonzeros.")
    if count and not 0 <= indices.min() <= indices.max() < columns:
        wrong = indices.min() if indices.min() < 0 else indices.max()
        raise ValueError(f"column index {wrong} is out of range for {columns} columns.")
    falls = np.concatenate(([False], indices[1:] <= indices[:-1], [False]))
    falls[offsets] = False
    if falls.any():
        row = np.searchsorted(offsets, falls.argmax(), side="right") - 1
        raise ValueError(f"the column indices of row {row} are not in increasing order.")
