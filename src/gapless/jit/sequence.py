"""Many launches in one native call: the threads start once, and meet at a barrier after each kernel."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from . import threads
from .builder import CACHE_LINE, HEADER, SCRATCH, Builder, round_up
from .kernel import Launch, kernel, team_for

_WORD = 8
_WalkBlock = ctypes.c_int64 * (len(HEADER) + 4)  # the arguments of `walk`


class Place(NamedTuple):
    """Stands for a tensor: so many bytes past one of the addresses that each run is given, or with base -1, past 0."""

    base: int
    offset: int = 0


Argument = Place | torch.Tensor | None


@kernel
def walk(k: Builder) -> None:
    """For each launch, `launches` has its code's address and where its block is in `blocks`."""
    launches, count = k.pointer("launches", torch.int64), k.integer("count")
    blocks, barrier = k.pointer("blocks", torch.int64), k.pointer("barrier", torch.uint8)
    with k.loop(0, count) as n:
        k.call_code(launches.address_at(2 * n), blocks + launches[2 * n + 1])
        with k.when(barrier.is_given() & (n + 1 < count)):
            k.call_code(barrier)


class LaunchSequence:
    """Launches, each with its changing arguments. Any number of threads may run it at once, on their own memory."""

    def __init__(self, launches: Sequence[tuple[Launch, Sequence[Argument]]], scratch: Place) -> None:
        """`scratch` needs `scratch_bytes` for each thread, and starts a cache line."""
        self._launches = [pair for pair in launches if pair[0].tasks > 0]
        self.scratch_bytes = max((launch.code.scratch_bytes for launch, _ in self._launches), default=0)
        self._work = sum(launch.work for launch, _ in self._launches)
        content, table, slots, places = bytearray(), [], [], []
        for launch, arguments in self._launches:
            start = len(content) // _WORD
            table += [launch.code.address, start]
            content += launch.packed.ljust(round_up(len(launch.packed), CACHE_LINE), b"\0")
            slots.append(start + SCRATCH)
            places.append(scratch)
            for (slot, name, dtype), argument in zip(launch.changing, arguments, strict=True):
                slots.append(start + slot)
                is_place = isinstance(argument, Place)
                places.append(argument if is_place else (-1, launch.code.address_of(name, dtype, argument)))  # type: ignore[arg-type]
        self._blocks, self._table = np.frombuffer(content, np.int64), np.array(table, np.int64)
        self._slots, (self._bases, offsets) = np.array(slots, np.int64), np.array(places, np.int64).reshape(-1, 2).T
        self._blocks[self._slots] = offsets

    def __call__(self, addresses: Sequence[int]) -> None:
        blocks, team = self._blocks.copy(), team_for(2, self._work)
        blocks[self._slots] += np.array([*addresses, 0])[self._bases]
        start, barrier = blocks.ctypes.data, threads.barrier()
        if team > 1 and barrier is None:
            for (launch, _), at in zip(self._launches, self._table[1::2].tolist(), strict=True):
                threads.run(launch.code.entry, start + _WORD * at, team)
            return
        block = _WalkBlock()
        block[len(HEADER) :] = [self._table.ctypes.data, len(self._launches), start, (team > 1 and barrier) or 0]
        threads.run(walk().entry, block, team)
