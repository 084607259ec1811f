"""Finds another package's modules without importing it, and gives them another `forward`."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ..torch_private import REPLICATE


def instances(model: nn.Module, module: str, name: str) -> Iterator[Any]:
    """The parts of a model that are of a class in another package. It can hold one only if that has been imported."""
    kind = getattr(sys.modules.get(module), name, ())
    return iter([part for part in model.modules() if isinstance(part, kind)])


def has_stock_forward(module: nn.Module, owner: str) -> bool:
    """Whether a call runs the `forward` of the class named `owner`: no subclass and no patch has replaced it."""
    return type(module).forward.__qualname__ == f"{owner}.forward" and "forward" not in vars(module)


def patch(module: nn.Module, function: Callable[..., Any]) -> None:
    """`function(module, ...)` becomes its `forward`. A saved model names that function."""
    set_forward(module, functools.partial(function, module))


def set_forward(module: nn.Module, forward: Any) -> None:
    """`forward` is a `partial` whose argument is the module, or has a method `for_replica(replica)`."""
    module.forward = forward
    vars(module)[REPLICATE] = functools.partial(replicate, module)


def remove_forward(module: nn.Module) -> None:
    del module.forward
    vars(module).pop(REPLICATE, None)


def replicate(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies a module's attributes, so a replica's `forward` would call the original."""
    replica = getattr(type(module), REPLICATE)(module)
    forward = module.forward
    if isinstance(forward, functools.partial) and forward.args == (module,):
        patch(replica, forward.func)
    elif hasattr(type(forward), "for_replica"):
        set_forward(replica, forward.for_replica(replica))  # type: ignore[attr-defined]
    return replica


def unpatch(model: nn.Module, function: Callable[..., Any]) -> list[Any]:
    """Gives their own `forward` back to the modules that have this function for one, and returns those."""
    found = [module for module in model.modules() if is_patched(module, function)]
    for module in found:
        remove_forward(module)
    return found


def is_patched(module: nn.Module, function: Callable[..., Any]) -> bool:
    return getattr(vars(module).get("forward"), "func", None) is function
