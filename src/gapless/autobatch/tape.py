"""What all the items of one `map` share: the pending nodes, and what is known of the tensors that they read."""

import gc
import time
import weakref
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from ..torch_private import storage_id
from .batches import Batch
from .calls import meta_of
from .execute import Executor
from .graph import Lazy, Node, Signature, located, make_real
from .report import MapReport
from .schedule import groups

_MOST_UNCOLLECTED = 500_000  # objects, while the collector is paused


class Shared:
    """A tensor that all items see, such as a parameter. Calls run together only if they have the same ones."""

    __slots__ = ("batch", "meta")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.batch, self.meta = Batch(tensor, None), meta_of(tensor)


class Tape:
    def __init__(self, report: MapReport) -> None:
        self.report, self.pending = report, list[Node]()
        self.lazies: list[weakref.ref[Lazy]] = []
        self.entries: dict[Hashable, Any] = {}  # by an op's key
        self.modules: dict[Hashable, Any] = {}  # by a module call's key
        self.parameters: dict[int, Shared] = {}
        # By storage: the item that made it, the last to read it, whether a pending node does, and whether any may.
        self.owners: dict[int, int] = {}
        self.readers: dict[int, int] = {}
        self.awaited: set[int] = set()
        self.constants: set[int] = set()
        self.views: dict[int, list[weakref.ref[Lazy]]] = {}  # the lazy views of a plain tensor's storage
        self.snapshots: dict[int, Batch] = {}  # by the id of a tensor that NumPy may write to
        self._signatures: dict[Hashable, Signature] = {}
        self._executor, self._living = Executor(report), 0

    def share(self, parameter: torch.Tensor) -> Shared:
        self.constants.add(storage_id(parameter))
        return self.parameters.setdefault(id(parameter), Shared(parameter))

    def own(self, storage: int, item: int) -> None:
        """Notes new memory. Its address may be that of memory which other items used."""
        self.owners[storage] = self.readers[storage] = item

    def signature(self, key: Hashable) -> Signature:
        return self._signatures.get(key) or self._signatures.setdefault(key, Signature())

    def forget(self) -> None:
        """After a change to a parameter."""
        for table in (self.entries, self.modules, self.parameters, self.constants):
            table.clear()

    def flush(self) -> None:
        report, start, running = self.report, time.perf_counter(), 0.0
        report.calls += len(self.pending)
        try:
            for group in groups(self.pending):
                began = time.perf_counter()
                self._executor.run(group)
                running += time.perf_counter() - began
                report.groups += 1
        finally:
            self.pending.clear()
            self.awaited.clear()
            self.snapshots.clear()
            report.running += running
            report.scheduling += time.perf_counter() - start - running
        if gc.get_count()[0] > _MOST_UNCOLLECTED:
            gc.collect(0)
        if len(self.lazies) > 2 * self._living:
            self.lazies[:] = [reference for reference in self.lazies if reference() is not None]
            self._living = len(self.lazies)

    def living(self) -> list[Lazy]:
        return [lazy for reference in self.lazies if type(lazy := reference()) is Lazy]

    def finish(self) -> None:
        """Every lazy tensor that anything still holds becomes a plain one, so results need no unwrapping."""
        self.flush()
        start = time.perf_counter()
        ready = [x for x in self.living() if isinstance(x._value, Batch) or x._value[0].columns is not None]
        wanted: dict[Batch, list[int]] = defaultdict(list)
        for batch, row in (located(lazy._value) for lazy in ready if not lazy._origin):
            wanted[batch].append(row)
        for batch, rows in wanted.items():
            batch.expect(rows)
        for lazy in ready:
            if type(lazy) is Lazy:
                make_real(lazy)
        self.report.running += time.perf_counter() - start
