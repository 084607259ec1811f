"""Keeps the random numbers of interleaved items apart, so that a seed set in one holds across its waits.

An item starts each turn with the generators in a state that no seed of the user's gives. One that is in another state
when the turn ends has been seeded or drawn from, and the item gets that state back for its next turn.
"""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..torch_private import without_torch_function


class _Generator(NamedTuple):
    get: Callable[[], Any]  # its state, in a form that `==` compares
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def _of_torch(generator: torch.Generator) -> _Generator:
    def get() -> bytes:
        with without_torch_function():
            return generator.get_state().numpy().tobytes()

    def set_state(state: bytes) -> None:
        with without_torch_function():
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    return _Generator(get, set_state, generator.manual_seed)


def _numpy_state() -> tuple[Any, ...]:
    name, key, *rest = np.random.get_state()
    return name, key.tobytes(), *rest  # type: ignore[attr-defined]


def _set_numpy_state(state: tuple[Any, ...]) -> None:
    np.random.set_state((state[0], np.frombuffer(state[1], np.uint32), state[2], state[3], state[4]))


class Stream:
    """One global generator. `last` is the state that the latest item to use it left."""

    def __init__(self, generator: _Generator) -> None:
        self._generator, self._original = generator, generator.get()
        self._seeds = random.Random(repr(self._original))
        self._last: tuple[int, Any] = (-1, None)
        self._reseed()
        self._first = self._shared = generator.get()

    def _reseed(self) -> None:
        self._generator.seed(self._seeds.getrandbits(32))

    def begin_turn(self, own: Any) -> None:
        self._shared = self._generator.get()
        if own is not None:
            self._generator.set(own)

    def is_untouched(self) -> bool:
        return self._generator.get() == self._shared

    def end_turn(self, item: int) -> Any:
        """The item's own state, or None."""
        state = self._generator.get()
        if state == self._shared:
            return None
        if item >= self._last[0]:
            self._last = item, state
        self._reseed()
        return state

    def close(self) -> None:
        if self._last[1] is not None:
            self._generator.set(self._last[1])
        elif self._generator.get() == self._first:
            self._generator.set(self._original)


def torch_streams() -> list[Stream]:
    return [Stream(_of_torch(generator)) for generator in (torch.default_generator, *torch.cuda.default_generators)]


def other_streams() -> list[Stream]:
    """Python's and NumPy's."""
    streams = [Stream(_Generator(random.getstate, random.setstate, random.seed))]
    if np.random.get_state(legacy=False)["bit_generator"] == "MT19937":  # the one that `np.random.seed` is meant for
        streams.append(Stream(_Generator(_numpy_state, _set_numpy_state, np.random.seed)))
    return streams
