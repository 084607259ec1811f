"""What all the items of one `map` share: the pending nodes, and what is known of the tensors that they read."""

import bisect
import operator
import time
import weakref
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ..kernels.checksum import row_checksums
from ..torch_private import storage_id, version_of, without_torch_function
from .backward import attach
from .batches import Batch
from .calls import Meta, in_state, meta_of
from .changes import Records
from .collector import Collector
from .execute import Executor
from .flow import may_save_its_result
from .graph import Lazy, Node, Signature, located, make_real
from .record import Change, Record
from .report import MapReport
from .schedule import groups

_MOST_PENDING = 1 << 18  # nodes, between items
_MOST_KEYS = 1 << 14  # of calls and modules, likewise
_NUMBER = operator.attrgetter("number")
Versions = dict[int, tuple[torch.Tensor, int]]  # by storage: a tensor, and its version when it was first read


class Shared:
    """A tensor that all items see, such as a parameter. Calls run together only if they have the same ones."""

    __slots__ = ("batch", "meta")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.batch, self.meta = Batch(tensor, None), meta_of(tensor)


class Failure(NamedTuple):
    item: int
    number: int  # of the call that failed, or of the next one
    error: BaseException


class Tape:
    """`count` numbers the values that nodes make. `failure` is the one that the loop would have met first."""

    def __init__(self, report: MapReport) -> None:
        self.report, self.pending, self.count = report, list[Node](), 0
        self.fresh: list[weakref.ref[Lazy]] = []  # those that got their node since the last flush
        self.entries: dict[Hashable, Any] = {}  # by an op's key
        self.modules: dict[Hashable, Any] = {}  # by a module call's key
        self.integer_meta: Meta | None = None  # of `torch.tensor(1)`
        self.parameters: dict[int, Shared] = {}
        # By storage: the item that made it, the last to read it, what pending nodes read, and what any node may.
        self.owners: dict[int, int] = {}
        self.readers: dict[int, int] = {}
        self.awaited: Versions = {}
        self.constants: Versions = {}
        self.views: dict[int, list[weakref.ref[Lazy]]] = {}  # the lazy views of a plain tensor's storage
        self.snapshots: dict[int, Batch] = {}  # by the id of a tensor that NumPy may write to
        self.copies: list[Batch] = []  # all the snapshots that pending nodes read
        self.exported: set[int] = set()  # the storages that an item has given to NumPy
        self._checksums: list[tuple[torch.Tensor, torch.Tensor]] = []  # of parameters that NumPy may have had before
        self.records = Records()
        self.failure: Failure | None = None
        self._failed: set[Node] = set()  # with those that needed their values
        self._signatures: dict[Hashable, Signature] = {}
        self._older: list[weakref.ref[Lazy]] = []
        self._executor, self.collector, self._living = Executor(report), Collector(), 0

    def share(self, parameter: torch.Tensor) -> Shared:
        self.note_constants([parameter])
        if parameter.is_cpu and not parameter.untyped_storage().resizable():
            self._checksums.append((parameter, row_checksums(parameter)))
        return self.parameters.setdefault(id(parameter), Shared(parameter))

    def note_constants(self, tensors: Iterable[torch.Tensor]) -> None:
        for x in tensors:
            self.constants.setdefault(storage_id(x), (x, version_of(x)))

    def own(self, storage: int, item: int) -> None:
        """Notes new memory. Its address may be that of memory which other items used."""
        self.owners[storage] = self.readers[storage] = item

    def signature(self, key: Hashable) -> Signature:
        return self._signatures.get(key) or self._signatures.setdefault(key, Signature())

    def forget(self) -> None:
        """Before a change to a parameter."""
        self._require_no_write_by_numpy()
        for table in (self.entries, self.modules, self.parameters, self.constants):
            table.clear()

    def take_views(self, storage: int) -> list[Lazy]:
        """The lazy views of this memory, which must become plain ones before it is written to."""
        return [x for view in self.views.pop(storage, ()) if type(x := view()) is Lazy]

    def is_full(self) -> bool:
        """Whether to flush before the next item, so that the memory of a long `map` has a bound."""
        return len(self.pending) > _MOST_PENDING or len(self.entries) + len(self.modules) > _MOST_KEYS

    def between_items(self) -> None:
        if not self.pending and len(self.entries) + len(self.modules) > _MOST_KEYS:
            for table in (self.entries, self.modules, self._signatures):
                table.clear()
        self.collector.collect_if_due()

    def pending_since(self, count: int) -> int:
        return len(self.pending) - bisect.bisect_left(self.pending, count, key=_NUMBER)

    def fail_in_python(self, item: int, error: BaseException) -> None:
        error.add_note(f"Raised for item {item} of gapless.map.")
        self._fail(Failure(item, self.count, error))

    def _fail(self, failure: Failure) -> None:
        if self.failure is None or failure[:2] < self.failure[:2]:
            self.failure = failure

    def run_only(self, needed: Sequence[Node]) -> bool:
        """Runs just these nodes and what they need, so that the rest may still batch. False if any has a gradient."""
        found, stack = set(needed), list(needed)
        while stack:
            node = stack.pop()
            if any(meta.requires_grad for meta in node.program.metas):
                return False
            for value in node.inputs:
                if type(value) is tuple and value[0].columns is None and value[0] not in found:
                    found.add(value[0])
                    stack.append(value[0])
        nodes = sorted(found, key=_NUMBER)
        first = bisect.bisect_left(self.pending, nodes[0].number, key=_NUMBER)
        rest = [node for node in self.pending[first:] if node not in found]
        if len(self.pending) - first - len(rest) != len(nodes):  # they belong to a `map` that failed
            return False
        self.pending[first:] = rest
        found.clear()
        self._run(nodes, None)
        return True

    def flush_for(self, items: Collection[int], needed: Iterable[Node]) -> None:
        """Runs these items' nodes. Those of finished items wait for the end, when more can run together."""
        later = [node for node in self.pending if node.item not in items]
        now, waiting = [node for node in self.pending if node.item in items], set(later)
        used = (value[0] for node in now for value in node.inputs if type(value) is tuple)
        if not later or self.failure or not (waiting.isdisjoint(needed) and waiting.isdisjoint(used)):
            return self.flush()
        self._require_no_unseen_write()
        if self.failure:
            return self.flush()
        lazies = [x for reference in self.fresh if type(x := reference()) is Lazy]
        kept = [x for x in lazies if type(x._value) is tuple and x._value[0] in waiting]
        self.fresh[:] = [weakref.ref(x) for x in lazies if type(x._value) is not tuple or x._value[0] not in waiting]
        awaited, copies, self.pending[:] = dict(self.awaited), list(self.copies), now
        del lazies, waiting
        try:
            self.flush()
        finally:
            self.pending += later
            self.fresh += map(weakref.ref, kept)
            self.awaited.update(awaited)
            self.copies += copies

    def flush(self, is_last: bool = False) -> None:
        """After the last, views are taken again from their parents, so they need no values of their own."""
        start = time.perf_counter()
        self._require_no_unseen_write()
        fresh = {id(lazy): lazy for reference in self.fresh if type(lazy := reference()) is Lazy}
        self.fresh.clear()
        self._older += map(weakref.ref, fresh.values())
        if self._failed:
            self.pending[:] = self._runnable(self.pending)
        tracked = [x for x in fresh.values() if x._meta.requires_grad and type(x._value) is tuple]
        record = Record(self.pending) if tracked and self.pending else None
        if record:
            record.changes += [Change(copy.source, id(copy.tensor), copy.tensor) for copy in self.copies]
        self.report.running += time.perf_counter() - start
        try:
            self._run(self.pending, record)
        finally:
            for table in (self.pending, self.awaited, self.snapshots, self.copies):
                table.clear()
        start = time.perf_counter()
        if record:
            self._hand_out(record, [lazy for lazy in tracked if _has_run(lazy)], is_last)
        if len(self._older) > 2 * self._living:
            self._older[:] = {id(lazy): weakref.ref(lazy) for lazy in self._living_lazies()}.values()
            self._living = len(self._older)
        self.report.running += time.perf_counter() - start

    def _require_no_unseen_write(self) -> None:
        """A write that the recorder sees is held back until the calls before it have run."""
        if not self.pending:
            return
        for x, version in (*self.awaited.values(), *self.constants.values()):
            if version_of(x) != version:
                error = RuntimeError(
                    f"a tensor of shape {tuple(x.shape)} that gapless.map had yet to read was changed where it can't "
                    "see: by another thread, an extension or set_. Pass the function a clone of it."
                )
                self._failed.update(self.pending)
                self._fail(Failure(self.pending[0].item, self.pending[0].number, error))
                return

    def _require_no_write_by_numpy(self) -> None:
        with without_torch_function():
            changed = [x for x, before in self._checksums if not torch.equal(before, row_checksums(x))]
            self._checksums.clear()
            if changed:
                error = RuntimeError(
                    f"a parameter of shape {tuple(changed[0].shape)} was changed through a NumPy array while "
                    "gapless.map was reading it. Change it with torch's ops, or call .numpy() inside the function."
                )
                self._fail(Failure(0, 0, error))

    def _run(self, nodes: list[Node], record: Record | None) -> None:
        report, start, running = self.report, time.perf_counter(), 0.0
        report.calls += len(nodes)
        try:
            for group in groups(nodes):
                began = time.perf_counter()
                self._run_group(self._runnable(group) if self._failed else group)
                if record:
                    record.groups.append([node.number for node in group])
                running += time.perf_counter() - began
                report.groups += 1
        finally:
            report.running += running
            report.scheduling += time.perf_counter() - start - running

    def _run_group(self, nodes: list[Node]) -> None:
        """A failure stops only what needs the value, since a call that the loop makes earlier may fail too."""
        try:
            if nodes:
                self._executor.run(nodes)
        except Exception as error:
            if len(nodes) == 1 or isinstance(error, Warning):
                self._failed.update(nodes)
                self._fail(Failure(nodes[0].item, nodes[0].number, error))
                return
        else:
            return
        for node in nodes:
            self._run_group([node])

    def _runnable(self, nodes: list[Node]) -> list[Node]:
        for node in nodes:
            if any(type(value) is tuple and value[0] in self._failed for value in node.inputs):
                self._failed.add(node)
        return [node for node in nodes if node not in self._failed]

    def _hand_out(self, record: Record, lazies: list[Any], is_last: bool) -> None:
        """Gives these results values of their own, whose gradients pass through the record."""
        record.holders = {lazy._value[0].number + lazy._value[1]: weakref.ref(lazy) for lazy in lazies}
        if is_last:
            lazies = [lazy for lazy in lazies if not lazy._origin]
        with in_state((True, ())):
            _expect(lazies)
            rows = [batch.row(row) for batch, row in (located(lazy._value) for lazy in lazies)]
            pairs = [(lazy, row) for lazy, row in zip(lazies, rows, strict=True) if row.requires_grad]
            record.results = [lazy._value[0].number + lazy._value[1] for lazy, _ in pairs]
            values = attach(record, [row for _, row in pairs]) if pairs else ()
        for (lazy, _), number, value in zip(pairs, record.results, values, strict=True):
            lazy._is_saved = may_save_its_result(lazy._value[0].program)
            lazy._value = Batch(value, None)
            lazy._value.holder, lazy._value.number = record.holders[number], number
        self.records.add(record, self.count)

    def _living_lazies(self) -> list[Lazy]:
        return [lazy for reference in self._older if type(lazy := reference()) is Lazy]

    def finish(self) -> None:
        """Every lazy tensor that anything still holds becomes a plain one, also after a failure."""
        self.flush(is_last=True)
        self._require_no_write_by_numpy()
        start = time.perf_counter()
        ready = list(filter(_has_run, self._living_lazies()))
        _expect([lazy for lazy in ready if not lazy._origin])
        for lazy in ready:
            if type(lazy) is Lazy:
                make_real(lazy)
        self.report.running += time.perf_counter() - start


def _has_run(lazy: Lazy) -> bool:
    return isinstance(lazy._value, Batch) or lazy._value[0].columns is not None


def _expect(lazies: list[Lazy]) -> None:
    """Tells each batch which of its rows will be asked for."""
    wanted: dict[Batch, list[int]] = defaultdict(list)
    for batch, row in (located(lazy._value) for lazy in lazies if type(lazy._value) is tuple):
        wanted[batch].append(row)
    for batch, rows in wanted.items():
        batch.expect(rows)
