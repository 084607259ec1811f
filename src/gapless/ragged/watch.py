"""What a thread is doing: whether it is inside a rule, and whether its program holds a ragged size.

torch asks no one about the size in `table[:T]` or `torch.ones(T, T)`, except a torch function mode. So one is on
while the program holds such a size, which is usually until `forward` returns.
"""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch.overrides import TorchFunctionMode

from ..torch_private import add_outermost_mode, has_mode, only_inlined, only_modes, remove_modes
from .dispatch import Op


class _State(threading.local):
    is_inside = False  # of a rule, where a size is a `Length` and no view is followed
    is_collecting = False
    watch: Callable[[], "Watch | None"] = staticmethod(lambda: None)
    retry: Any = None


state = _State()


class SizeMode(TorchFunctionMode):
    handle: ClassVar[Callable[..., Any]]

    @only_inlined
    def __torch_function__(self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or state.is_inside:
            return op(*args, **(kwargs or {}))
        result = SizeMode.handle(op, types, args, kwargs or {})
        if state.watch() is None and isinstance(result, torch.Tensor):
            state.retry = weakref.ref(result, _leave)  # a mode can't leave during its own call
        return result


_MODE = SizeMode()


class Watch:
    """The sizes that a program holds share one of these."""

    def __del__(self) -> None:
        if state is not None and state.watch() in (self, None):  # a module's names are None when Python exits
            state.watch = _State.watch
            _leave()


def _leave(*_: Any) -> None:
    """The collector may run between torch's finding the mode and calling it, so then the mode stays for now."""
    if state.watch() is None and not state.is_collecting:
        remove_modes(SizeMode)


def watch() -> Watch:
    """Turns the mode on for as long as the result is held."""
    current = state.watch()
    if current is None:
        _follow_collector()
        current = Watch()
        state.watch = weakref.ref(current)
    if not has_mode(SizeMode):
        add_outermost_mode(_MODE)
    return current


@functools.cache
def _follow_collector() -> None:
    gc.callbacks.append(lambda phase, _, state=state: setattr(state, "is_collecting", phase == "start"))  # type: ignore[misc]


@contextlib.contextmanager
def inside(is_inside: bool = True) -> Iterator[None]:
    before, state.is_inside = state.is_inside, is_inside
    try:
        yield
    finally:
        state.is_inside = before


@contextlib.contextmanager
def as_another_program() -> Iterator[None]:
    """Sizes that are made in here, and outlive it, don't keep the mode on for the program around it."""
    before, state.watch = state.watch, _State.watch
    try:
        with inside(False), only_modes([]):
            yield
    finally:
        state.watch = before


@contextlib.contextmanager
def as_the_program() -> Iterator[None]:
    """For the program's own code that runs during an op, such as a hook or a checkpoint's recomputation."""
    is_set_aside = state.watch() is not None and not has_mode(SizeMode)
    if is_set_aside:
        add_outermost_mode(_MODE)
    try:
        with inside(False):
            yield
    finally:
        if is_set_aside:
            remove_modes(SizeMode)
