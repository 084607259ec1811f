"""The calls that were seen lately, kept from one `map` to the next: inferring a shape takes up to a millisecond."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch

from ..ragged.dispatch import Op
from ..torch_private import in_secret
from .calls import Call, Meta, State
from .graph import Program, Step, current
from .rules import signature_of

Families = dict[Hashable, dict[tuple[Meta, ...], Call]]  # a family's calls differ only in their operands

_MOST_CALLS = 1 << 13  # in a generation. Each takes 2 to 3 kB
_young: Families = {}
_old: Families = {}  # a call that is used again moves to the young ones, and the rest are dropped when those fill up
_signatures: weakref.WeakValueDictionary[Hashable, object] = weakref.WeakValueDictionary()
_count = 0


class _Signature:
    """Lives as long as a call has it."""


def find(op: Op, args: Any, kwargs: Any, metas: tuple[Meta, ...], state: State, constants: Hashable) -> Call:
    key = op, state, torch.get_default_dtype(), constants
    siblings = _young.setdefault(key, {})
    if call := siblings.get(metas):
        return call
    call = _old.get(key, {}).pop(metas, None)
    if call is None:
        recorder, current.recorder = current.recorder, None  # the trial is no part of the item
        try:
            with in_secret():
                call = Call(op, args, kwargs, metas, state, constants)
        finally:
            current.recorder = recorder
        call.signature = _signatures.setdefault(signature_of(call), _Signature())
    call.siblings = siblings
    siblings[metas] = call  # only now, so that no other thread sees it without its signature
    _count_call()
    return call


def _count_call() -> None:
    global _count, _old, _young
    _count += 1
    if _count >= _MOST_CALLS:
        _count, dropped, _old, _young = 0, _old, _young, {}
        for siblings in list(dropped.values()):
            siblings.clear()  # its calls refer to it, so they would wait for a full collection


class Resizer:
    """Gives a program's steps on inputs of other sizes. It looks only at the steps that a change reaches."""

    def __init__(self, program: Program, inputs: list[Meta]) -> None:
        self._program, self._metas, self._firsts = program, list(inputs), list[int]()
        self._users: list[list[int]] = [[] for _ in inputs]  # the steps that take each input and output
        for at, step in enumerate(program.steps):
            for n in step.operands:
                if type(n) is int:
                    self._users[n].append(at)
            self._firsts.append(len(self._metas))
            self._metas += step.call.metas
            self._users += [[] for _ in step.call.metas]

    def __call__(self, inputs: list[Meta]) -> Program | None:
        """None if a step would then fail, or do something else in kind."""
        program, metas, aliases_differ = self._program, inputs + self._metas[len(inputs) :], False
        steps = list(program.steps)
        reached = {at for n, meta in enumerate(inputs) if meta is not self._metas[n] for at in self._users[n]}
        while reached:
            reached.remove(at := min(reached))
            old, operands = steps[at].call, steps[at].operands
            given = tuple([metas[n] if type(n) is int else old.inputs[place] for place, n in enumerate(operands)])
            call = old.siblings.get(given)
            if call is None:
                call = find(old.op, *old.bound([meta.blank for meta in given]), given, old.state, old.constants)
            if call.signature is not old.signature or call.kind is not old.kind:
                return None
            steps[at], aliases_differ = Step(call, operands), aliases_differ or call.aliases != old.aliases
            for n, meta in enumerate(call.metas, self._firsts[at]):
                if meta is not metas[n]:
                    metas[n] = meta
                    reached.update(self._users[n])
        if aliases_differ:
            views = _roots(steps, len(inputs))
            if len({views[n] for n in program.results} - set(range(len(inputs)))) < len(program.results):
                return None  # results would share memory, with each other or with an input
        return program.resized(steps, [metas[n] for n in program.results])


def _roots(steps: list[Step], inputs: int) -> list[int]:
    """For each input and output, the first that has its memory. A tensor that the program holds counts as an input."""
    roots = list(range(inputs))
    for step in steps:
        for alias in step.call.aliases:
            parent = None if alias is None else step.operands[alias]
            roots.append(len(roots) if parent is None else roots[parent] if type(parent) is int else 0)
    return roots
