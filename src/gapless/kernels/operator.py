"""Connects a kernel to autograd and `torch.library`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from ..torch_private import (
    PLAIN,
    Function,
    as_plain_tensors,
    is_observed,
    needed_gradients,
    never_compiled,
    overrides_ops,
)
from .batched_gradients import is_batched, row_by_row
from .devices import rehearsal

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_library = torch.library.Library("gapless", "DEF")


def require_alike(name: str, **tensors: torch.Tensor) -> None:
    """Raises unless the tensors share one device and one floating dtype."""
    kinds = {(tensor.dtype, tensor.device) for tensor in tensors.values()}
    if len(kinds) > 1 or kinds.pop()[0] not in FLOATS:
        found = ", ".join(f"{key} is {t.dtype} on {t.device}" for key, t in tensors.items())
        raise TypeError(f"{name} needs one floating dtype and one device, but {found}. Convert with .to().")


class _Unpacked:
    """An autograd context whose saved tensors are read at once. Under checkpointing that runs the user's code again,
    which must happen while subclasses still have their rules."""

    def __init__(self, ctx: Any) -> None:
        self._ctx, self.saved_tensors = ctx, ctx.saved_tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


def _as_plain(backward: Callable[..., Any], ctx: Any, *grads: Any) -> Any:
    """Runs `backward` on gradients that a kernel can read. They may come batched, or from user code as any subclass."""
    if is_batched(grads):
        return row_by_row(functools.partial(_as_plain, backward), ctx, grads)
    ctx = _Unpacked(ctx)
    with as_plain_tensors():
        for grad in grads:
            if grad is not None and type(grad) not in PLAIN and not is_observed():
                return backward(ctx, *(g if g is None or type(g) in PLAIN else g.view_as(g) for g in grads))
        return backward(ctx, *grads)


def _is_tracked(arguments: Sequence[Any]) -> bool | None:
    """Whether autograd must record a call; None if a tensor needs the dispatcher."""
    tracked = False
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            if type(argument) not in PLAIN or argument.is_neg() or argument.is_meta:
                return None
            tracked = tracked or argument.requires_grad
    return tracked and torch.is_grad_enabled()


class Operator:
    """`torch.ops.gapless.<name>`. Eager calls skip the dispatcher, which would cost more than a small kernel.

    `run` is public through `torch.ops`, so it is where arguments are checked. Arguments are positional.
    """

    _ends_in_list = False

    def __init__(self, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
        self._name, self._run = _library.define(schema), run
        self._function: Any = None
        for backend in ("CPU", "CUDA"):
            _library.impl(self._name, run, backend)
        torch.library.register_fake(f"gapless::{self._name}", fake, lib=_library)
        self._registered = getattr(torch.ops.gapless, self._name).default

    def differentiate(self, save: Callable[..., None], backward: Callable[..., Any]) -> None:
        """Takes `save(ctx, inputs, output)` and `backward(ctx, *grads)`, as `register_autograd` does."""

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self._run(*inputs)
            save(ctx, inputs, output)
            return output

        @never_compiled
        def plain_backward(ctx: Any, *grads: torch.Tensor) -> Any:
            return _as_plain(backward, ctx, *grads)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(plain_backward)}
        self._function = type(f"gapless_{self._name}", (torch.autograd.Function,), methods)
        torch.library.register_autograd(self._registered, plain_backward, setup_context=save, lib=_library)

    def refuse_gradient(self, message: str) -> None:
        def backward(ctx: Any, *grads: torch.Tensor) -> None:
            raise NotImplementedError(message)

        self.differentiate(lambda ctx, inputs, output: None, backward)

    def __call__(self, *arguments: Any) -> Any:
        flat = (*arguments[:-1], *arguments[-1]) if self._ends_in_list else arguments
        tracked = None if torch.compiler.is_compiling() or is_observed() else _is_tracked(flat)
        if tracked is None:
            return self._registered(*arguments)
        return self._function.apply(*flat) if tracked and self._function else self._run(*arguments)


class ListOperator(Operator):
    """An operator whose last argument and result are lists of tensors. Only that argument has gradients.

    `backward(ctx, grads, wanted)` returns those. A grad is None for a result that was not used.
    """

    _ends_in_list = True

    def __init__(
        self,
        schema: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        save: Callable[..., None],
        backward: Callable[[Any, Sequence[Any], Sequence[bool]], list[Any]],
    ) -> None:
        super().__init__(schema, run, fake)
        fixed = schema.count(",")

        def forward(ctx: Any, *flat: Any) -> Any:
            inputs = (*flat[:fixed], list(flat[fixed:]))
            output = run(*inputs)
            ctx.set_materialize_grads(False)
            save(ctx, inputs, output)
            return tuple(output)

        @never_compiled
        def eager_backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            wanted = needed_gradients(ctx, len(ctx.needs_input_grad) - fixed)
            return *[None] * fixed, *_as_plain(lambda ctx, *grads: backward(ctx, grads, wanted), ctx, *grads)

        @never_compiled
        def traced_backward(ctx: Any, grads: list[Any]) -> tuple[Any, ...]:
            wanted = ctx.needs_input_grad[fixed]
            return *[None] * fixed, list(_as_plain(lambda ctx, *grads: backward(ctx, grads, wanted), ctx, *grads))

        methods = {"forward": staticmethod(forward), "backward": staticmethod(eager_backward)}
        self._function = type(f"gapless_{self._name}", (torch.autograd.Function,), methods)
        torch.library.register_autograd(self._registered, traced_backward, setup_context=save, lib=_library)


PER_TOKEN: list[Callable[..., Any]] = []
PER_TOKEN_OF_ALL: list[Callable[..., Any]] = []


def per_token(function: Function) -> Function:
    """Tags a function that maps the last dim of its first argument, for each token alone.

    It hands a tensor subclass to that class's `__torch_function__`, where `ragged` has a rule for all that is tagged.
    """

    @functools.wraps(function)
    def call(x: Any, *args: Any) -> Any:
        if type(x) not in PLAIN and overrides_ops(x):
            return x.__torch_function__(call, (type(x),), (x, *args), {})
        return function(x, *args)

    PER_TOKEN.append(call)
    return cast(Function, call)


def per_token_of_all(function: Function) -> Function:
    """The same for a function whose positional arguments are all tensors, with leading dims that broadcast."""

    @functools.wraps(function)
    def call(*tensors: Any, **options: Any) -> Any:
        for x in tensors:
            if type(x) not in PLAIN and overrides_ops(x):
                return x.__torch_function__(call, (type(x),), tensors, options)
        return function(*tensors, **options)

    PER_TOKEN_OF_ALL.append(call)
    return cast(Function, call)


def cast_as_autocast(*tensors: Any) -> tuple[Any, ...]:
    """The operands of a product in the dtype that autocast, if it is on, runs products in. None stays None."""
    device = (rehearsal.device or tensors[0].device).type
    is_available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)  # torch 2.11 can't trace that
    if not is_available or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        x.to(dtype) if x is not None and x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors
    )
