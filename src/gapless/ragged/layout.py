"""The sizes of a batch's items, and everything that derives from them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from ..cached import cached_property
from ..kernels.devices import host_tensor, queue_of
from ..kernels.offsets import Integers, running_sum, spans
from ..kernels.places import places

_known: weakref.WeakValueDictionary[tuple[int, bytes], Layout] = weakref.WeakValueDictionary()


class Layout:
    """`sizes[item, axis]` for each ragged axis. The packed rows of an item are its cells in row-major order.

    Layouts are immutable and live on the host. `of` gives equal sizes one object, so that batches built
    separately combine at the cost of an `is`, and share what is cached here.
    """

    on_creation: ClassVar[Callable[[], None]]

    def __init__(self, sizes: Integers) -> None:
        Layout.on_creation()
        self.sizes = sizes
        self.batch, self.axes = sizes.shape
        self.counts: Integers = sizes.prod(axis=1)
        self.starts: Integers = running_sum(self.counts)
        self.total = int(self.starts[-1])
        self.longest: tuple[int, ...] = tuple(sizes.max(axis=0, initial=0).tolist())
        self._lengths = tuple(np.ascontiguousarray(sizes.T))
        self._cache: dict[Hashable, Any] = {}

    @staticmethod
    def of(*lengths: Integers | Sequence[int]) -> Layout:
        """The layout with these lengths along its axes, outermost first."""
        sizes = np.stack([np.asarray(axis, dtype=np.int64) for axis in lengths], axis=1)
        key = (len(lengths), sizes.tobytes())
        return _known.get(key) or _known.setdefault(key, Layout(sizes))

    def lengths(self, axis: int) -> Integers:
        return self._lengths[axis]

    def select(self, axes: Sequence[int]) -> Layout:
        """The layout of these axes alone, in this order."""
        if tuple(axes) == tuple(range(self.axes)):
            return self
        return self.cached(("select", *axes), lambda: Layout.of(*map(self.lengths, axes)))

    def resized(self, axis: int, lengths: Integers) -> Layout:
        return Layout.of(*(lengths if n == axis else self.lengths(n) for n in range(self.axes)))

    @cached_property
    def largest(self) -> tuple[int, ...]:
        """The sizes of the item that has the most cells."""
        return tuple(self.sizes[self.counts.argmax()].tolist()) if self.batch else self.longest

    @cached_property
    def offsets(self) -> torch.Tensor:
        """`(batch + 1,)` on the host, for kernels."""
        return host_tensor(self.starts)

    @cached_property
    def cells(self) -> tuple[Integers, list[Integers]]:
        """Each packed row's item, and its position along each axis."""
        items, rest = spans(self.counts)
        positions = []
        for axis in range(self.axes - 1, 0, -1):
            rest, position = np.divmod(rest, self.lengths(axis)[items])
            positions.append(position)
        return items, [rest, *reversed(positions)]

    @cached_property
    def strides(self) -> Integers:
        """`(batch, axes)`: how many packed rows a step along each axis passes."""
        return _row_major(self.sizes)

    def rows(self, items: Integers, positions: Sequence[Integers | int]) -> Integers:
        """The packed rows of these cells: the inverse of `cells`."""
        within = positions[0]
        for axis in range(1, self.axes):
            within = within * self.lengths(axis)[items] + positions[axis]
        return self.starts[items] + within

    def cached(self, key: Hashable, build: Callable[[], Any]) -> Any:
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def forget(self) -> None:
        self._cache.clear()

    def index(self, key: Hashable, like: torch.Tensor, steps: Callable[[], tuple[Integers, Integers]]) -> torch.Tensor:
        """A place for each packed row, made once on `like`'s device. `steps` gives each item's start and strides."""
        return self.cached((key, queue_of(like.device)), lambda: places(like, self.sizes, *steps()))

    def places_in(self, grid: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
        """Where each packed row is in a flattened padded batch of these sizes."""
        strides = _row_major(np.array(grid, dtype=np.int64))
        return self.index(("padded", grid), like, lambda: (np.arange(self.batch) * strides[0], strides[1:]))


def _row_major(sizes: Integers) -> Integers:
    """The strides for sizes that lie along the last dim."""
    strides = np.ones_like(sizes)
    strides[..., :-1] = np.cumprod(sizes[..., :0:-1], axis=-1)[..., ::-1]
    return strides


def require_same_batch(action: str, left: int, right: int) -> None:
    if left != right:
        raise ValueError(f"cannot {action} batches of {left} and {right} items. Pack both from the same examples.")


def require_same_lengths(action: str, left: Integers, right: Integers) -> None:
    require_same_batch(action, len(left), len(right))
    if not np.array_equal(left, right):
        item = int(np.argmax(left != right))
        raise ValueError(
            f"cannot {action} ragged batches with different lengths: item {item} has {left[item]} on the left and "
            f"{right[item]} on the right.\nPack both from the same examples, or call .padded() on each."
        )
