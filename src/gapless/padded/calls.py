"""Runs a torch function on padded tensors: by its rule if that suffices, and otherwise with all their values.

Inside a packed call, those can't be had, and the call stops. For its outputs, they are computed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..kernels.batched_gradients import is_batched
from ..ragged.dispatch import Op, getters, name_of, named
from ..ragged.trees import leaves, mapped
from ..torch_private import backward_pass_id, storage_id
from .aliases import (
    View,
    gives_view,
    note_completed,
    note_strides,
    note_view,
    plain_view,
    root_of,
    value_of,
    with_strides,
)
from .recipe import Modes, Need, Recipe
from .rules.index import is_basic
from .strides import stock_strides
from .table import MAYBE_VIEWS, MOVES, REDUCTIONS, VIEWS, apply
from .tensor import PaddedTensor, wrap
from .tokens import Tokens
from .values import Dense, Packed, Value, data_of, harmless, settled, spanning

_NESTED = (list, tuple, slice)
_CONSTANTS = {int, type(None), type(...)}
_DETACHING = frozenset([*named("detach"), *getters("data")])
_GETITEM = torch.Tensor.__getitem__


def compute(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For an op that writes to none of its operands."""
    if backward_pass_id() != -1 and is_batched([x for x in leaves((args, kwargs)) if type(x) is torch.Tensor]):
        return op(*mapped(any_padding, args), **mapped(any_padding, kwargs))  # rules read values, which vmap forbids
    values: list[Value] = []
    given = [_unwrapped(values, x) for x in args]
    named = {name: _unwrapped(values, x) for name, x in kwargs.items()} if kwargs else kwargs
    for value in values:
        if value.tokens is not None:
            return _inside(value.tokens, op, args, kwargs, apply(op, given, named, values), given[0])
    try:
        result = apply(op, given, named, values)
    except (RuntimeError, ValueError, TypeError, IndexError):  # the op itself has the right result, or the right error
        result = NotImplemented
    if result is NotImplemented or (op in REDUCTIONS and any(map(_lost_its_positions, leaves(result)))):
        result = op(*mapped(whole, args), **mapped(whole, kwargs))
    return _outside(op, args, kwargs, result)


def _unwrapped(values: list[Value], x: Any) -> Any:
    """An argument with values in place of its padded tensors. They are also added to the list."""
    if type(x) is PaddedTensor:
        values.append(value_of(x))
        return values[-1]
    if isinstance(x, _NESTED) and type(x) is not torch.Size and not _CONSTANTS.issuperset(map(type, leaves(x))):
        return mapped(functools.partial(_unwrapped, values), x)
    return x


def whole(x: Any) -> Any:
    """All the data of a padded tensor, which the caller must not write to; anything else as it is."""
    if type(x) is not PaddedTensor:
        return x
    value = settled(value_of(x))
    if value.is_known:
        return value.data
    if value.tokens is not None:
        value.tokens.stop("an op reads the padding")
    assert x._recipe is not None
    x._first, x._value = value, Dense(x._recipe.complete(value))
    note_completed(x)
    whole(root_of(x))  # so that a view's known cells are always known in its root
    return x._value.data


def _lost_its_positions(x: Any) -> bool:
    """As a mean over the tokens has. Nobody masks that, so it is computed now, before the weights can change."""
    return isinstance(x, Dense) and x.unknown is not None and len(spanning(range(x.dim()), x.unknown.shape)) < 2


def _each(change: Callable[[Any, Any], Any], result: Any) -> Any:
    """`change(part, index)` for each tensor or value in an op's result. The index is None if there is just one."""
    if isinstance(result, Value | torch.Tensor):
        return change(result, None)
    if isinstance(result, list | tuple) and any(isinstance(part, Value | torch.Tensor) for part in result):
        parts = [change(x, n) if isinstance(x, Value | torch.Tensor) else x for n, x in enumerate(result)]
        return type(result)(parts)
    return result


def _is_view(op: Op, args: Sequence[Any]) -> bool:
    return op in VIEWS or (op is _GETITEM and is_basic(args[1]))


def _view(op: Op, args: Sequence[Any], kwargs: dict[str, Any], index: int | None) -> View:
    rest = args[1:]
    return lambda x: op(x, *rest, **kwargs) if index is None else op(x, *rest, **kwargs)[index]


def _shares_memory(result: Any, operand: Any) -> bool:
    """For the result of an op that has no rule, and ran on known data."""
    if not (isinstance(result, torch.Tensor) and isinstance(operand, Dense)) or result.layout != torch.strided:
        return False
    return storage_id(result) == storage_id(operand.data)


def _inside(tokens: Tokens, op: Op, args: Sequence[Any], kwargs: dict[str, Any], result: Any, first: Any) -> Any:
    if result is NotImplemented:
        if backward_pass_id() == -1:
            tokens.stop(f"{name_of(op).strip('_')} reads the padding")
        return op(*mapped(any_padding, args), **mapped(any_padding, kwargs))
    base = args[0] if type(args[0]) is PaddedTensor else None

    def wrapped(part: Any, index: int | None) -> Any:
        if part is first or (isinstance(first, Dense) and part is first.data):
            return args[0]
        is_view = base is not None and _is_view(op, args)
        may_be_view = base is not None and (is_view or op in MAYBE_VIEWS or _shares_memory(part, first))
        value = part if isinstance(part, Value) else Dense(part)
        if value.is_known and not value.dtype.is_floating_point and not may_be_view:
            return value.data.contiguous()  # a mask or an index
        value.tokens = tokens
        x = wrap(value)
        if base is not None and may_be_view:
            note_view(x, base, _view(op, args, kwargs, index) if is_view else None, op in _DETACHING)
        return x

    return _each(wrapped, result)


def any_padding(x: Any) -> Any:
    """For a backward formula, where the padding's gradient is zero whatever its values are."""
    if type(x) is not PaddedTensor:
        return x
    value = settled(value_of(x))
    return whole(x) if value.tokens is None else harmless(value)


def _outside(op: Op, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    base = args[0] if args and type(args[0]) is PaddedTensor else None
    first = None if base is None else base._value

    def wrapped(part: Any, index: int | None) -> Any:
        if part is first or (isinstance(first, Dense) and part is first.data):
            return base
        view = _view(op, args, kwargs, index)
        if base is None:
            is_view = False
        elif op in MAYBE_VIEWS:
            is_view = gives_view(base, view)
        else:
            is_view = _is_view(op, args) or _shares_memory(part, first)
        strides = None if is_view else stock_strides(op, args, kwargs, index)
        if isinstance(part, torch.Tensor) or part.is_known:
            if base is not None and is_view:
                return plain_view(base, view)
            data = data_of(part)
            if op in MAYBE_VIEWS:
                data = data.clone(memory_format=torch.contiguous_format)
            return data if part is data and strides is None else with_strides(data, strides)
        x = wrap(part, _recipe(op, args, kwargs, index, part))
        if base is not None and is_view:
            note_view(x, base, view, op in _DETACHING)
        else:
            note_strides(x, strides)
        return x

    return _each(wrapped, result)


def _recipe(op: Op, args: Sequence[Any], kwargs: dict[str, Any], index: int | None, result: Packed | Dense) -> Recipe:
    """It holds copies of the plain operands, which may be written to before it is followed."""
    needs: list[Need] = []

    def kept(x: Any) -> Any:
        if type(x) is not PaddedTensor:
            return x.clone() if isinstance(x, torch.Tensor) else x
        value: Any = x._value
        if value.is_known:
            return value.data
        assert x._recipe is not None
        needs.append(Need(x._recipe, None if op in MOVES and x is args[0] else value))
        return _Operand(len(needs) - 1)

    template = mapped(kept, (tuple(args), kwargs))
    return Recipe(functools.partial(_run_again, op, template, index), needs, Modes.now(result.data.device))


class _Operand:
    def __init__(self, number: int) -> None:
        self.number = number


def _run_again(op: Op, template: Any, index: int | None, *operands: torch.Tensor) -> torch.Tensor:
    args, kwargs = mapped(lambda x: operands[x.number].contiguous() if isinstance(x, _Operand) else x, template)
    result = op(*args, **kwargs)
    return result if index is None else result[index]
