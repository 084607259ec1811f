"""Catches what a torch function mode can't see: calls of modules, changes to them, custom autograd functions, scripted
and compiled functions, the inputs of transforms, and hooks on saved tensors.

torch has no hook that can stand in for any of these, so a few of its functions are replaced while a `map` is running.
They act only on its threads.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from .. import torch_private
from ..ragged.dispatch import Op
from ..ragged.intercept import intercept
from ..torch_private import version_of, without_torch_function
from .calls import tensors_in
from .eager import storages_of
from .graph import Lazy, current
from .modules import call_module
from .recorder import Recorder

Place = tuple[Any, str]  # a class or a Python module, and the name of a function in it
Handler = Callable[..., Any]  # takes the recorder, torch's own function, and the arguments of the call

_lock, _users = threading.Lock(), 0
_stock: dict[Place, Any] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _set_attribute(recorder: Recorder, stock: Op, module: nn.Module, name: str, value: Any) -> None:
    old = getattr(module, name, value)
    if old is not value and not (type(old) is type(value) and isinstance(old, int | float | str) and old == value):
        recorder.eager.change_module()
    stock(module, name, value)


def _delete_attribute(recorder: Recorder, stock: Op, module: nn.Module, name: str) -> None:
    recorder.eager.change_module()
    stock(module, name)


def _apply(recorder: Recorder, stock: Op, function: type, /, *args: Any, **kwargs: Any) -> Any:
    """Its `forward` is watched, since it may write to what recorded calls read."""
    eager, tensors = recorder.eager, tensors_in((args, kwargs))
    recorder.tape.report.alone[function.__name__, "it is a custom autograd function"] += 1
    _compute(recorder, tensors)
    with without_torch_function():
        is_read = not recorder.tape.awaited.keys().isdisjoint(storages_of(tensors))
    if is_read:  # a kernel of its own may write to them unseen
        recorder.worker.wait()
    eager.at_once += 1
    try:
        return stock(function, *args, **kwargs)
    finally:
        eager.at_once -= 1


def _call_script(recorder: Recorder, stock: Op, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It may write to any argument unseen."""
    tape, tensors = recorder.tape, tensors_in((args, kwargs))
    tape.report.alone[function.name, "it is a TorchScript function"] += 1
    recorder.worker.wait()
    _compute(recorder, tensors)
    with without_torch_function():
        _compute(recorder, [x for storage in storages_of(tensors) for x in tape.take_views(storage)])
        versions = list(map(version_of, tensors))
    result = recorder.eager.call(stock, (function, *args), kwargs, tensors)
    with without_torch_function():
        if versions != list(map(version_of, tensors)):
            tape.forget()
    return result


def _compute(recorder: Recorder, tensors: Sequence[torch.Tensor]) -> None:
    recorder.eager.effects += 1
    recorder.eager.call(recorder.eager.realise, ([x for x in tensors if type(x) is Lazy],), {}, [])


def _with_values(recorder: Recorder, stock: Op, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that takes its arguments with no call that a mode sees, so that they need their values first."""
    _compute(recorder, tensors_in(args))
    return stock(*args, **kwargs)


def _enter_hooks(recorder: Recorder, stock: Op, hooks: saved_tensors_hooks) -> None:
    """These hooks, such as a checkpoint's, must get what the item's own calls save, and nothing else."""
    if recorder.tape.pending:
        recorder.worker.wait()
    recorder.eager.at_once += 1
    stock(hooks)


def _exit_hooks(recorder: Recorder, stock: Op, hooks: saved_tensors_hooks, *exception: Any) -> None:
    recorder.eager.at_once -= 1
    stock(hooks, *exception)


def _set_default_dtype(recorder: Recorder, stock: Op, dtype: torch.dtype) -> None:
    recorder.eager.effects += 1
    recorder.worker.wait()
    recorder.tape.forget()
    stock(dtype)


def _skip_compiler(recorder: Recorder, stock: Op, callback: Any) -> None:
    """A compiled function's calls are recorded as any others are."""


_HANDLERS: dict[Place, Handler] = {
    (nn.Module, "__call__"): call_module,
    (nn.Module, "__setattr__"): _set_attribute,
    (nn.Module, "__delattr__"): _delete_attribute,
    (torch.jit.ScriptFunction, "__call__"): _call_script,
    (saved_tensors_hooks, "__enter__"): _enter_hooks,
    (saved_tensors_hooks, "__exit__"): _exit_hooks,
    torch_private.APPLY_FUNCTION: _apply,
    torch_private.START_CHECKPOINT: _with_values,
    torch_private.ENTER_GRAD: _with_values,
    torch_private.ENTER_VMAP: _with_values,
    torch_private.SET_DEFAULT_DTYPE: _set_default_dtype,
}


def _replacement(stock: Any, handler: Handler) -> Any:
    if isinstance(stock, classmethod):
        return classmethod(_replacement(stock.__func__, handler))

    def function(*args: Any, **kwargs: Any) -> Any:
        recorder = current.recorder
        if recorder is None or recorder.eager.is_paused:
            return stock(*args, **kwargs)
        return handler(recorder, stock, *args, **kwargs)

    return function


def _replace_all() -> None:
    intercept()  # ragged batches wrap some of the same functions for good, so they must come first
    handlers = dict(_HANDLERS)
    if choice := torch_private.compiler_choice():
        handlers[choice] = _skip_compiler
    for (owner, name), handler in handlers.items():
        _stock[owner, name] = vars(owner)[name]
        setattr(owner, name, _replacement(_stock[owner, name], handler))


def _restore_all() -> None:
    for (owner, name), stock in _stock.items():
        setattr(owner, name, stock)
    _stock.clear()


@contextlib.contextmanager
def intercepted() -> Iterator[None]:
    global _users
    with _lock:
        if not _users:
            _replace_all()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore_all()
