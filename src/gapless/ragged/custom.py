"""Rules that other packages register."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from .dispatch import ELEMENTWISE, RULES, Op, name_of
from .numbers import for_the_program
from .trees import mapped
from .watch import as_the_program

Function = TypeVar("Function", bound=Callable[..., Any])


def register_rule(*ops: Op) -> Callable[[Function], Function]:
    """A decorator that says how ops run on a ragged batch. It replaces any rule that they had.

    The rule is called as `rule(op, *args, **kwargs)` when an argument is ragged. It must give what the op gives each
    item alone, or return `NotImplemented` to have it run item by item.

    Args:
        ops: functions of `torch`, methods of `torch.Tensor`, operators from `torch.ops`, or any other function that
            follows the `__torch_function__` protocol.
    """
    if not ops or not all(map(callable, ops)):
        raise TypeError(f"register_rule takes the ops themselves, such as torch.cummax, not {ops!r}.")

    def register(function: Function) -> Function:
        if not callable(function):
            raise TypeError(f"the rule for {name_of(ops[0])} must be a function, not a {type(function).__name__}.")
        for op in ops:
            for spelling in (op, *(getattr(op, name) for name in getattr(op, "overloads", list)())):
                RULES[spelling] = functools.partial(_as_the_program, function)
                ELEMENTWISE.discard(spelling)
        return function

    return register


def _as_the_program(function: Callable[..., Any], op: Op, *args: Any, **kwargs: Any) -> Any:
    with as_the_program():
        return function(op, *mapped(for_the_program, args), **mapped(for_the_program, kwargs))
