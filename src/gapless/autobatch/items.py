"""The items of one `map`: reads each from the iterables when its turn comes, and calls `fn` on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ..ragged.trees import leaves
from ..torch_private import without_torch_function
from .eager import Eager

_RUN_NO_CODE = (list, tuple, range, str, dict, set, np.ndarray, torch.Tensor)


class Cancelled(BaseException):
    """Unwinds an item that the loop would not have finished. `except Exception` in `fn` lets it through."""


class Items:
    """`runs_code` says that reading an item may do anything, as a generator does."""

    def __init__(self, fn: Callable[..., Any], iterables: Sequence[Iterable[Any]]) -> None:
        self.fn, self.results = fn, list[Any]()
        self.runs_code = any(type(iterable) not in _RUN_NO_CODE for iterable in iterables)
        self.is_reading, self.is_exhausted = False, False
        self._arguments = zip(*iterables, strict=False)

    def read(self, eager: Eager) -> tuple[Any, ...] | None:
        """The next item's arguments, or None. A generator may write to what recorded calls read, so it is watched."""
        self.results.append(None)
        self.is_reading = True
        eager.at_once += 1
        try:
            arguments = next(self._arguments, None)
        finally:
            eager.at_once -= 1
            self.is_reading = False
        if arguments is None:
            self.results.pop()
            self.is_exhausted = True
        return arguments

    @property
    def started(self) -> int:
        return len(self.results)


def contents(arguments: Any) -> list[object]:
    """What is in an item's containers and NumPy memory, where a change can't be seen as it happens."""
    found: list[object] = []
    with without_torch_function():
        for leaf in leaves(arguments):
            if type(leaf) is torch.Tensor and _may_be_numpy_memory(leaf):
                leaf = leaf.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy()
            if isinstance(leaf, np.ndarray | bytearray):
                found.append(bytes(leaf) if isinstance(leaf, bytearray) else leaf.tobytes())
            elif isinstance(leaf, int | float | str):
                found.append(repr(leaf))
            else:
                found.append(id(leaf))
    return found


def _may_be_numpy_memory(x: torch.Tensor) -> bool:
    return x.is_cpu and x.layout is torch.strided and not x.is_nested and not x.untyped_storage().resizable()
