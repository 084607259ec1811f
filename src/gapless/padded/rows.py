"""Which positions of a padded tensor are computed."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np
import torch

from ..cached import cached_property
from ..kernels.devices import on_device, queue_of
from ..kernels.offsets import Integers

Booleans: TypeAlias = np.ndarray[Any, np.dtype[np.bool_]]
_by_content: weakref.WeakValueDictionary[Hashable, Rows] = weakref.WeakValueDictionary()
_recent: collections.deque[Rows] = collections.deque(maxlen=16)  # so that a model's layers share the indices


class Rows:
    """A mask over some dims, such as `(batch, length)`. Packed data has a row for each True, in row-major order.

    It is immutable, lives on the host, and has no dim of size 1. Equal masks share one object.
    """

    def __init__(self, mask: Booleans) -> None:
        self.mask, self.count = mask, int(np.count_nonzero(mask))
        self._cache: dict[Hashable, Any] = {}

    @staticmethod
    def of(mask: Booleans) -> Rows:
        mask = mask.squeeze()
        key = (mask.shape, mask.tobytes())
        rows = _by_content.get(key)
        if rows is None:
            rows = _by_content.setdefault(key, Rows(mask.copy()))
            _recent.append(rows)
        return rows

    @cached_property
    def numbers(self) -> Integers:
        """The packed row of each position, or -1."""
        numbers = np.full(self.mask.shape, -1, dtype=np.int64)
        numbers[self.mask] = np.arange(self.count)
        return numbers

    @cached_property
    def first_gap(self) -> tuple[int, ...]:
        """A position that is not computed."""
        return tuple(map(int, np.unravel_index(self.mask.argmin(), self.mask.shape)))

    def places(self, sizes: tuple[int, ...], device: torch.device) -> torch.Tensor:
        """Where each row is in a flattened tensor of these sizes, each of which is the mask's or 1."""

        def build() -> Integers:
            everywhere = np.arange(np.prod(sizes), dtype=np.int64).reshape(sizes)
            return np.broadcast_to(everywhere, self.mask.shape)[self.mask]

        return self.on(device, ("places", sizes), build)

    def on(self, device: torch.device, key: Hashable, build: Callable[[], np.ndarray[Any, Any]]) -> torch.Tensor:
        """An array that derives from the mask, built and sent to the device once."""
        key = (key, queue_of(device))
        if key not in self._cache:
            self._cache[key] = on_device(build(), device)
        return self._cache[key]
