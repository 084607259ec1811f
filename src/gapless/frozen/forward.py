"""A frozen module's `forward`: runs a program that fits the call, captures one, or else runs the module's own code."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ..padded.outputs import padding_is_discarded
from ..quiet import no_collection
from ..ragged.trees import leaves
from ..torch_private import (
    global_hooks,
    hooks_ever_added,
    hooks_of,
    is_any_autocast_enabled,
    is_observed,
    is_transformed,
    never_compiled,
)
from .arena import Arena
from .capture import capture, capturing
from .graph import Misfit, Uncapturable, reason_for
from .lowering import Shared
from .moves import IdOutOfRange
from .program import Program
from .report import Captured, FreezeReport
from .runner import Runner
from .state import State
from .trees import kind_of
from .widen import widen

NO_TRAINING = "a frozen model is for inference only. Train the original model, and then freeze it again."
_NO_GRADIENTS = (
    "a frozen model has no gradients, but an input requires them. Call it under torch.no_grad(), detach the input, or "
    "use the original model."
)
_MOST_PROGRAMS = 8  # for one kind of call
_MOST_FAILURES = 2  # the first call may only have set something up
_MOST_KINDS = 32
_is_inside_eager = ContextVar("is_inside_eager", default=False)
_may_capture = ContextVar("may_capture", default=True)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """For a call that won't come again, and so is not worth a capture."""
    before = _may_capture.set(False)
    try:
        yield
    finally:
        _may_capture.reset(before)


class Context:
    """What the modules of one frozen model share.

    `is_trusted(hook)` says whether a hook may run at capture only. `explain(module, args, kwargs)` gives the likely
    cause of an error in a call, or None.
    """

    def __init__(
        self, is_trusted: Callable[[Any], bool], explain: Callable[..., str | None], report: FreezeReport | None = None
    ) -> None:
        self.is_trusted, self.explain, self.report = is_trusted, explain, report or FreezeReport()
        self.arena, self.shared = Arena(), Shared()
        self.widens = False  # whether programs compute in fp32, and return that, where the model has halves

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved frozen model names this class. It captures anew."""
        return Context, (self.is_trusted, self.explain)


class Kind:
    """The calls that differ only in their tensors' sizes and values."""

    def __init__(self) -> None:
        self.runners: list[Runner] = []
        self.failures, self.reason = 0, "its calls take too many different paths"


class FailedCapture(Uncapturable):
    def __init__(self, kind: Kind, error: Exception) -> None:
        super().__init__(reason_for(error))
        self.kind = kind


class FrozenForward:
    """With `captures` off, it only keeps autograd out. A saved frozen model names this class."""

    def __init__(self, module: nn.Module, name: str, context: Context, captures: bool, own: Any = None) -> None:
        self._module, self._name, self._context, self._captures = module, name, context, captures
        self._own = own  # a `forward` that the module had as an attribute
        self._kinds: dict[Hashable, Kind] = {}
        self._state: State | None = None
        self._hooks_seen, self._has_hooks, self._resets = -1, False, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenForward, (self._module, self._name, self._context, self._captures, self._own)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The stock forward, which is also where `inspect.signature` looks."""
        return self._own or type(self._module).forward.__get__(self._module)

    def forget_reads(self) -> None:
        """Padding is skipped again, even where an output's has been read."""
        for kind in self._kinds.values():
            for runner in kind.runners:
                runner.program.skips_padding = True

    def leave(self) -> None:
        del self._module.forward
        if self._own:
            self._module.forward = self._own

    @never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_observed():
            return self.__wrapped__(*args, **kwargs)
        if self._module.training:
            raise RuntimeError(NO_TRAINING)
        try:
            if not torch.is_grad_enabled():
                return self._run(args, kwargs)
            if any(isinstance(x, torch.Tensor) and x.requires_grad for x in leaves((args, kwargs))):
                raise RuntimeError(_NO_GRADIENTS)
            with torch.no_grad():
                return self._run(args, kwargs)
        except (IndexError, RuntimeError) as error:
            if cause := self._context.explain(self._module, args, kwargs):
                raise type(error)(cause) from error
            raise

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._captures or not _may_capture.get():
            return self.__wrapped__(*args, **kwargs)
        tensors: list[torch.Tensor] = []
        try:
            output = self._run_program(self._kind(kind_of((args, kwargs), tensors)), args, kwargs, tensors)
        except IdOutOfRange as error:
            raise IndexError(str(error)) from None
        except Exception as error:  # the module's own code has the right result, or the right error
            reason, failed = reason_for(error), error.kind if isinstance(error, FailedCapture) else None
        else:
            self._context.report.program_calls += 1
            return output
        outside = _is_inside_eager.set(True)
        try:
            output = self.__wrapped__(*args, **kwargs)
        finally:
            _is_inside_eager.reset(outside)
        if failed:  # only now, since bad input says nothing of its kind
            failed.failures, failed.reason = failed.failures + 1, reason
        self._context.report.eager_calls[self._name, reason] += 1
        return output

    def _kind(self, key: Hashable) -> Kind:
        if is_any_autocast_enabled() or is_transformed():
            raise Uncapturable("it runs under autocast or a transform")
        if self._state is None or self._hooks_seen != hooks_ever_added() or not self._state.is_unchanged():
            with capturing:
                self._look_again()
        if self._has_hooks and _is_inside_eager.get():  # they may collect outputs for the module around this one
            raise Uncapturable("a module inside it has a hook")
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
            if self._resets > _MOST_PROGRAMS:
                raise Uncapturable("its attributes keep changing")
            if self._state is not None:
                self._context.shared.clear()  # it may derive from a buffer that has changed
            self._kinds, self._state = {}, State(self._module)
        self._hooks_seen, self._has_hooks = seen, bool(hooks)

    def _run_program(self, kind: Kind, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        # A module around this one may mix the padding into its real outputs.
        runners, wants_zeros = kind.runners, padding_is_discarded.get() and not _is_inside_eager.get()
        for runner in runners:
            try:
                return runner(tensors, wants_zeros)
            except Misfit:
                continue
        if len(runners) >= _MOST_PROGRAMS or kind.failures >= _MOST_FAILURES:
            raise Uncapturable(kind.reason)
        with capturing:
            if kind.runners is runners:  # or else another thread has captured meanwhile
                try:
                    kind.runners = [*runners, self._capture(args, kwargs, tensors)]
                    return kind.runners[-1](tensors, wants_zeros)
                except IdOutOfRange:
                    raise
                except Exception as error:
                    raise FailedCapture(kind, error) from error
        return self._run_program(kind, args, kwargs, tensors)

    def _capture(self, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Runner:
        if not tensors:
            raise Uncapturable("it is called with no tensor")
        captured = capture(self._module, self.__wrapped__, args, kwargs, tensors)
        with no_collection(), torch.inference_mode():
            if self._context.widens:
                widen(captured.graph)
            program = Program(captured, tensors, self._context.shared)
        self._context.report.programs.append(Captured(self._name, program.kernel_count(), dict(program.torch_calls())))
        return Runner(program, self._context.arena)
