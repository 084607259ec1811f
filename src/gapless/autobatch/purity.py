"""Reads bytecode to tell whether a module's Python may be skipped, and whether a function keeps state."""

import dis
import functools
import math
import types
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from ..torch_private import has_hooks, own_parameters, tables_of

_EFFECTS = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME", "YIELD_VALUE"}
_LOOPS = {"FOR_ITER", "JUMP_BACKWARD"}  # a loop's calls batch with each other, so they must stay apart
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_BUILTINS = {"len", "int", "float", "bool", "min", "max", "abs", "sum", "tuple", "isinstance", "super", "slice"}
_BUILTINS |= {"ValueError", "TypeError", "RuntimeError", "AssertionError", "NotImplementedError"}
_LIBRARIES = (torch, nn.functional, math)
_HAVE_EFFECTS = {"manual_seed", "seed", "save", "load", "backward", "functional_call"}  # among torch's functions


class Guard(NamedTuple):
    """A global or an attribute of a class that must keep its value."""

    names: Mapping[str, Any]
    name: str
    value: Any


class Guards:
    """What a module's calls depend on, and that may change with no `setattr` on a module, as in `functional_call`."""

    def __init__(self, parts: list[nn.Module], names: list[Guard]) -> None:
        self._names = list({(id(guard.names), guard.name): guard for guard in names}.values())
        tables = [table for part in parts for table in (own_parameters(part), *tables_of(part)[1:])]
        self._empty = [table for table in tables if not table]  # most are, and these are quicker to check
        self._tables = [table.values() for table in tables if table]
        self._members = list(chain.from_iterable(self._tables))  # kept alive, so that their ids stay theirs
        self._ids = list(map(id, self._members))
        self.values = [guard.value for guard in self._names]

    def hold(self) -> bool:
        for names, name, value in self._names:
            if names.get(name) is not value:
                return False
        return not any(self._empty) and list(map(id, chain.from_iterable(self._tables))) == self._ids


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


def keeps_state(function: object) -> bool:
    """Whether it assigns to a global or an enclosing variable."""
    return isinstance(code := getattr(function, "__code__", None), types.CodeType) and _read(code).keeps_state


def guards_if_pure(module: nn.Module) -> Guards | None:
    """None unless a call does nothing but torch ops, which its operands' shapes and the module's attributes decide."""
    parts, guards, seen = list(module.modules()), list[Guard](), set[Any]()
    classes = [vars(kind) for kind in {kind for part in parts for kind in type(part).__mro__} - {nn.Module}]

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
        code, enclosing = _read(function.__code__), set(function.__code__.co_freevars) - {"__class__"}
        if not code.is_plain or enclosing or (code.attributes | code.globals) & _HAVE_EFFECTS:
            return False
        for name in code.globals:
            if name in function.__globals__:
                guards.append(Guard(function.__globals__, name, function.__globals__[name]))
                if not is_pure(function.__globals__[name]):
                    return False
            elif name not in _BUILTINS:
                return False
        inherited = [Guard(names, name, names[name]) for names in classes for name in code.attributes if name in names]
        guards.extend(inherited)
        reached = [value.fget if isinstance(value, property) else value for _, _, value in inherited]
        reached += [vars(part).get(name) for part in parts for name in code.attributes]
        return is_pure((*reached, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))

    held = [value for part in parts for value in vars(part).values() if callable(value)]  # such as an activation
    if any(map(has_hooks, parts)) or not is_pure((*(part.forward for part in parts), *held)):
        return None
    return Guards(parts, [guard for guard in guards if not isinstance(guard.value, types.ModuleType)])


def _is_trusted(function: object) -> bool:
    home = getattr(function, "__module__", None) or ""
    return home in ("torch", "math") or home.startswith(("torch.nn.", "torch._C", "torch.functional", "gapless."))
