"""Turns an item's torch calls into nodes. Each passes through here, so the common path is spelled out for speed."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from ..kernels.spmm import Pattern
from ..kernels.spmm.reading import Reader
from ..ragged.dispatch import Op, getters, name_of, named, writes_first_operand
from ..torch_private import (
    is_any_autocast_enabled,
    is_parameter,
    is_transformed,
    storage_id,
    version_of,
    without_torch_function,
)
from . import catalog
from .batches import Batch, Integer
from .calls import Call, Kind, Meta, State, current_state, meta_of, tensors_in, written
from .draws import Draw
from .eager import Eager, Worker
from .graph import Lazy, Node, Origin, Program, Step, Value, current, family, new_lazy
from .randomness import DROPOUTS, may_draw, may_draw_in_batch
from .rules import RULES
from .rules.pointwise import POINTWISE
from .tape import Shared, Tape

_SIZES = {*getters("shape nbytes"), *named("size numel nelement stride is_contiguous __len__")}
_METADATA = {
    *_SIZES,
    *getters("dtype device ndim layout is_cpu is_cuda is_meta is_nested is_sparse is_quantized is_mkldnn"),
    *named("dim ndimension is_floating_point is_complex element_size is_neg is_conj __hash__"),
}
_REQUIRES_GRAD, _INDEX = getters("requires_grad")[0], torch.Tensor.__getitem__
_RAW = {int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format, Pattern, Reader}
_TENSORS = {Shared, Meta}
_REPEATABLE = POINTWISE | set(named("cat stack matmul __matmul__ clone to contiguous"))
_OUT_OF_PLACE = {
    writes: op
    for op in POINTWISE
    for name in [getattr(op, "__name__", "")]
    for space in (torch, torch.Tensor)
    if getattr(space, name, None) is op
    and (writes := getattr(space, f"__i{name[2:]}" if name.startswith("__") else f"{name}_", None))
}
_LARGEST_INTEGER = 2**63 - 1
_TRACKING, _NOT_TRACKING = (True, ()), (False, ())


class Unrecordable(Exception):
    pass


class Entry:
    """How to record the calls of one key. They have `shared_results` if those are the same for all items."""

    __slots__ = ("call", "gives_one_new_tensor", "program", "shared_results")

    def __init__(self, call: Call, program: Program | None = None, shared_results: Sequence[Shared] = ()) -> None:
        self.call, self.program, self.shared_results = call, program, shared_results
        self.gives_one_new_tensor = call.container is None and not call.is_view


class Recorder(TorchFunctionMode):
    def __init__(self, tape: Tape, worker: Worker) -> None:
        super().__init__()
        self.tape, self.worker, self.eager = tape, worker, Eager(tape, worker)
        self.is_tracing = False  # inside a call of a module that may be merged
        self.scope = 0  # the module that is being called: calls in different ones seldom gain from running together

    def __torch_function__(self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if self.eager.is_paused:
            return op(*args, **kwargs or {})
        if op in _METADATA and args:
            current.size_reads += op in _SIZES and not is_parameter(args[0])
            return op(args[0]._meta.blank if type(args[0]) is Lazy else args[0], *args[1:], **kwargs or {})
        if self.eager.at_once or is_transformed():
            return self.eager.run(op, args, kwargs or {}, _suspected_targets(op, args, kwargs or {}))
        if len(args) == 1 and type(args[0]) is int and not kwargs and name_of(op) == "tensor":
            return self._integer(op, args[0])
        key: list[Any] = [op, self.scope, state()]
        operands: list[Any] = []
        try:
            self.scan(args, key, operands)
            if kwargs:
                key += kwargs
                self.scan(kwargs.values(), key, operands)
        except Unrecordable:
            return self.eager.run(op, args, kwargs or {}, _suspected_targets(op, args, kwargs or {}))
        if not operands:
            return self.eager.make(op, args, kwargs or {})
        entry = self.tape.entries.get(whole := tuple(key))
        if entry is None:
            entry = self.tape.entries[whole] = self._entry(whole, args, kwargs or {}, operands)
        if entry.program is None and not entry.shared_results:
            return self._cannot_wait(entry.call, args, kwargs or {}, operands)
        if entry.program and entry.gives_one_new_tensor:
            return self.add(entry.program, operands, sys._getframe(1))[0]
        return self._add_views_or_several(entry, args, kwargs or {}, operands)

    def _integer(self, op: Op, value: int) -> torch.Tensor:
        """The first is also made for real, which shows the default device."""
        meta = self.tape.integer_meta
        if meta is None or abs(value) > _LARGEST_INTEGER:
            made = self.eager.make(op, (value,), {})
            if type(made) is not torch.Tensor or made.dtype != torch.int64:
                return made
            self.tape.integer_meta = meta = meta_of(made)
        lazy = new_lazy(Integer(value, meta.device), meta)
        self.tape.fresh.append(weakref.ref(lazy))
        return lazy

    def outside_mode(self, op: Op, args: Any, kwargs: Any) -> Any:
        """For a lazy tensor in a function that looks for subclasses itself, or in an op that is not recorded."""
        if self.eager.is_paused:
            self.eager.realise([x for x in tensors_in((args, kwargs)) if type(x) is Lazy])
            return op(*args, **kwargs)
        with without_torch_function():
            return self.__torch_function__(op, (), args, kwargs)

    def scan(self, arguments: Any, key: list[Any], operands: list[Any]) -> None:
        for argument in arguments:
            kind = type(argument)
            if kind is Lazy:
                key.append(argument._token)
                operands.append(argument)
            elif kind in _RAW:
                key.append(argument)
            elif kind is torch.nn.Parameter or (kind is not torch.Tensor and is_parameter(argument)):
                key.append(self.tape.parameters.get(id(argument)) or self._share(argument))
                operands.append(argument)
            elif kind is float or kind is bool:
                key.append((kind, argument or repr(argument)))
            elif kind is list or isinstance(argument, tuple):
                key.append((kind, len(argument)))
                self.scan(argument, key, operands)
            elif kind is torch.Tensor:
                key.append(meta_of(_strided(argument)))
                operands.append(argument)
            elif kind is slice:
                key.append(kind)
                self.scan((argument.start, argument.stop, argument.step), key, operands)
            else:
                raise Unrecordable

    def _share(self, parameter: torch.Tensor) -> Shared:
        if storage_id(_strided(parameter)) in self.tape.exported:  # NumPy may write to it at any time
            raise Unrecordable
        return self.tape.share(parameter)

    def add(
        self, program: Program, operands: list[Any], frame: Any, draws: dict[int, Draw] | None = None
    ) -> list[Lazy]:
        """`frame` is the caller's, or one inside that. `draws` are the program's random numbers, if it has them."""
        inputs: list[Value] = []
        for operand in operands:
            if type(operand) is Lazy:
                operand._uses += 1
                inputs.append(operand._value)
            else:
                inputs.append(self._held(operand))
        tape = self.tape
        node = Node(program, tuple(inputs), self.worker.item, tape.count, frame)
        tape.count += len(program.metas)
        if program.random:
            node.draws = draws or self._draws(program)
        tape.pending.append(node)
        outputs: list[Lazy] = []
        for meta in program.metas:
            lazy = new_lazy((node, len(outputs)), meta)
            outputs.append(lazy)
            tape.fresh.append(weakref.ref(lazy))
        return outputs

    def _draws(self, program: Program) -> dict[int, Draw]:
        draws = {at: Draw(program.steps[at].call) for at in program.random}
        may_wait = self.worker.may_draw_later()
        for draw in draws.values():
            if not (may_wait and may_draw_in_batch(draw.call)):
                draw.make()
        return draws

    def _held(self, x: torch.Tensor) -> Batch:
        tape, item = self.tape, self.worker.item
        if shared := tape.parameters.get(id(x)):
            return shared.batch
        storage = storage_id(x)
        if storage not in tape.awaited:
            tape.awaited[storage] = x, version_of(x)
        if tape.readers.get(storage, -1) < item:
            tape.readers[storage] = item
        if x.untyped_storage().resizable():
            return Batch(x, None)
        snapshot = tape.snapshots.get(id(x))  # NumPy may write to memory that it shares, unseen
        if snapshot is None or not torch.equal(snapshot.tensor, x):
            with torch.enable_grad():
                snapshot = tape.snapshots[id(x)] = Batch(x.clone(), None)
            snapshot.source = x
            tape.copies.append(snapshot)
        return snapshot

    def _entry(self, key: tuple[Any, ...], args: Any, kwargs: Any, operands: list[Any]) -> Entry:
        op, scope, call_state, *tokens = key
        tensors = [token for token in tokens if type(token) in _TENSORS]
        owners = [token if type(token) is Shared else None for token in tensors]
        metas = tuple([token.meta if type(token) is Shared else token for token in tensors])
        constants = tuple([Meta if type(token) in _TENSORS else token for token in tokens])
        call = catalog.find(op, args, kwargs, metas, call_state, constants)
        if call.kind is not Kind.DEFERRED:
            return Entry(call)
        if all(owners) and (call.is_view or op in _REPEATABLE) and call.first_entry is None and not call.is_random:
            results = call([owner.batch.tensor for owner in owners if owner])
            self.tape.note_constants(results)
            return Entry(call, shared_results=list(map(Shared, results)))
        steps, count = [Step(call, tuple(range(len(operands))))], len(operands)
        signature = self.tape.signature((call.signature, scope, *owners))
        return Entry(call, Program(steps, range(count, count + len(call.metas)), call.metas, signature))

    def _cannot_wait(self, call: Call, args: Any, kwargs: Any, operands: list[Any]) -> Any:
        """For a call that writes, or needs its operands' values."""
        if call.kind is Kind.WRITES:
            return self._write(call, args, kwargs, operands)
        if call.op == _REQUIRES_GRAD:
            return call.inputs[0].requires_grad
        return self.eager.run(call.op, args, kwargs)

    def _add_views_or_several(self, entry: Entry, args: Any, kwargs: Any, operands: list[Any]) -> Any:
        """For a call that gives views, several tensors, or results that all items share."""
        call, program = entry.call, entry.program
        if program and not call.is_view:
            return call.result(self.add(program, operands, sys._getframe(2)))
        if call.name == "unbind" and not (args[1:] or [kwargs.get("dim")])[0]:
            current.size_reads += 1
            # Entry by entry, so that items of different lengths make the same calls.
            return tuple(self.__torch_function__(_INDEX, (), (args[0], n)) for n in range(len(call.metas)))
        alias, is_same = call.outputs[0][1:]
        if is_same and call.container is None:
            current.size_reads += call.is_random  # dropout returns its operand only if that is empty
            return operands[alias]  # type: ignore[index]
        viewed = operands[alias or 0]
        if call.is_view and type(viewed) is torch.Tensor and not (viewed.requires_grad or self.is_tracing):
            return self.eager.run(call.op, args, kwargs)  # a real view costs less than a node
        if program:
            outputs = self.add(program, operands, sys._getframe(2))
        else:
            outputs = list(map(self._lazy_for, entry.shared_results))
        if program and type(viewed) is Lazy:
            viewed._view_uses += 1
        origin = None
        for number, alias in enumerate(call.aliases):
            if alias is None:
                continue
            if origin is None or origin.parent is not operands[alias]:
                origin = Origin(operands[alias], call, operands)
                views = self._views_of(origin.parent)
            lazy = outputs[number]
            lazy._origin, lazy._number = origin, number
            views.append(weakref.ref(lazy))
        return call.result(outputs)

    def _views_of(self, x: torch.Tensor) -> list[weakref.ref[Lazy]]:
        if type(x) is not Lazy:
            return self.tape.views.setdefault(storage_id(x), [])
        if x._views is None:
            x._views = []
        return x._views

    def _lazy_for(self, shared: Shared) -> Lazy:
        lazy = new_lazy(shared.batch, shared.meta)
        lazy._token = shared
        self.tape.fresh.append(weakref.ref(lazy))
        return lazy

    def _write(self, call: Call, args: Any, kwargs: Any, operands: list[Any]) -> Any:
        """A pointwise change to a lazy tensor that has no aliases is recorded as its out-of-place form."""
        current.size_reads += 1  # whether it has aliases may depend on the strides
        target = args[0] if args else None
        op = call.op if kwargs.get("inplace") and call.op in RULES else _OUT_OF_PLACE.get(call.op)
        if op and may_draw(op) and call.op not in DROPOUTS:  # its out-of-place form takes other arguments
            op = None
        if op and type(target) is Lazy and not target._origin and len(family(target)) == 1:
            before, count = target._meta, len(self.tape.pending)
            if call.state[0] or not before.requires_grad:
                new = self.__torch_function__(op, (), args, kwargs | ({"inplace": False} if op is call.op else {}))
                if type(new) is Lazy and (new.shape, new.dtype) == (before.shape, before.dtype):
                    target._value, target._meta, target._token = new._value, new._meta, new._token
                    self.tape.fresh.append(weakref.ref(target))
                    return target
                del self.tape.pending[count:]
        return self.eager.run(call.op, args, kwargs, [operands[n] for n in written(call)])


def state() -> State:
    if is_any_autocast_enabled():
        return current_state()
    return _TRACKING if torch.is_grad_enabled() else _NOT_TRACKING


def _strided(x: torch.Tensor) -> torch.Tensor:
    if x.layout is not torch.strided or x.is_nested or x.is_quantized:
        raise Unrecordable
    return x


def _suspected_targets(op: Op, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if op is F.batch_norm and kwargs["training"]:
        return tensors_in(args[1:3])
    return tensors_in([kwargs.get("out"), args[:1] if writes_first_operand(op, kwargs) else None])
