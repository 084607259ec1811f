"""Takes a call's arguments apart, and builds new outputs like the captured ones."""

from __future__ import annotations

import copy
import enum
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import nn

from ..ragged import RaggedTensor
from ..torch_private import PLAIN
from .graph import Uncapturable
from .sizes import SYMBOLIC

Build = Callable[[Sequence[Any]], Any]
_SIMPLE = (type(None), bool, int, str, bytes, type(...), torch.dtype, torch.device)
_SHARED = (*_SIMPLE, float, complex, enum.Enum, type, types.FunctionType, types.BuiltinFunctionType, nn.Module)


def kind_of(x: Any, tensors: list[torch.Tensor]) -> Hashable:
    """All of an argument but its tensors' sizes and values. Those tensors are added to the list."""
    kind: Any = type(x)
    if kind in PLAIN or kind is RaggedTensor:
        if not x.is_cpu or x.layout is not torch.strided or x.is_nested:
            raise Uncapturable("an input is not a strided tensor on the CPU")
        if kind is RaggedTensor and (x._form.layout.batch < 2 or x._form.layout.counts.min() < 2):
            raise Uncapturable("a ragged batch has under two items, or an item under two positions")
        for number, other in enumerate(tensors):
            if other is x:  # as `query is key` may ask
                return number
        tensors.append(x)
        return x.dtype, x._form.dims if kind is RaggedTensor else x.dim()
    if kind in _SIMPLE or isinstance(x, enum.Enum):
        return kind, x
    if kind is float:
        return kind, x.hex()
    if kind is dict:
        return kind, tuple([(name, kind_of(value, tensors)) for name, value in x.items()])
    if kind in (tuple, list, torch.Size):
        return kind, tuple([kind_of(value, tensors) for value in x])
    raise Uncapturable(f"it is called with a {kind.__name__}")


def with_tensors(x: Any, tensors: dict[int, torch.Tensor]) -> Any:
    """A copy of arguments that `kind_of` takes, with other tensors, found by the old ones' ids."""
    if type(x) is dict:
        return {name: with_tensors(value, tensors) for name, value in x.items()}
    if type(x) in (tuple, list):
        return type(x)(with_tensors(value, tensors) for value in x)
    return tensors.get(id(x), x)


def identities(x: Any) -> Any:
    """It changes if something is put into a container, or taken out."""
    if type(x) in (dict, tuple, list):
        return [(key, identities(value)) for key, value in (x.items() if type(x) is dict else enumerate(x))]
    return id(x)


def builder_of(x: Any, leaves: list[Any], within: tuple[int, ...] = ()) -> Build:
    """A function that makes an output like this one from new leaves. Its tensors and traced numbers join the list."""
    if isinstance(x, (torch.Tensor, *SYMBOLIC)):
        number = next((n for n, leaf in enumerate(leaves) if leaf is x), len(leaves))
        leaves[number : number + 1] = [x]
        return lambda new: new[number]
    if isinstance(x, _SHARED):
        return lambda new: x
    if id(x) in within:
        raise Uncapturable("its output contains itself")
    kind: Any = type(x)

    def builders(values: Any) -> list[Build]:
        return [builder_of(value, leaves, (*within, id(x))) for value in values]

    if kind in (tuple, list, torch.Size) or (isinstance(x, tuple) and not hasattr(x, "__dict__")):
        parts, make = builders(x), getattr(kind, "_make", kind)
        return lambda new: make([build(new) for build in parts])
    if kind in (set, frozenset) and all(isinstance(value, _SHARED) for value in x):
        return lambda new: copy.copy(x)
    if kind is defaultdict:
        values, factory = dict(zip(x, builders(x.values()), strict=True)), x.default_factory
        return lambda new: defaultdict(factory, {key: build(new) for key, build in values.items()})
    base: Any = next((base for base in (OrderedDict, dict, object) if isinstance(x, base)), object)
    if kind is not dict and not (hasattr(x, "__dict__") and _has_no_other_state(kind)):
        raise Uncapturable(f"it returns a {kind.__name__}")
    items = dict(zip(x, builders(base.values(x)), strict=True)) if base is not object else {}
    attributes = {} if kind is dict else dict(zip(vars(x), builders(vars(x).values()), strict=True))

    def build_object(new: Sequence[Any]) -> Any:
        made = kind.__new__(kind)
        for key, build in items.items():
            base.__setitem__(made, key, build(new))
        for name, build in attributes.items():
            vars(made)[name] = build(new)
        return made

    return build_object


def _has_no_other_state(kind: Any) -> bool:
    """Than its items, if it is a dict, and its `__dict__`."""
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return not has_slots and kind.__new__ in (dict.__new__, object.__new__)
