"""Calls that can't wait: they need a value, or write to memory. They run in an order that keeps their meaning."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from ..ragged.dispatch import Op, name_of, named, setters
from ..ragged.trees import leaves, mapped
from ..torch_private import is_parameter, outside_transforms, storage_id
from .calls import BLANKS, meta_of, tensors_in
from .graph import Lazy, Node, current, family, located, make_real
from .record import MOST_COPIED
from .tape import Tape
from .unused import SkippingHook

_READS = set(
    named("item tolist equal allclose is_nonzero __bool__ __int__ __float__ __index__ __format__ __contains__")
)
# By name, since `torch.tensor` may be a wrapper, which is not the op that a mode is given.
_CONSTANT_FACTORIES = {"tensor", "arange", "eye", "linspace", "full", "zeros", "ones"}
_CONSTANT_FACTORIES |= {"zeros_like", "ones_like", "new_zeros", "new_ones"}
_WATCHES = set(named("register_hook retain_grad"))
# Pending calls that read the operand must run first: what is written through these is unseen.
_EXPORTS = set(named("numpy __array__ data_ptr untyped_storage __dlpack__ requires_grad_"))
_SHARES_MEMORY = set(named("numpy __array__ __dlpack__"))
_CHANGES_NO_VALUES = {*named("requires_grad_ detach_"), *setters("grad requires_grad")}
_SET_DATA = setters("data")[0]
_CHANGES_STRIDES = set(named("t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ as_strided_"))
_BACKWARDS = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_OUT_OF_ORDER = (
    "item {item} changes {what} that the items share, after a later item may have used it: an earlier .item(), `if` "
    "or .tolist() let that one run ahead. Leave out interleave=True."
)


class Worker(Protocol):
    """What runs the current item: the loop, or one of the threads that interleave."""

    item: int

    def wait(self, needed: Sequence[Node] | None = None) -> None:
        """Until these nodes have run, or else all that are recorded."""

    def wait_for_turn(self) -> None:
        """Until all nodes have run, and all earlier items have finished."""

    def before_shared_change(self) -> None:
        """From here on, items must run one after the other."""

    def is_overlapped(self) -> bool:
        """Whether another item has started and not finished."""

    def last_started(self) -> int: ...

    def may_draw_later(self) -> bool:
        """Whether nothing decides which random numbers the item gets."""


class Eager:
    """`is_paused` is set while ops pass unseen, and `at_once` while they are watched but not recorded.

    `effects` counts what a module's replay would leave out.
    """

    def __init__(self, tape: Tape, worker: Worker) -> None:
        self.tape, self.worker, self.is_paused, self.at_once, self.effects = tape, worker, False, 0, 0

    def make(self, op: Op, args: Any, kwargs: Any) -> Any:
        """A call with no tensor operand. All but random ones give the same each time."""
        result = op(*args, **kwargs)
        if type(result) is torch.Tensor and result.layout is torch.strided and not result.is_nested:
            self.tape.own(storage_id(result), self.worker.item)
        self.effects += name_of(op) not in _CONSTANT_FACTORIES
        return result

    def run(self, op: Op, args: Any, kwargs: Any, targets: list[torch.Tensor] | None = None) -> Any:
        """`targets` are the tensors that it writes to."""
        if op in _READS and len(args) == 1 and type(args[0]) is Lazy and not kwargs:  # once in each step of a decoder
            self.effects += 1
            self._wait_for(args)
            return op(_peek(args[0]))
        if op in BLANKS and args and type(args[0]) in (Lazy, torch.Tensor) and len(tensors_in((args, kwargs))) == 1:
            meta = args[0]._meta if type(args[0]) is Lazy else meta_of(args[0])
            current.size_reads += 1
            blank = torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device=meta.device)
            return self.make(op, (blank, *args[1:]), kwargs)
        self.effects += 1
        tensors = tensors_in((args, kwargs))
        lazies = [x for x in tensors if type(x) is Lazy]
        if op in _READS:
            self._wait_for(lazies)
            args = mapped(lambda x: _peek(x) if type(x) is Lazy else x, args)
            self._note_reads(tensors)
            return op(*args, **kwargs)
        if op is torch.Tensor.requires_grad_ and not is_parameter(args[0]):
            targets = None  # it changes no values
        elif op in _BACKWARDS:
            kwargs = self._before_backward(op, args, kwargs)
            op = _own_gradients if op is torch.autograd.grad else op
        elif op in _WATCHES and lazies and any(member._uses for member in family(lazies[0])):
            raise RuntimeError(f"inside gapless.map, call {name_of(op)} on a tensor before anything uses it.")
        elif op is torch.Tensor.register_hook:
            args = args[0], SkippingHook(args[1])
        elif op in _CHANGES_STRIDES and not torch.is_grad_enabled():
            _require_no_graph(op, args[0])
        if lazies:
            reason = "it works in place" if targets else "it needs its operands' values"
            self.tape.report.alone[name_of(op), reason] += 1
        if any(self.tape.owners.get(storage) != self.worker.item for storage in storages_of(targets or [])):
            self.worker.before_shared_change()
        self.realise(lazies)
        if targets or (op in _EXPORTS and storage_id(args[0]) in self.tape.awaited):
            self._before_write(targets or [])
        self._note_reads(tensors)
        if op in _SHARES_MEMORY:
            self._before_export(storages_of(tensors))
            for record, change in self.tape.records.before_change(storages_of(tensors), most_copied=math.inf):
                record.changes.append(change)
        if not targets or op in _CHANGES_NO_VALUES:
            return self.call(op, args, kwargs, tensors)
        most_copied = -1 if op == _SET_DATA else MOST_COPIED  # that leaves the old memory as it is
        changes = self.tape.records.before_change(storages_of(targets), most_copied)
        result = self.call(op, args, kwargs, tensors)
        for record, change in changes:
            if not change.is_seen_by_autograd():
                record.changes.append(change)
        return result

    def call(self, op: Op, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        was, self.is_paused = self.is_paused, True
        try:
            result = op(*args, **kwargs)
        finally:
            self.is_paused = was
        if made := storages_of(tensors_in(result)):
            for storage in made - storages_of(tensors):
                self.tape.own(storage, self.worker.item)
        return result

    def realise(self, lazies: list[Lazy]) -> None:
        self._wait_for([member for lazy in lazies for member in family(lazy)[:1] if not member._origin])
        for lazy in lazies:
            if type(lazy) is Lazy:
                self._realise(lazy)

    def _realise(self, lazy: Lazy) -> None:
        members = family(lazy)
        root, value = members[0], members[0]._value
        is_own, is_saved = not root._origin, root._is_saved or any(map(_is_operand, members))
        with outside_transforms():
            make_real(lazy)
        if is_own:
            self.tape.own(storage_id(root), self.worker.item)
        if is_own and is_saved:
            self.tape.records.note_copy(root, value[0].number if isinstance(value, tuple) else value.number)

    def change_module(self) -> None:
        """An attribute of a module is about to be replaced. From here on, items run one after the other."""
        self.effects += 1
        self.worker.before_shared_change()
        if self.worker.last_started() > self.worker.item:
            raise RuntimeError(_OUT_OF_ORDER.format(item=self.worker.item, what="a module"))
        if self.worker.is_overlapped():
            self.worker.wait_for_turn()
        self.tape.modules.clear()

    def _wait_for(self, lazies: list[Lazy]) -> None:
        if needed := [x._value[0] for x in lazies if type(x._value) is tuple and x._value[0].columns is None]:
            self.worker.wait(needed)

    def _note_reads(self, tensors: list[torch.Tensor]) -> None:
        readers, item = self.tape.readers, self.worker.item
        for storage in storages_of(tensors):
            readers[storage] = max(readers.get(storage, item), item)

    def _before_export(self, storages: set[int]) -> None:
        self.tape.exported |= storages
        if not storages.isdisjoint(self.tape.constants):
            self.worker.wait()
            self.tape.forget()

    def _before_write(self, targets: list[torch.Tensor]) -> None:
        """What was recorded before must read the old values, and what earlier items have yet to do must come first."""
        tape, item, storages = self.tape, self.worker.item, storages_of(targets)
        is_constant = not tape.constants.keys().isdisjoint(storages)
        is_shared = any(tape.owners.get(storage) != item for storage in storages)
        is_read = any(storage in tape.awaited or storage in tape.views for storage in storages)
        if is_constant or is_read or not targets or (is_shared and self.worker.is_overlapped()):
            (self.worker.wait_for_turn if is_shared else self.worker.wait)()
        last = self.worker.last_started() if is_constant else max((tape.readers.get(s, 0) for s in storages), default=0)
        if last > item:
            raise RuntimeError(_OUT_OF_ORDER.format(item=item, what="a tensor"))
        self.realise([x for storage in storages for x in tape.take_views(storage)])
        if is_constant:
            tape.forget()

    def _before_backward(self, op: Op, args: Any, kwargs: Any) -> Any:
        """The graph is shared with the other items, so it must outlive this pass."""
        wanted = args[1] if op is torch.autograd.grad else kwargs.get("inputs")
        if any(type(x) is Lazy for x in leaves(wanted)):
            raise RuntimeError(
                "inside gapless.map, a gradient by an intermediate tensor needs its retain_grad() first."
            )
        if op is not torch.autograd.grad:
            self.worker.before_shared_change()
            self.worker.wait()  # recorded calls may read a gradient that it adds to
        return kwargs | {"retain_graph": True}


@functools.wraps(torch.autograd.grad)
def _own_gradients(*args: Any, **kwargs: Any) -> tuple[torch.Tensor | None, ...]:
    """Copies, since a batch's gradients may be views that can't be changed in place."""
    grads = torch.autograd.grad(*args, **kwargs)
    with torch.enable_grad():
        return tuple(None if grad is None else grad.clone() for grad in grads)


def _is_operand(lazy: Lazy) -> bool:
    """Whether a call has used it for more than a view."""
    return lazy._uses > lazy._view_uses


def _require_no_graph(op: Op, x: torch.Tensor) -> None:
    """What such a change does to the gradient depends on whether torch made the tensor as a view."""
    if x._meta.requires_grad if type(x) is Lazy else x.grad_fn is not None:
        raise RuntimeError(
            f"inside gapless.map, {name_of(op)} under no_grad can't change a tensor that has a gradient function. "
            f"Call {name_of(op)[:-1]} instead, or detach the tensor first."
        )


def _peek(lazy: Lazy) -> torch.Tensor:
    batch, row = located(lazy._value)
    return batch.row(row)


def storages_of(tensors: list[torch.Tensor]) -> set[int]:
    plain = [x for x in tensors if type(x) is torch.Tensor or is_parameter(x)]
    return {storage_id(x) for x in plain if x.layout == torch.strided and not x.is_nested}
