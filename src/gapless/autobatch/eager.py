"""Calls that can't wait: they need a value, or write to memory. They run in an order that keeps their meaning."""

import functools
from typing import Any

import torch

from ..ragged.dispatch import Op, name_of, named
from ..ragged.trees import leaves, mapped
from ..torch_private import is_parameter, storage_id
from .calls import BLANKS, meta_of, tensors_in
from .graph import Lazy, current, family, located, make_real
from .items import Crew, Worker
from .tape import Tape

_READS = set(
    named("item tolist equal allclose is_nonzero __bool__ __int__ __float__ __index__ __format__ __contains__")
)
_CONSTANT_FACTORIES = set(named("zeros ones full arange eye linspace tensor zeros_like ones_like new_zeros new_ones"))
_WATCHES = set(named("register_hook retain_grad"))
# Pending calls that read the operand must run first: what is written through these is unseen.
_EXPORTS = set(named("numpy __array__ data_ptr untyped_storage __dlpack__ requires_grad_"))
_BACKWARDS = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_OUT_OF_ORDER = (
    "item {item} changes {what} that the items share, after a later item may have used it: an earlier .item(), `if` "
    "or .tolist() let that one run ahead. Make the change before reading any value, or outside gapless.map."
)


class Eager:
    """`is_paused` is set while ops must not be recorded. `effects` counts what a module's replay would leave out."""

    def __init__(self, tape: Tape, crew: Crew, worker: Worker) -> None:
        self.tape, self.crew, self.worker, self.is_paused, self.effects = tape, crew, worker, False, 0

    def make(self, op: Op, args: Any, kwargs: Any) -> Any:
        """A call with no tensor operand. All but random ones give the same each time."""
        result = op(*args, **kwargs)
        if type(result) is torch.Tensor and result.layout is torch.strided and not result.is_nested:
            self.tape.own(storage_id(result), self.worker.item)
        self.effects += op not in _CONSTANT_FACTORIES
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
        elif op in _WATCHES and lazies and any(member._is_used for member in family(lazies[0])):
            raise RuntimeError(f"inside gapless.map, call {name_of(op)} on a tensor before anything uses it.")
        if lazies:
            reason = "it works in place" if targets else "it needs its operands' values"
            self.tape.report.alone[name_of(op), reason] += 1
        if any(self.tape.owners.get(storage) != self.worker.item for storage in _storages(targets or [])):
            self.crew.is_serial = True
        self.realise(lazies)
        if targets or (op in _EXPORTS and storage_id(args[0]) in self.tape.awaited):
            self._before_write(targets or [])
        self._note_reads(tensors)
        return self.call(op, args, kwargs, tensors)

    def call(self, op: Op, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        was, self.is_paused = self.is_paused, True
        try:
            result = op(*args, **kwargs)
        finally:
            self.is_paused = was
        if made := _storages(tensors_in(result)):
            for storage in made - _storages(tensors):
                self.tape.own(storage, self.worker.item)
        return result

    def realise(self, lazies: list[Lazy]) -> None:
        self._wait_for([member for lazy in lazies for member in family(lazy)[:1] if not member._origin])
        for lazy in lazies:
            if type(lazy) is Lazy:
                is_own = not family(lazy)[0]._origin
                make_real(lazy)
                if is_own:
                    self.tape.own(storage_id(lazy), self.worker.item)

    def change_module(self) -> None:
        """An attribute of a module is about to be replaced. From here on, items run one after the other."""
        self.effects += 1
        self.crew.is_serial = True
        if self.crew.started > self.worker.item + 1:
            raise RuntimeError(_OUT_OF_ORDER.format(item=self.worker.item, what="a module"))
        if self.crew.waiting:
            self.worker.wait_for_turn()
        self.tape.modules.clear()

    def _wait_for(self, lazies: list[Lazy]) -> None:
        if any(type(lazy._value) is tuple and lazy._value[0].columns is None for lazy in lazies):
            self.worker.wait()

    def _note_reads(self, tensors: list[torch.Tensor]) -> None:
        readers, item = self.tape.readers, self.worker.item
        for storage in _storages(tensors):
            readers[storage] = max(readers.get(storage, item), item)

    def _before_write(self, targets: list[torch.Tensor]) -> None:
        """What was recorded before must read the old values, and what earlier items have yet to do must come first."""
        tape, item, storages = self.tape, self.worker.item, _storages(targets)
        is_constant = not tape.constants.isdisjoint(storages)
        is_shared = any(tape.owners.get(storage) != item for storage in storages)
        is_read = any(storage in tape.awaited or storage in tape.views for storage in storages)
        if is_constant or is_read or not targets or (is_shared and self.crew.waiting):
            (self.worker.wait_for_turn if is_shared else self.worker.wait)()
        last = self.crew.started - 1 if is_constant else max((tape.readers.get(s, 0) for s in storages), default=0)
        if last > item:
            raise RuntimeError(_OUT_OF_ORDER.format(item=item, what="a tensor"))
        self.realise([x for storage in storages for view in tape.views.pop(storage, ()) if type(x := view()) is Lazy])
        if is_constant:
            tape.forget()

    def _before_backward(self, op: Op, args: Any, kwargs: Any) -> Any:
        """The graph is shared with the other items, so it must outlive this pass."""
        wanted = args[1] if op is torch.autograd.grad else kwargs.get("inputs")
        if any(type(x) is Lazy for x in leaves(wanted)):
            raise RuntimeError(
                "inside gapless.map, a gradient by an intermediate tensor needs its retain_grad() first."
            )
        self.crew.is_serial |= op is not torch.autograd.grad
        return kwargs | {"retain_graph": True}


@functools.wraps(torch.autograd.grad)
def _own_gradients(*args: Any, **kwargs: Any) -> tuple[torch.Tensor | None, ...]:
    """Copies, since a batch's gradients may be views that can't be changed in place."""
    grads = torch.autograd.grad(*args, **kwargs)
    with torch.enable_grad():
        return tuple(None if grad is None else grad.clone() for grad in grads)


def _peek(lazy: Lazy) -> torch.Tensor:
    batch, row = located(lazy._value)
    return batch.row(row)


def _storages(tensors: list[torch.Tensor]) -> set[int]:
    plain = [x for x in tensors if type(x) is torch.Tensor or is_parameter(x)]
    return {storage_id(x) for x in plain if x.layout == torch.strided and not x.is_nested}
