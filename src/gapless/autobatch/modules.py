"""Records a whole call of a module as one node."""

import enum
import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..ragged.dispatch import Op
from ..ragged.trees import leaves, mapped
from ..sparse import SparseLinear
from ..torch_private import hooks_ever_added, is_transformed, without_torch_function
from . import catalog
from .batches import Batch
from .calls import Meta, Operand, filled, tensors_in
from .graph import Lazy, Node, Program, Step, Value, current, family
from .purity import Guards, guards_if_pure
from .recorder import Recorder, Unrecordable, state
from .tape import Shared

_ONE_OP = {nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.Dropout, nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh}
_TENSORS = {Shared, Meta}


class _NotMerged(enum.Enum):
    """Why a call of a module stays op by op."""

    THIS_TIME = enum.auto()  # the next call with its key is tried again
    EVER = enum.auto()


class _Traced(NamedTuple):
    program: Program
    result: Any  # with an Operand for each output, or `tuple` if it is just a tuple of them
    guards: Guards
    reads_sizes: bool  # if not, the same steps serve all sizes


class _Facts:
    """About one module. Holding it keeps its id from being reused."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.guards = module, guards_if_pure(module)
        self.is_scope = next(module.children(), None) is not None or next(module.parameters(), None) is not None
        held = [x for part in module.modules() for x in (*part.buffers(False), *vars(part).values())]
        self.tensors = set(map(id, leaves([*held, *self.guards.values]))) if self.guards else set()
        self.signatures: dict[Hashable, object] = {}


def call_module(recorder: Recorder, stock: Op, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`stock` is torch's own `Module.__call__`."""
    if recorder.eager.at_once or is_transformed():
        return stock(module, *args, **kwargs)
    if recorder.is_tracing and type(module) in _ONE_OP:  # cheaper than a merge of its own
        return stock(module, *args, **kwargs)
    key: list[Any] = [id(module), hooks_ever_added(), state(), *kwargs]
    operands: list[Any] = []
    with without_torch_function():
        try:
            recorder.scan((*args, *kwargs.values()) if kwargs else args, key, operands)
        except Unrecordable:
            key = []
        traced = recorder.tape.modules.get(tuple(key))
        if traced is None and key:
            traced = _resized(recorder, key)
        if type(traced) is _Traced and traced.guards.hold():
            outputs = recorder.add(traced.program, operands, sys._getframe(2))
            current.size_reads += traced.reads_sizes
            return tuple(outputs) if traced.result is tuple else filled(traced.result, outputs)
    return _record(recorder, stock, module, args, kwargs, tuple(key) if traced is None else (), operands)


def _sizeless(key: Sequence[Any]) -> Hashable:
    return tuple([x.sizeless if type(x) is Meta else x for x in key])


def _metas(key: Sequence[Any]) -> list[Meta]:
    return [token.meta if type(token) is Shared else token for token in key if type(token) in _TENSORS]


def _resized(recorder: Recorder, key: list[Any]) -> _Traced | None:
    known, resizer = recorder.tape.modules.get((_Traced, _sizeless(key)), (None, None))
    if known and (program := resizer(_metas(key))):
        return recorder.tape.modules.setdefault(tuple(key), _Traced(program, *known[1:]))
    return None


def _record(
    recorder: Recorder, stock: Op, module: nn.Module, args: Any, kwargs: Any, key: tuple[Any, ...], operands: list[Any]
) -> Any:
    """Op by op. If that shows that it is safe, the nodes are then merged, and the next such call skips the Python."""
    tape, name = recorder.tape, (id(module), hooks_ever_added())
    facts = tape.modules.get(name) or tape.modules.setdefault(name, _Facts(module))
    guards = facts.guards if facts.guards and facts.guards.hold() else None
    before = [x._value if type(x) is Lazy else x for x in operands]
    reads = current.size_reads
    start, effects, scope = len(tape.pending), recorder.eager.effects, recorder.scope
    recorder.scope, was_tracing = id(module) if facts.is_scope else scope, recorder.is_tracing
    recorder.is_tracing = bool(key) and guards is not None
    try:
        if isinstance(module, SparseLinear) and args:
            recorder.eager.call(getattr, (module, "weight"), {}, [])  # clears its stored zeros, which changes nothing
            if type(args[0]) is torch.Tensor:
                args = (args[0].clone(), *args[1:])  # its kernel would take a plain input at once
        result = stock(module, *args, **kwargs)
    finally:
        recorder.scope, recorder.is_tracing = scope, was_tracing
    recorder.eager.effects += guards is None
    has_list = any(type(token) is tuple and token[:1] == (list,) for token in key)  # which it might add to
    if key and operands and guards is not None and not has_list:
        is_clean = effects == recorder.eager.effects and len(tape.pending) > start
        with without_torch_function():
            reads_sizes = current.size_reads != reads
            merged = _merged(recorder, facts, key, operands, before, start, result) if is_clean else _NotMerged.EVER
        if merged is _NotMerged.EVER:
            tape.modules[key] = merged
        elif merged is not _NotMerged.THIS_TIME:
            program, shape = merged
            tape.modules[key] = traced = _Traced(program, shape, guards, reads_sizes)
            if not reads_sizes:
                tape.modules[_Traced, _sizeless(key)] = traced, catalog.Resizer(program, _metas(key))
    return result


def _merged(
    recorder: Recorder,
    facts: _Facts,
    key: tuple[Any, ...],
    operands: list[Any],
    before: list[Any],
    start: int,
    result: Any,
) -> tuple[Program, Any] | _NotMerged:
    """Replaces the nodes from `start` on by one. Returns its program, and its result with Operands for tensors."""
    tape, outputs = recorder.tape, tensors_in(result)
    nodes, identities = tape.pending[start:], list(map(_identity, before))
    if len(set(identities)) < len(identities) or not facts.tensors.isdisjoint(identities):
        return _NotMerged.THIS_TIME  # the nodes don't tell which way a tensor was reached
    roots = [id(family(x)[0]) if type(x) is Lazy and not family(x)[0]._origin else None for x in outputs]
    given = {id(family(x)[0]) for x in operands if type(x) is Lazy}
    is_written = any(type(x) is Lazy and x._value is not old for x, old in zip(operands, before, strict=True))
    if is_written or not roots or None in roots or len(set(roots) - given) < len(roots) or not _is_simple(result):
        return _NotMerged.EVER
    flattened = _flattened(nodes, identities)
    if flattened is None or any(_identity(x._value) not in flattened[1] for x in outputs):  # type: ignore[attr-defined]
        return _NotMerged.EVER
    steps, numbers = flattened
    results = [numbers[_identity(x._value)] for x in outputs]  # type: ignore[attr-defined]
    wiring = tuple(tuple(n if type(n) is int else None for n in step.operands) for step in steps)
    owners = tuple(token for token in key if type(token) is Shared)
    signature = tape.signature((key[0], owners, wiring, *results, *(node.program.signature for node in nodes)))
    # If sizes change which calls it makes, merged nodes would not run together, where most single calls would.
    kind = _sizeless([token for token in key[2:] if type(token) is not int])
    if facts.signatures.setdefault(kind, signature) is not signature:
        return _NotMerged.EVER
    program = Program(steps, results, [x._meta for x in outputs], signature)  # type: ignore[attr-defined]
    tape.note_constants(program.held)
    del tape.pending[start:]
    made = [draw for node in nodes for draw in (node.draws or {}).values()]
    draws = dict(zip(program.random, made, strict=True))
    for x, merged in zip(outputs, recorder.add(program, operands, sys._getframe(), draws), strict=True):
        vars(x).clear()
        vars(x).update(vars(merged))
    count = iter(range(len(outputs)))
    shape = mapped(lambda leaf: Operand(next(count)) if type(leaf) is Lazy else leaf, result)
    shape = tuple if type(result) is tuple and all(type(x) is Operand for x in shape) else shape
    return program, shape


def _identity(value: Value | torch.Tensor) -> Hashable:
    if type(value) is tuple:
        return id(value[0]), value[1]
    return id(value.source if isinstance(value, Batch) else value)


def _is_simple(result: Any) -> bool:
    return all(type(leaf) in (Lazy, type(None), int, float, bool) for leaf in leaves(result))


def _flattened(nodes: list[Node], inputs: list[Hashable]) -> tuple[list[Step], dict[Hashable, int]] | None:
    """The nodes' steps as one program, and the number that each of their outputs has in it."""
    numbers, steps, count = {identity: n for n, identity in enumerate(inputs)}, [], len(inputs)
    for node in nodes:
        local: list[Any] = []
        for value in node.inputs:
            is_constant = isinstance(value, Batch) and value.tensor is value.source  # a snapshot could go stale
            if _identity(value) not in numbers and not is_constant:
                return None
            local.append(numbers.get(_identity(value), getattr(value, "tensor", None)))
        for step in node.program.steps:
            steps.append(Step(step.call, tuple(local[n] if type(n) is int else n for n in step.operands)))
            local += range(count, count + len(step.call.metas))
            count += len(step.call.metas)
        numbers.update(((id(node), n), local[at]) for n, at in enumerate(node.program.results))
    return steps, numbers
