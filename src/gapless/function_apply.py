"""From torch 2.14, `autograd.Function.apply` is C code that calls no hook. This puts a Python method before it.

A name such as `gelu = Gelu.apply` that was made earlier still holds the C code, and so is bound again.
"""

import functools
import gc
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from .torch_private import never_compiled


class _Calls(threading.local):
    depth = 0  # of calls that came through `_apply`


_calls = _Calls()


def route_through_python(needs_hook: Callable[[object], bool]) -> None:
    """Each `apply` then looks up its base class's. One that can't raises for an argument that `needs_hook`."""
    function: Any = torch.autograd.Function
    if isinstance(vars(function)["apply"], classmethod):
        return
    function.apply = classmethod(_apply)
    _bind_again()
    for kind in {x.__self__ for x in gc.get_objects() if _is_old_apply(x)}:
        kind.forward = staticmethod(_guarded(kind, needs_hook))


@never_compiled
def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    _calls.depth += 1
    try:
        return super(torch.autograd.Function, cls).apply(*args, **kwargs)
    finally:
        _calls.depth -= 1


def _is_old_apply(x: Any) -> bool:
    if type(x) is not types.BuiltinMethodType or x.__name__ != "apply":
        return False
    return isinstance(x.__self__, type) and issubclass(x.__self__, torch.autograd.Function)


def _bind_again() -> None:
    """The globals of Python modules, and the attributes of classes and of torch's modules."""
    for owner in gc.get_objects():
        if issubclass(type(owner), types.ModuleType | type | torch.nn.Module):
            for name, x in list(vars(owner).items()):
                if _is_old_apply(x):
                    setattr(owner, name, x.__self__.apply)


def _guarded(kind: Any, needs_hook: Callable[[object], bool]) -> Callable[..., Any]:
    """For a function whose old `apply` is held somewhere else, such as in a closure."""
    stock = kind.forward

    @functools.wraps(stock)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not _calls.depth and any(map(needs_hook, (*args, *kwargs.values()))):
            raise RuntimeError(
                f"{kind.__name__}.apply was kept in a variable before the first ragged batch or gapless.map, and torch "
                f"hides that call from gapless. Write {kind.__name__}.apply(...) where it is called."
            )
        return stock(*args, **kwargs)

    return forward
