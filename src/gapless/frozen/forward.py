"""A frozen module's `forward`: runs a program that fits the call, captures one, or else runs the module's own code."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from ..padded.outputs import padding_is_discarded
from ..quiet import no_collection
from ..torch_private import (
    global_hooks,
    hooks_ever_added,
    hooks_of,
    is_any_autocast_enabled,
    is_observed,
    is_transformed,
)
from .arena import Arena
from .capture import capture
from .graph import Misfit, Uncapturable
from .lowering import Shared
from .moves import IdOutOfRange
from .program import Program
from .report import FreezeReport
from .runner import Runner
from .state import State
from .trees import kind_of

NO_TRAINING = "a frozen model is for inference only. Train the original model, and then freeze it again."
_MOST_TRIES = 8  # captures of one kind of call
_MOST_KINDS = 32
_capturing = threading.RLock()  # held during a capture, which changes the module's attributes for a while


class Context:
    """What the modules of one frozen model share. `is_trusted(hook)` says whether a hook may run at capture only."""

    def __init__(self, is_trusted: Callable[[Any], bool], report: FreezeReport | None = None) -> None:
        self.is_trusted, self.report = is_trusted, report or FreezeReport()
        self.arena, self.shared = Arena(), Shared()

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved frozen model names this class. It captures anew."""
        return Context, (self.is_trusted,)


class Kind:
    """The calls that differ only in their tensors' sizes and values."""

    def __init__(self) -> None:
        self.runners: list[Runner] = []
        self.tries, self.reason = 0, "its calls take too many different paths"


class FrozenForward:
    """With `captures` off, it only keeps autograd out. A saved frozen model names this class."""

    def __init__(self, module: nn.Module, name: str, context: Context, captures: bool, own: Any = None) -> None:
        self._module, self._name, self._context, self._captures = module, name, context, captures
        self._own = own  # a `forward` that the module had as an attribute
        self._kinds: dict[Hashable, Kind] = {}
        self._state: State | None = None
        self._hooks_seen, self._resets = -1, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenForward, (self._module, self._name, self._context, self._captures, self._own)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The stock forward, which is also where `inspect.signature` looks."""
        return self._own or type(self._module).forward.__get__(self._module)

    def leave(self) -> None:
        del self._module.forward
        if self._own:
            self._module.forward = self._own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_observed():
            return self.__wrapped__(*args, **kwargs)
        if self._module.training:
            raise RuntimeError(NO_TRAINING)
        if not torch.is_grad_enabled():
            return self._run(args, kwargs)
        if any(isinstance(x, torch.Tensor) and x.requires_grad for x in (*args, *kwargs.values())):
            raise RuntimeError(
                "a frozen model has no gradients, but an input requires them. Call it under torch.no_grad(), detach "
                "the input, or use the original model."
            )
        with torch.no_grad():
            return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._captures:
            return self.__wrapped__(*args, **kwargs)
        tensors: list[torch.Tensor] = []
        try:
            kind = self._kind(kind_of((args, kwargs), tensors))
            return self._run_program(kind, args, kwargs, tensors)
        except IdOutOfRange as error:
            raise IndexError(f"{error} Check that the tokenizer is the model's own.") from None
        except Uncapturable as refusal:
            reason, failure = str(refusal), refusal
        except Exception as error:  # the module's own code has the right result, or the right error
            reason, failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}", error
        is_new = getattr(failure, "is_from_capture", False)
        del failure
        output = self.__wrapped__(*args, **kwargs)
        if is_new:  # only now, since bad input says nothing of its kind
            kind.tries, kind.reason = kind.tries + _MOST_TRIES // 2, reason
        self._context.report.note_eager(self._name, reason)
        return output

    def _kind(self, key: Hashable) -> Kind:
        if is_any_autocast_enabled() or is_transformed():
            raise Uncapturable("it runs under autocast or a transform")
        if self._state is None or self._hooks_seen != hooks_ever_added() or not self._state.is_unchanged():
            with _capturing:
                self._look_again()
        key = key, torch.get_default_dtype()
        if key not in self._kinds and len(self._kinds) >= _MOST_KINDS:
            raise Uncapturable("it is called with too many different settings")
        return self._kinds.get(key) or self._kinds.setdefault(key, Kind())

    def _look_again(self) -> None:
        """Programs have the module's attributes built in, and run no hook."""
        seen, inner = hooks_ever_added(), list(self._module.modules())[1:]
        hooks = (global_hooks() if inner else []) + [hook for module in inner for hook in hooks_of(module)]
        if not all(map(self._context.is_trusted, hooks)):
            raise Uncapturable("a module inside it has a hook")
        if any(module.training for module in inner):
            raise Uncapturable("a module inside it is in training mode")
        if self._state is None or not self._state.is_unchanged():
            self._resets += 1
            if self._resets > _MOST_TRIES:
                raise Uncapturable("its attributes keep changing")
            self._kinds, self._state = {}, State(self._module)
        self._hooks_seen = seen

    def _run_program(self, kind: Kind, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        runners = kind.runners
        for runner in runners:
            try:
                return self._finish(runner, tensors)
            except Misfit:
                continue
        if kind.tries >= _MOST_TRIES:
            raise Uncapturable(kind.reason)
        with _capturing:
            if kind.runners is runners:  # or else another thread has captured meanwhile
                try:
                    runner = self._capture(args, kwargs, tensors)
                    kind.runners, kind.tries = [*runners, runner], kind.tries + 1
                    return self._finish(runner, tensors)
                except Exception as error:
                    refusal: Any = (
                        Uncapturable("the captured program doesn't fit") if isinstance(error, Misfit) else error
                    )
                    refusal.is_from_capture = True
                    raise refusal from None
        return self._run_program(kind, args, kwargs, tensors)

    def _finish(self, runner: Runner, tensors: list[torch.Tensor]) -> Any:
        output = runner(tensors, padding_is_discarded.get())
        self._context.report.program_calls += 1
        return output

    def _capture(self, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Runner:
        if not tensors:
            raise Uncapturable("it is called with no tensor")
        state = State(self._module)
        try:
            captured = capture(self.__wrapped__, args, kwargs, tensors)
        finally:
            has_changed = state.put_back()
        if has_changed:
            raise Uncapturable("a call changes its attributes")
        with no_collection(), torch.inference_mode():
            program = Program(captured, tensors, self._context.shared)
        self._context.report.note_program(self._name, program.kernel_count(), program.torch_calls())
        return Runner(program, self._context.arena)
