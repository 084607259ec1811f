"""A view that had to be copied, such as `x[:, 1:]`. Writes go back to its base, and it is gathered again when stale."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..torch_private import as_plain_tensors, storage_id, version_of
from .dispatch import Op, mixes_items
from .stand_ins import Separate, StandIn
from .tensor import stored


class _Writes:
    """Counts the writes to one memory. torch's own count misses those through `.data`."""

    count = 0


_writes: weakref.WeakValueDictionary[int, _Writes] = weakref.WeakValueDictionary()


def count_write(x: torch.Tensor) -> None:
    if _writes and not isinstance(x, Separate) and (writes := _writes.get(storage_id(x))) is not None:
        writes.count += 1


class Link:
    """The copy and all true views of it hold this. Its methods run inside a rule."""

    def __init__(self, base: torch.Tensor, take: Callable[[Any], torch.Tensor], copy: torch.Tensor) -> None:
        """`take(base)` gives the view, and `copy` is its plain storage."""
        self._base, self._take, self._copy = base, take, copy
        self._parent: Link | None = getattr(base, "_link", None)
        self._is_tracked = torch.is_grad_enabled()
        self._places: Any = None  # of the copy's elements in the base, found at the first write
        self._writes = _writes.setdefault(storage_id(self._memory()), _Writes())
        self._seen = self._changes()

    def root(self) -> torch.Tensor:
        """The tensor that is no copied view itself."""
        return self._base if self._parent is None else self._parent.root()

    def _memory(self) -> torch.Tensor:
        return self._base._parts[0] if isinstance(self._base, Separate) else self._base

    def _changes(self) -> tuple[int | None, int]:
        with as_plain_tensors():
            memory = self._memory()
            return None if memory.is_inference() else version_of(memory), self._writes.count

    def refresh(self) -> None:
        if self._parent is not None:
            self._parent.refresh()
        changes = self._changes()
        if changes == self._seen and changes[0] is not None:  # torch counts no writes in inference mode
            return
        is_counted, self._seen = changes[0] != self._seen[0], changes
        with torch.inference_mode(self._copy.is_inference()), torch.set_grad_enabled(self._is_tracked and is_counted):
            copy, fresh = self._copy if is_counted else self._copy.data, stored(self._take(self._base))
            for dim, stride in enumerate(copy.stride()):
                if not stride and copy.size(dim) > 1:  # it was expanded
                    copy, fresh = copy.narrow(dim, 0, 1), fresh.narrow(dim, 0, 1)
            copy.copy_(fresh)
        count_write(self._copy)

    def require_writable(self, op: Op, is_tracked: bool) -> None:
        if isinstance(self._base, StandIn):
            raise mixes_items(op, "would write to a tensor that all items share. Write to a .clone()")
        if self._places is None:
            values = stored(self._base)
            numbers = torch.arange(values.numel(), device=values.device).view(values.shape)
            numbers.__class__ = type(self._base) if hasattr(self._base, "_link") else torch.Tensor
            vars(numbers).update(vars(self._base), _link=None)
            places = stored(self._take(numbers))
            if len(places.unique()) < places.numel():
                raise mixes_items(op, "would write to a view in which several elements are one. Write to a .clone()")
            self._places = places
        if is_tracked and self._base.is_leaf and self._base.requires_grad:
            raise RuntimeError("a view of a leaf that requires grad is being changed in place. Change a .clone().")
        if self._parent is not None:
            self._parent.require_writable(op, is_tracked)

    def write_back(self, is_tracked: bool, is_counted: bool) -> None:
        with torch.set_grad_enabled(is_tracked):
            values = stored(self._base)
            (values if is_counted else values.data).put_(self._places, self._copy)
        count_write(self._base)
        self._seen = self._changes()
        if self._parent is not None:
            self._parent.write_back(is_tracked, is_counted)

    def version(self) -> int:
        return version_of(self._copy)
