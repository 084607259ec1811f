"""Views and writes. A value never changes, so a write gives a tensor a new one, and its views catch up when read."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..torch_private import keeping_version, storage_id, version_of
from .rules.index import written
from .table import apply
from .tensor import PaddedTensor, own_value, read_all, replace, wrap
from .values import Deferred, Dense, Packed, Value, harmless, is_tracked, settled, unknown_of, unpacked

View = Callable[[Any], torch.Tensor]


class Memory:
    """What the tensors that would share memory in the stock call share here."""

    def __init__(self) -> None:
        self.writes = 0
        self.views: list[weakref.ref[PaddedTensor]] = []  # of an output, each after its base
        self.is_dissolved = False  # one of them has become a plain tensor


class Alias:
    def __init__(self, memory: Memory, base: PaddedTensor | None = None, view: View | None = None) -> None:
        """With no `base`, it is the original, or it is not known whether it is a view or a copy."""
        self.memory, self.base, self.view = memory, base, view
        self.seen = memory.writes
        self.is_detached = False
        self.mirror: torch.Tensor | None = None  # of an output: a plain copy, which its plain views are views of
        self.mirror_version = 0
        self.strides: tuple[int, ...] | None = None  # of an original that is not contiguous in the stock program


def _alias_of(x: PaddedTensor) -> Alias:
    if x._alias is None:
        x._alias = Alias(Memory())
    return x._alias


def note_view(x: PaddedTensor, base: PaddedTensor, view: View | None, detaches: bool) -> None:
    """`view` makes `x` from `base`. It is None if the stock call's strides would decide whether that is a view."""
    x._alias = Alias(_alias_of(base).memory, None if view is None else base, view)
    x._alias.is_detached = detaches or base._alias.is_detached
    if x._value.tokens is None:
        x._alias.memory.views.append(weakref.ref(x))


def note_strides(x: PaddedTensor, strides: tuple[int, ...] | None) -> None:
    if strides is not None:
        _alias_of(x).strides = strides


def with_strides(data: torch.Tensor, strides: tuple[int, ...] | None) -> torch.Tensor:
    if strides is None:
        return data.contiguous()
    order = sorted(range(data.dim()), key=strides.__getitem__, reverse=True)
    return data.permute(order).contiguous().movedim(list(range(data.dim())), order)


def stock_like(x: PaddedTensor) -> torch.Tensor:
    """A meta tensor with the strides that `x` has in the stock program, where a model's outputs are contiguous."""
    root = root_of(x)
    like = torch.empty(root.shape, dtype=root.dtype, device="meta")
    return _same_view(x, with_strides(like, None if root._alias is None else root._alias.strides))


def gives_view(base: PaddedTensor, view: View) -> bool:
    """Whether an op such as `reshape` shares the memory of an output."""
    like = stock_like(base)
    return storage_id(view(like)) == storage_id(like)


def plain_view(base: PaddedTensor, view: View) -> torch.Tensor:
    """A view of an output in which all is known, as a plain tensor. Writes to either still reach the other."""
    root = root_of(base)
    alias = _alias_of(root)
    value = value_of(root)
    if alias.mirror is None or (torch.is_grad_enabled() and is_tracked(value) and not alias.mirror.requires_grad):
        is_tracking = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_tracking):  # so that its changes are counted
            data = unpacked(value) if isinstance(value, Packed) else harmless(value, 0).clone()
            alias.mirror = with_strides(data, alias.strides)
        alias.mirror_version = version_of(alias.mirror)
    return view(_same_view(base, alias.mirror))


def root_of(x: PaddedTensor) -> PaddedTensor:
    while x._alias is not None and x._alias.base is not None:
        x = x._alias.base
    return x


def _same_view(x: PaddedTensor, root: torch.Tensor) -> torch.Tensor:
    """What `x` is of its root, of another tensor."""
    alias = x._alias
    if alias is None or alias.base is None:
        return root
    return alias.view(_same_view(alias.base, root))


def note_completed(x: PaddedTensor) -> None:
    """Gives the mirror the values that `x` lacked. No view that autograd may have saved covers those."""
    mirror = None if x._alias is None else x._alias.mirror
    if mirror is not None:
        with torch.inference_mode(False), torch.set_grad_enabled(mirror.requires_grad), keeping_version(mirror):
            mirror.copy_(x._value.data)


def make_plain(x: PaddedTensor, data: torch.Tensor) -> None:
    """The tensors that shared its memory keep their present values."""
    if x._alias is not None:
        x._alias.memory.is_dissolved = True
    replace(x, data)


def is_detached_view(x: PaddedTensor) -> bool:
    """Whether it shares a tensor's memory but not its history, as the result of `detach` does."""
    alias = x._alias
    return alias is not None and alias.is_detached


def make_all_plain(x: PaddedTensor) -> None:
    """Turns a complete output and its views into plain tensors that share memory."""
    root = root_of(x)
    views = [(y, y._alias) for held in root._alias.memory.views if type(y := held()) is PaddedTensor and y._alias]
    with torch.enable_grad():
        plain = {id(root): plain_view(root, lambda mirror: mirror[...])}
        for y, alias in views:
            plain[id(y)] = alias.view(plain[id(alias.base)])[...]
    for y in (root, *(y for y, _ in views)):
        replace(y, plain[id(y)])


def value_of(x: PaddedTensor) -> Value:
    """The value of `x`, with all the writes to memory that it shares."""
    alias = x._alias
    if alias is not None and alias.memory.is_dissolved:
        x._alias = None
    elif alias is not None:
        if x._value.tokens is None:
            _take_writes_to_mirror(root_of(x))
        if alias.seen != alias.memory.writes:
            _catch_up(x, alias)
    return own_value(x)


def _catch_up(x: PaddedTensor, alias: Alias) -> None:
    tokens = x._value.tokens
    if alias.base is None or alias.view is None:
        assert tokens is not None
        tokens.stop("a tensor is read after a write to a reshaped one, which may or may not share its memory")
    if tokens is not None and is_tracked(x._value) and not torch.is_grad_enabled():
        tokens.stop("an autograd.Function takes a view whose base was written to")
    set_value(x, alias.view(alias.base))
    alias.seen = alias.memory.writes


def _take_writes_to_mirror(root: PaddedTensor) -> None:
    alias = root._alias
    if alias.mirror is None or version_of(alias.mirror) == alias.mirror_version:
        return
    alias.mirror_version = version_of(alias.mirror)
    with torch.inference_mode(False), torch.enable_grad():
        old = own_value(root)
        replace(root, wrap(Dense(alias.mirror.clone(), unknown_of(old)), root._recipe))
    alias.memory.writes += 1
    alias.seen = alias.memory.writes


def set_value(x: PaddedTensor, new: torch.Tensor) -> None:
    """Gives `x` the contents of a tensor, padded or plain, and leaves that one as it is."""
    tokens = x._value.tokens
    if isinstance(new, PaddedTensor):
        replace(x, wrap(own_value(new), new._recipe))
    else:
        value = Dense(new.clone())
        value.tokens = tokens
        replace(x, wrap(value))


def write(x: PaddedTensor, new: torch.Tensor) -> None:
    """As `set_value`, and also changes what `x` is a view of."""
    alias = x._alias
    if alias is None:
        set_value(x, new)
        return
    changes: list[tuple[PaddedTensor, torch.Tensor]] = [(x, new)]
    while (step := changes[-1][0]._alias).base is not None:
        changes.append((step.base, _written(step.base, step.view, changes[-1][1])))
    was_unknown = unknown_of(changes[-1][0]._value)
    alias.memory.writes += 1
    for changed, contents in changes:
        set_value(changed, contents)
        changed._alias.seen = alias.memory.writes
    root = changes[-1][0]
    if root._alias.mirror is not None:
        mirror, unknown = root._alias.mirror, unknown_of(root._value)
        if unknown is not None and (was_unknown is None or (unknown & ~was_unknown).any()):
            root._alias.mirror = None
            read_all(root)  # the plain views may cover cells that were just given unknown values
            root._alias.mirror = mirror
        mirror.copy_(harmless(root._value, 0))
        root._alias.mirror_version = version_of(mirror)


def _written(base: PaddedTensor, view: View, part: torch.Tensor) -> torch.Tensor:
    """Inside a call, the base is seldom read again, so this waits."""
    old = value_of(base)
    if old.tokens is None:
        return PaddedTensor._call(written, (base, view, part), {})
    new = own_value(part) if isinstance(part, PaddedTensor) else part.clone()
    tracked = torch.is_grad_enabled() and (is_tracked(old) or is_tracked(new))
    value = Deferred(
        old.shape, old.data.new_empty(0).detach(), tracked, lambda: apply(written, (old, view, settled(new)), {})
    )
    value.tokens = old.tokens
    return wrap(value)
