"""Catches what a torch function mode can't see: calls of modules, changes to them, custom autograd functions, and hooks
on saved tensors.

torch has no hook that can stand in for any of these, so a few of its functions are replaced while a `map` is running.
They act only on its threads.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from ..torch_private import storage_id
from ..torch_private_map import START_CHECKPOINT
from .calls import tensors_in
from .graph import Lazy, current
from .modules import call_module

_lock, _users = threading.Lock(), 0
_stock: dict[str, Any] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    recorder = current.recorder
    if recorder is None or recorder.eager.is_paused:
        return _stock["call"](module, *args, **kwargs)
    return call_module(recorder, _stock["call"], module, args, kwargs)


def _set_attribute(module: nn.Module, name: str, value: Any) -> None:
    recorder = current.recorder
    if recorder and not recorder.eager.is_paused:
        old = getattr(module, name, value)
        if old is not value and not (type(old) is type(value) and isinstance(old, int | float | str) and old == value):
            recorder.eager.change_module()
    _stock["setattr"](module, name, value)


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    recorder, apply = current.recorder, _stock["apply"].__get__(None, cls)
    if recorder is None or recorder.eager.is_paused:
        return apply(*args, **kwargs)
    eager, tensors = recorder.eager, tensors_in((args, kwargs))
    eager.effects += 1
    recorder.tape.report.alone[cls.__name__, "it is a custom autograd function"] += 1
    eager.is_paused = True
    try:
        eager.realise([x for x in tensors if type(x) is Lazy])
        if not recorder.tape.awaited.isdisjoint(storage_id(x) for x in tensors if type(x) is torch.Tensor):
            recorder.worker.wait()  # it may write to them
        return eager.call(apply, args, kwargs, tensors)
    finally:
        eager.is_paused = False


def _start_checkpoint(*args: Any, **kwargs: Any) -> Any:
    """It saves its arguments with no call that a mode sees, so they need their values first."""
    recorder = current.recorder
    if recorder and not recorder.eager.is_paused:
        recorder.eager.effects += 1
        recorder.eager.call(recorder.eager.realise, ([x for x in tensors_in(args) if type(x) is Lazy],), {}, [])
    return _stock["checkpoint"](*args, **kwargs)


def _enter_hooks(hooks: Any) -> None:
    """These hooks, such as a checkpoint's, must get what the item's own calls save, and nothing else."""
    recorder = current.recorder
    if recorder and not recorder.eager.is_paused:
        if recorder.tape.pending:
            recorder.worker.wait()
        recorder.eager.at_once += 1
    _stock["enter"](hooks)


def _exit_hooks(hooks: Any, *exception: Any) -> None:
    recorder = current.recorder
    if recorder and not recorder.eager.is_paused:
        recorder.eager.at_once -= 1
    _stock["exit"](hooks, *exception)


_OURS: dict[str, tuple[object, str, Any]] = {
    "call": (nn.Module, "__call__", _call),
    "setattr": (nn.Module, "__setattr__", _set_attribute),
    "apply": (torch.autograd.Function, "apply", classmethod(_apply)),
    "checkpoint": (torch.utils.checkpoint, START_CHECKPOINT, _start_checkpoint),
    "enter": (torch.autograd.graph.saved_tensors_hooks, "__enter__", _enter_hooks),
    "exit": (torch.autograd.graph.saved_tensors_hooks, "__exit__", _exit_hooks),
}


@contextlib.contextmanager
def intercepted() -> Iterator[None]:
    global _users
    with _lock:
        _users += 1
        for name, (owner, attribute, ours) in _OURS.items() if _users == 1 else ():
            _stock[name] = vars(owner)[attribute]
            setattr(owner, attribute, ours)
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            for name, (owner, attribute, _) in _OURS.items() if not _users else ():
                setattr(owner, attribute, _stock[name])
