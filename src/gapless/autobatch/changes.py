"""Tells the records that wait for a backward pass about changes in place to the tensors that they used."""

import weakref
from collections.abc import Iterable

import torch

from ..torch_private import storage_id
from .record import Change, Record

Watch = tuple[weakref.ref[Record], weakref.ref[torch.Tensor], int | None]  # with the tensor's id, if it is an input


class Records:
    """Those of one `map`. Which memory they use is worked out only once something is written to."""

    def __init__(self) -> None:
        self._recent: list[tuple[int, weakref.ref[Record]]] = []  # with the count of values when each was made
        self._unlisted: weakref.WeakSet[Record] = weakref.WeakSet()
        self._watches: dict[int, list[Watch]] = {}  # by storage

    def add(self, record: Record, count: int) -> None:
        while self._recent and self._recent[-1][1]() is None:
            self._recent.pop()
        self._recent.append((count, weakref.ref(record)))
        self._unlisted.add(record)

    def note_copy(self, tensor: torch.Tensor, number: int) -> None:
        """The tensor is the user's copy of the value with this number, which the records since then may have saved."""
        watches: list[Watch] = []
        for count, record in reversed(self._recent):
            if count <= number:
                break
            watches.append((record, weakref.ref(tensor), None))
        self._watches[storage_id(tensor)] = watches

    def before_change(self, storages: Iterable[int], most_copied: float) -> list[tuple[Record, Change]]:
        """Each record that uses this memory, with the change to add to it unless autograd is told of the write.

        A tensor of up to `most_copied` elements is copied, to tell later whether it did change.
        """
        for unlisted in self._unlisted:
            for place, x in unlisted.inputs.items():
                self._watches.setdefault(storage_id(x), []).append((weakref.ref(unlisted), weakref.ref(x), place))
        self._unlisted.clear()
        found = []
        for storage in storages:
            for record_reference, tensor_reference, key in self._watches.pop(storage, ()):
                record, tensor = record_reference(), tensor_reference()
                if record is not None and tensor is not None and storage_id(tensor) == storage:
                    values = tensor.detach().clone() if tensor.numel() <= most_copied else None
                    found.append((record, Change(tensor, key, values)))
                    if key is not None:
                        record.before_write(key)
        return found
