"""Keeps the random numbers of interleaved items apart, so that a seed set in one holds across its waits.

An item starts each turn with the generators in a state that no seed of the user's gives. One that is in another state
when the turn ends has been seeded or drawn from, and the item gets that state back for its next turn.
"""

import ctypes
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..torch_private import without_torch_function


class _Generator(NamedTuple):
    get: Callable[[], Any]  # its state
    glance: Callable[[], Any]  # enough of that for `==` to show a change
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def _of_torch(generator: torch.Generator) -> _Generator:
    def get() -> bytes:
        with without_torch_function():
            return generator.get_state().numpy().tobytes()

    def set_state(state: bytes) -> None:
        with without_torch_function():
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    return _Generator(get, get, set_state, generator.manual_seed)


def _of_numpy(bits: np.random.MT19937) -> _Generator:
    def glance() -> bytes:
        """Its 624 words and its position. `get_state` takes a hundred times as long."""
        return ctypes.string_at(bits.ctypes.state_address, 625 * 4)

    return _Generator(np.random.get_state, glance, np.random.set_state, np.random.seed)


class Stream:
    """One global generator. `last` is the state that the latest item to use it left."""

    def __init__(self, generator: _Generator) -> None:
        self._generator, self._original = generator, generator.get()
        self._seeds = random.Random(repr(generator.glance()))
        self._last: tuple[int, Any] = (-1, None)
        self._reseed()
        self._first = self._shared = generator.glance()

    def _reseed(self) -> None:
        self._generator.seed(self._seeds.getrandbits(32))

    def look_again(self) -> None:
        """After the shared state has changed between two turns, as when batched calls draw."""
        self._shared = self._generator.glance()

    def begin_turn(self, own: Any) -> None:
        if own is not None:
            self._generator.set(own)

    def is_untouched(self) -> bool:
        return self._generator.glance() == self._shared

    def end_turn(self, item: int) -> Any:
        """The item's own state, or None."""
        if self.is_untouched():
            return None
        state = self._generator.get()
        if item >= self._last[0]:
            self._last = item, state
        self._reseed()
        self.look_again()
        return state

    def close(self) -> None:
        if self._last[1] is not None:
            self._generator.set(self._last[1])
        elif self._generator.glance() == self._first:
            self._generator.set(self._original)


def torch_streams() -> list[Stream]:
    return [Stream(_of_torch(generator)) for generator in (torch.default_generator, *torch.cuda.default_generators)]


def other_streams() -> list[Stream]:
    """Python's and NumPy's."""
    streams = [Stream(_Generator(random.getstate, random.getstate, random.setstate, random.seed))]
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if isinstance(bits, np.random.MT19937):  # the one that `np.random.seed` is meant for
        streams.append(Stream(_of_numpy(bits)))
    return streams
