"""Reads bytecode to tell whether a module's Python may be skipped, and whether a function keeps state."""

import builtins
import dis
import functools
import math
import types
from typing import Any, NamedTuple

import torch
from torch import nn

from ..torch_private import has_hooks

_EFFECTS = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME", "YIELD_VALUE"}
_LOOPS = {"FOR_ITER", "JUMP_BACKWARD"}  # a loop's calls batch with each other, so they must stay apart
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_BUILTINS = {"len", "int", "float", "bool", "min", "max", "abs", "sum", "tuple", "isinstance", "super", "slice"}
_BUILTINS |= {"ValueError", "TypeError", "RuntimeError", "AssertionError", "NotImplementedError"}
_LIBRARIES = (torch, nn.functional, math)
_DRAWS = {"manual_seed", "seed", "save", "load", "backward"}


class Guard(NamedTuple):
    """A global that must keep its value."""

    names: dict[str, Any]
    name: str
    value: Any


class _Code(NamedTuple):
    is_plain: bool  # no loop, and no assignment but to its own variables
    keeps_state: bool
    attributes: frozenset[str]
    globals: frozenset[str]


@functools.lru_cache(4096)
def _read(code: types.CodeType) -> _Code:
    found = list(dis.get_instructions(code))
    names = {instruction.opname for instruction in found}
    keeps = "STORE_GLOBAL" in names or any(i.opname == "STORE_DEREF" and i.argval in code.co_freevars for i in found)
    nests = any(isinstance(constant, types.CodeType) for constant in code.co_consts)
    loops = any(name.startswith(tuple(_LOOPS)) or "BACKWARD" in name for name in names)
    used = frozenset(i.argval for i in found if i.opname == "LOAD_GLOBAL")
    return _Code(not (keeps or nests or loops or names & _EFFECTS), keeps, frozenset(code.co_names) - used, used)


def keeps_state(function: Any) -> bool:
    """Whether it assigns to a global or an enclosing variable."""
    return isinstance(code := getattr(function, "__code__", None), types.CodeType) and _read(code).keeps_state


def guards_if_pure(module: nn.Module) -> list[Guard] | None:
    """None unless a call does nothing but torch ops, which its operands' shapes and the module's attributes decide."""
    parts, guards, seen = list(module.modules()), list[Guard](), set[Any]()

    def is_pure(value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(is_pure, value))
        if isinstance(value, (*_CONSTANTS, torch.Tensor)) or any(value is x for x in (*_LIBRARIES, *parts)):
            return True
        function = getattr(value, "__func__", value)
        if _is_trusted(function) and not isinstance(value, nn.Module):
            return callable(function) and not isinstance(function, type)
        if isinstance(value, types.MethodType) and not any(value.__self__ is part for part in parts):
            return False
        return isinstance(function, types.FunctionType) and (function in seen or is_pure_function(function))

    def is_pure_function(function: types.FunctionType) -> bool:
        seen.add(function)
        code, cells = (
            _read(function.__code__),
            dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)),
        )
        if not code.is_plain or cells.keys() - {"__class__"} or code.attributes & _DRAWS:
            return False
        for name in code.globals:
            if name in function.__globals__:
                guards.append(Guard(function.__globals__, name, function.__globals__[name]))
            if not (
                is_pure(guards[-1].value)
                if name in function.__globals__
                else name in _BUILTINS and hasattr(builtins, name)
            ):
                return False
        reached = [value for part in parts for name in code.attributes for value in _attributes(part, name)]
        return is_pure((*reached, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))

    held = [value for part in parts for value in vars(part).values() if callable(value)]  # such as an activation
    if any(map(has_hooks, parts)) or not is_pure((*(part.forward for part in parts), *held)):
        return None
    return [guard for guard in guards if not isinstance(guard.value, types.ModuleType)]


def _is_trusted(function: Any) -> bool:
    home = getattr(function, "__module__", None) or ""
    return home in ("torch", "math") or home.startswith(("torch.nn.", "torch._C", "torch.functional", "gapless."))


def _attributes(module: nn.Module, name: str) -> list[Any]:
    """What the name may mean on a module: also through `super()`. Parameters and submodules need no look."""
    found = [vars(kind)[name] for kind in type(module).__mro__ if name in vars(kind) and kind is not nn.Module]
    return [*(value.fget if isinstance(value, property) else value for value in found), *[vars(module).get(name)]]
