"""Rules that other packages register."""

from collections.abc import Callable
from typing import Any, TypeVar

from .dispatch import ELEMENTWISE, RULES, Op, name_of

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
                RULES[spelling] = function
                ELEMENTWISE.discard(spelling)
        return function

    return register
