"""The memory for keys and values. It grows by blocks, so nothing is ever copied."""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from ..kernels.devices import on_device
from ..kernels.memory import new_result
from ..kernels.offsets import Integers
from ..kernels.paged import PAGE, Memory

_LEAST_PAGES = 1  # of a block
_GROWTH = 1 / 16  # the least share of the slots in use that is free after a collection


class Cache:
    """Nobody gives a slot back. When the free ones run out, those that no sequence lists are found."""

    def __init__(self, cells: int, dtype: torch.dtype, device: torch.device) -> None:
        """`cells` are those of a page."""
        self._cells, self._dtype, self._device = cells, dtype, device
        self._free, self._pages = np.empty(0, np.int64), np.empty(0, np.int64)
        self.memory = Memory([], torch.empty(0, dtype=torch.int64))

    @property
    def slots(self) -> int:
        return len(self._pages) * PAGE

    def take(self, count: int, in_use: Callable[[], Iterable[Integers]]) -> Integers:
        if count > len(self._free):
            is_free = np.ones(self.slots, np.bool_)
            for slots in in_use():
                is_free[slots] = False
            self._free = np.flatnonzero(is_free)
            spare = int((self.slots - len(self._free)) * _GROWTH)
            if count + spare // 2 > len(self._free):
                self._grow(max(-(-(count + spare - len(self._free)) // PAGE), _LEAST_PAGES))
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def _grow(self, pages: int) -> None:
        shape, first = (pages, self._cells), self.slots
        if self._device.type == "cpu":
            block = new_result(shape, self._dtype)
        else:
            block = torch.empty(shape, dtype=self._dtype, device=self._device)
        blocks = [*self.memory.blocks, block]
        start = (block.data_ptr() - blocks[0].data_ptr()) // self._dtype.itemsize
        self._pages = np.concatenate((self._pages, start + np.arange(pages) * self._cells))
        self._free = np.concatenate((self._free, np.arange(first, self.slots)))
        self.memory = Memory(blocks, on_device(self._pages, self._device))
