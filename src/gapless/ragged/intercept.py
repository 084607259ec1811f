"""The parts of torch that never call `__torch_function__`. Left alone, they would see a batch's packed values."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..function_apply import route_through_python
from ..torch_private import (
    describe_saved_as_plain,
    intercept_constructors,
    intercept_copying,
    intercept_functions,
    intercept_scripts,
    intercept_transforms,
)
from .dispatch import mixes_items
from .entry import OURS, enter
from .functions import apply_function, note_saved
from .numbers import NUMBERS
from .stand_ins import StandIn
from .tensor import RaggedTensor, mark, stored
from .trees import leaves


def _enter(wrap: Callable[..., Any], x: Any, *args: Any) -> Any:
    return mark(wrap(x, *args), x._form) if isinstance(x, RaggedTensor) else wrap(x, *args)


def _leave(unwrap: Callable[..., Any], x: Any, *args: Any) -> Any:
    return mark(stored(unwrap(x, *args)), x._form) if isinstance(x, RaggedTensor) else unwrap(x, *args)


def _refuse(wrap: Callable[..., Any], x: Any, *args: Any) -> Any:
    if isinstance(x, RaggedTensor):
        raise mixes_items("torch.func.vmap", "can't map over a ragged batch or return one, nor can jacrev and jacfwd")
    return wrap(x, *args)


def _script(call: Callable[..., Any], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not any(type(leaf) in OURS or type(leaf) in NUMBERS for leaf in leaves((args, kwargs))):
        return call(function, *args, **kwargs)

    def script(*args: Any, **kwargs: Any) -> Any:
        return call(function, *args, **kwargs)

    return enter(script, args, kwargs)


def _copy(
    name: str, x: torch.Tensor, dtype: torch.dtype | None = None, device: Any = None, **options: Any
) -> torch.Tensor:
    """`torch.tensor(x)` and its kin."""
    copies = name == "tensor"
    x = (x.detach() if copies else x).to(device, dtype, copy=copies or bool(options.get("copy")))
    return x.requires_grad_() if options.get("requires_grad") else x


def _refuse_to_construct() -> None:
    raise TypeError("torch.Tensor(x) would drop the lengths of a ragged batch. Use x itself, or x.float().")


def _is_batched_or_recorded(x: object) -> bool:
    return isinstance(x, torch.Tensor) and type(x).__module__.startswith(("gapless.ragged.", "gapless.autobatch."))


@functools.cache
def intercept() -> None:
    """Runs when the first ragged batch is made, so that importing gapless changes nothing in torch."""
    intercept_transforms(_enter, _leave, _refuse)
    route_through_python(_is_batched_or_recorded)
    intercept_functions(apply_function, note_saved)
    intercept_scripts(_script)
    intercept_copying(tuple(OURS), _copy)
    intercept_constructors((RaggedTensor, StandIn), _refuse_to_construct)
    describe_saved_as_plain()
