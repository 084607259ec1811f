"""Lets `torch.ones(T, T)` work although `T` has a `__torch_function__`.

`T = x.size(1)` needs that hook to mean each item's own length in `x.sum(1) / T`. But torch's argument
parser takes any first argument with the hook for the whole of a size list, and then rejects the second.
The parser tells the hook nothing, so the hook hides when the calling bytecode names such a function.
Where the name can't be seen, the hook stays: the call then fails loudly, and `torch.ones((T, T))` works.
"""

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from ..torch_private import abandon_compilation, never_compiled

_TAKE_SIZES = frozenset(
    ("ones", "zeros", "empty", "rand", "randn", "expand", "new_ones", "new_zeros", "new_empty", "resize_")
)


class HiddenFromFactories:
    """A descriptor for `__torch_function__`. It shows in every call of a function named in `keep`."""

    def __init__(self, hook: Callable[..., Any], keep: frozenset[str]) -> None:
        self._hook, self._names = hook, keep | _TAKE_SIZES

    @never_compiled
    def __get__(self, instance: object, owner: type) -> Any:
        abandon_compilation()  # the compiler would take the size for a plain int
        frame = sys._getframe(1)
        if instance is not None and _callee(frame.f_code, frame.f_lasti, self._names) in _TAKE_SIZES:
            raise AttributeError("__torch_function__")
        return self._hook.__get__(owner)


@functools.lru_cache(maxsize=1024)
def _callee(code: CodeType, offset: int, names: frozenset[str]) -> str | None:
    """Of `names`, the last that was loaded by the call expression now running, not by its arguments."""
    if _TAKE_SIZES.isdisjoint((*code.co_names, *code.co_varnames, *code.co_freevars)):
        return None
    *earlier, call = (step for step in dis.get_instructions(code) if step.offset <= offset)
    if "CALL" not in call.opname or _has_one_positional(code, earlier, call):
        return None

    def start(step: dis.Instruction) -> object:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    loaded = (step.argval for step in reversed(earlier) if "LOAD" in step.opname and start(step) == start(call))
    return next((name for name in loaded if isinstance(name, str) and name in names), None)


def _has_one_positional(code: CodeType, earlier: list[dis.Instruction], call: dis.Instruction) -> bool:
    """Such a call parses with the hook in place, which `torch.ones(x.shape)` needs."""
    if call.opname == "CALL_FUNCTION_EX":
        return False
    before = next(step for step in reversed(earlier) if step.opname not in ("PRECALL", "EXTENDED_ARG"))
    has_names = before.opname == "KW_NAMES" or call.opname == "CALL_KW"
    return call.arg == 1 + (len(code.co_consts[before.arg or 0]) if has_names else 0)
