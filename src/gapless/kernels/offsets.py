"""Offsets as kernels see them: checked, on the host, and usable as the key of a plan."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from .devices import host_tensor, on_device, queue_of

Integers: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]


class Offsets:
    """A private copy of checked offsets. Equal offsets share one object while they are in recent use."""

    def __init__(self, content: bytes) -> None:
        self.array: Integers = np.frombuffer(content, dtype=np.int64).copy()
        self.lengths: Integers = np.diff(self.array)
        self.starts: Integers = self.array[:-1]
        self.count, self.total = len(self.lengths), int(self.array[-1])
        self.longest = int(self.lengths.max(initial=0))
        if self.array[0] != 0:
            raise ValueError(f"offsets must start at 0, but item 0 starts at {self.array[0]}. Subtract that.")
        decreases = np.flatnonzero(self.array[1:] < self.starts)
        if len(decreases):
            item = decreases[0]
            raise ValueError(
                f"offsets must not decrease, but item {item} starts at {self.array[item]} and ends at "
                f"{self.array[item + 1]}. Offsets are 0 followed by the running sum of the lengths."
            )
        self.tensor = host_tensor(self.array)
        self._uploaded: dict[Hashable, torch.Tensor] = {}

    def on(self, device: torch.device, dtype: type = np.int64) -> torch.Tensor:
        """They go up once for each batch."""
        key = queue_of(device), dtype
        if key not in self._uploaded:
            self._uploaded[key] = on_device(self.array.astype(dtype), device)
        return self._uploaded[key]


_offsets_of = functools.lru_cache(maxsize=32)(Offsets)
forget = _offsets_of.cache_clear  # with the offsets go the plans that they key


def checked(offsets: torch.Tensor, total: int | None = None) -> Offsets:
    """Raises unless `offsets` cut exactly `total` rows into consecutive items."""
    if offsets.dim() != 1 or not len(offsets) or offsets.dtype not in (torch.int64, torch.int32):
        raise ValueError(
            f"offsets must be int64 or int32 with batch + 1 entries, not {offsets.dtype} of shape "
            f"{tuple(offsets.shape)}."
        )
    found = _offsets_of(offsets.numpy(force=True).astype(np.int64, copy=False).tobytes())
    if total is not None and found.total != total:
        item = min(int(np.searchsorted(found.array[1:], total, side="right")), found.count - 1)
        raise ValueError(
            f"offsets must end at the number of values, but item {max(item, 0)} ends at {found.array[item + 1]} "
            f"and there are {total} values. Pass the offsets that belong to these values."
        )
    return found


def running_sum(lengths: Integers) -> Integers:
    """The offsets of items with these lengths."""
    offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def spans(counts: Integers) -> tuple[Integers, Integers]:
    """For `counts[i]` entries of each owner `i`: every entry's owner, and its position there."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int64), counts)
    return owners, np.arange(len(owners), dtype=np.int64) - running_sum(counts)[owners]


def of_lengths(lengths: Sequence[int]) -> Offsets:
    return _offsets_of(running_sum(np.array(lengths, dtype=np.int64)).tobytes())
