"""A captured call's sizes: ints, or sympy expressions in the sizes of its inputs."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch

from ..torch_private import expression_of, python_source

Size: TypeAlias = Any
Values: TypeAlias = dict[str, int]  # of the symbols, by name
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def settled(number: Any) -> Any:
    """What a traced number stands for once the capture has ended. Anything else stays as it is."""
    if not isinstance(number, SYMBOLIC):
        return number
    expression = expression_of(number)
    if expression.free_symbols:
        return expression
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(number)](expression)


def is_symbolic(x: Any) -> bool:
    return hasattr(type(x), "free_symbols")


def symbols_of(sizes: Iterable[Any]) -> frozenset[str]:
    return frozenset(symbol.name for size in sizes if is_symbolic(size) for symbol in size.free_symbols)


def are_equal(a: Size, b: Size) -> bool:
    """Whether they are known to be, for any inputs."""
    return a == b or ((is_symbolic(a) or is_symbolic(b)) and (a - b).expand() == 0)


def value_of(size: Size, values: Values) -> Any:
    return size if type(size) is int or not is_symbolic(size) else _function(size)(values)


@functools.lru_cache(maxsize=4096)
def _function(size: Size) -> Callable[[Values], Any]:
    code, names = compile(python_source(size), "a size", "eval"), {"math": math, "torch": torch}
    return lambda values: eval(code, names, values)
