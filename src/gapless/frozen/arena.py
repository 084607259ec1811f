"""Where a program's buffers lie in one block of memory. Those that are never in use together overlap."""

import threading
from collections.abc import Callable, Collection, Sequence

import torch

from ..kernels.memory import new_result
from .steps import Kernel, Step
from .views import Buffer

_ALIGNMENT = 64


class Arena(threading.local):
    """Each thread has its own block, which grows to the largest call."""

    block = torch.empty(0, dtype=torch.uint8)

    def address(self, size: int) -> int:
        if len(self.block) < size + _ALIGNMENT:
            self.block = Arena.block  # the old one goes first
            self.block = new_result((size + _ALIGNMENT,), torch.uint8)
        start = self.block.data_ptr()
        return start + -start % _ALIGNMENT


class Plan:
    """Which buffer lies above which. It is chosen at the captured sizes, and holds at any."""

    def __init__(self, steps: Sequence[Step], elsewhere: Collection[Buffer], size_of: Callable[[Buffer], int]) -> None:
        spans: dict[Buffer, tuple[int, int]] = {}
        for time, step in enumerate(steps):
            for x in [step.out, *step.reads()] if isinstance(step, Kernel) else []:
                if isinstance(x, Buffer) and x.constant is None and x.owner not in elsewhere:
                    spans[x.owner] = spans.get(x.owner, (time, time))[0], time
        sizes, starts = {buffer: size_of(buffer) for buffer in spans}, dict[Buffer, int]()

        def rivals(buffer: Buffer) -> list[Buffer]:
            first, last = spans[buffer]
            return [x for x in starts if x is not buffer and spans[x][0] <= last and first <= spans[x][1]]

        for buffer in sorted(spans, key=lambda buffer: -sizes[buffer]):  # each takes the lowest gap that it fits
            start = 0
            for rival in sorted(rivals(buffer), key=starts.__getitem__):
                if starts[rival] < start + max(sizes[buffer], 1):
                    start = max(start, starts[rival] + max(sizes[rival], 1))
            starts[buffer] = start
        order = sorted(starts, key=starts.__getitem__)
        self._below = [(buffer, [x for x in rivals(buffer) if starts[x] < starts[buffer]]) for buffer in order]

    def place(self, size_of: Callable[[Buffer], int]) -> tuple[dict[Buffer, int], int]:
        """Each buffer's offset, and the bytes of all."""
        starts, ends = {}, dict[Buffer, int]()
        for buffer, below in self._below:
            start = starts[buffer] = max([ends[x] for x in below], default=0)
            size = size_of(buffer)
            ends[buffer] = start + size + -size % _ALIGNMENT
        return starts, max(ends.values(), default=0)
