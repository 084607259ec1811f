"""The Python attributes that a captured program has built in."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from ..torch_private import own_parameters, tables_of, version_of

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_UNREAD = _OF_EVERY_MODULE - {"training"}  # the tables among them are watched on their own
_LARGEST = 256  # a larger collection, such as a vocabulary, would take too long to compare in each call
_MISSING = object()


class State:
    """Those of a module and all within it, with what their lists, dicts and objects such as a config hold.

    The attributes that are `ignored` may be replaced, or change within.
    """

    def __init__(self, model: nn.Module, ignored: Collection[str] = ()) -> None:
        watched, hooks = {}, {}
        for module in model.modules():
            watched.update({id(table): table for table in (*tables_of(module), own_parameters(module)) if table})
            for name, value in vars(module).items():
                if name in _OF_EVERY_MODULE:
                    hooks.update({id(value): value} if isinstance(value, dict) else {})
                elif name != "forward" and name not in ignored:
                    watched.update({id(x): x for x in _collections(value, 2)})
        self._all = list((hooks | watched).values())
        self._copies = [x.copy() for x in self._all]
        self._tables = [x for x in watched.values() if isinstance(x, dict)]
        self._others = [x for x in watched.values() if not isinstance(x, dict)]
        self._sizes, self._other_copies = list(map(len, self._tables)), [x.copy() for x in self._others]
        entries = [(table, key) for table in self._tables for key in table if key not in _UNREAD and key not in ignored]
        self._owners, self._keys = [table for table, _ in entries], [key for _, key in entries]
        self._values = [table[key] for table, key in entries]
        self._tensors = [x for x in self._values if isinstance(x, torch.Tensor) and not x.is_inference()]
        self._versions = list(map(version_of, self._tensors))

    def is_unchanged(self, but_for_writes: bool = False) -> bool:
        """It runs in each call, after the weights have flushed the caches, so it reads as little as it can."""
        try:
            is_same = list(map(dict.get, self._owners, self._keys)) == self._values
            is_same = is_same and (but_for_writes or list(map(version_of, self._tensors)) == self._versions)
            return is_same and list(map(len, self._tables)) == self._sizes and self._others == self._other_copies
        except (RuntimeError, ValueError):  # a tensor or an array was replaced
            return False

    def put_back(self) -> bool:
        """Undoes every change, and says whether there was one."""
        changed = [(x, old) for x, old in zip(self._all, self._copies, strict=True) if not _is_same(x, old)]
        for x, old in changed:
            x.clear()
            x.extend(old) if isinstance(x, list) else x.update(old)
        return bool(changed)


def _collections(x: Any, depth: int) -> Iterator[Any]:
    if not isinstance(x, list | dict | set) and not callable(x) and not hasattr(x, "shape"):
        x = getattr(x, "__dict__", None)
    if isinstance(x, list | dict | set) and len(x) <= _LARGEST:
        yield x
        for value in (x.values() if isinstance(x, dict) else x) if depth > 1 else ():
            yield from _collections(value, depth - 1)


def _is_same(x: Any, old: Any) -> bool:
    if isinstance(x, set):
        return x == old
    if isinstance(x, dict):
        return x.keys() == old.keys() and all(_is_same_value(x[key], old[key]) for key in x)
    return all(itertools.starmap(_is_same_value, itertools.zip_longest(x, old, fillvalue=_MISSING)))


def _is_same_value(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and a == b)
