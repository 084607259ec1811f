"""Ops that treat each element alone. Some of them turn unknown cells into known ones."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ...kernels import tokenwise
from ...kernels.devices import Recent, on_gpu
from ...kernels.dropout import dropout
from ...ragged.dispatch import ELEMENTWISE, Op, getters, named
from ...ragged.trees import mapped
from ..rows import Rows
from ..table import MAYBE_VIEWS, ON_KNOWN, VIEWS, rule
from ..values import (
    Dense,
    Packed,
    Value,
    aligned,
    as_dense,
    at_rows,
    data_of,
    either,
    harmless,
    is_tracked,
    partly_known,
    unknown_of,
    unpacked,
)

Test = Callable[[torch.Tensor], torch.Tensor]
ADD, MULTIPLY = named("add __add__ __radd__"), named("mul multiply __mul__ __rmul__")
_AND = named("logical_and bitwise_and __and__ __rand__")
_ABSORBING = -9e8  # masks add -1e9 or less, beside which an activation is lost in fp32's rounding
_tested = Recent(8, "a mask beside the padding", "Call gapless.restore(model) first.")


@rule(*(ELEMENTWISE - set(getters("real imag data"))), F.sigmoid, F.tanh)
def pointwise(op: Op, *args: Any, **kwargs: Any) -> Any:
    operands = (*args, *kwargs.values())

    def run(given: list[Any]) -> Any:
        return op(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))

    if found := aligned(operands):
        like, given = found
        return mapped(like.with_data, run(given))
    unknown = either(*map(unknown_of, operands))
    tracked = torch.is_grad_enabled() and any(map(is_tracked, operands))
    result = run([harmless(x) if tracked else data_of(as_dense(x)) for x in operands])
    return mapped(lambda part: partly_known(part, unknown), result)


@rule(*MULTIPLY, *_AND)
def multiply(op: Op, a: Any, other: Any) -> Any:
    """Zero times an unknown is zero."""
    return _overriding(op, a, other, _is_zero)


@rule(*ADD)
def add(op: Op, a: Any, other: Any, **options: Any) -> Any:
    """A mask's very low number hides an unknown, but not its gradient: only `softmax`, inside a call, sees to that."""
    is_output = not any(isinstance(x, Value) and x.tokens for x in (a, other))
    if options or (is_output and torch.is_grad_enabled() and (is_tracked(a) or is_tracked(other))):
        return pointwise(op, a, other, **options)
    return _overriding(op, a, other, is_absorbing)


def _is_zero(x: torch.Tensor) -> torch.Tensor:
    return x == 0


def is_absorbing(x: torch.Tensor) -> torch.Tensor:
    if not x.is_floating_point():
        return torch.zeros_like(x, dtype=torch.bool)
    return x <= (_ABSORBING * 1e9 if x.dtype == torch.float64 else _ABSORBING)


def _overriding(op: Op, a: Any, b: Any, decides: Test) -> Any:
    """For an op whose result doesn't depend on one operand where `decides` is true of the other."""
    if isinstance(a, Packed) or isinstance(b, Packed):
        if isinstance(a, Packed) and isinstance(b, Packed) and (a.rows, a.dims, a.dim()) == (b.rows, b.dims, b.dim()):
            return a.with_data(op(a.data, b.data))
        packed, other = (a, b) if isinstance(a, Packed) else (b, a)
        if not (may_decide(other, decides) and _holds_at_padding(decides, other, packed)):
            return pointwise(op, a, b)
        if decides is _is_zero and isinstance(other, torch.Tensor) and isinstance(rows := pointwise(op, a, b), Packed):
            return Dense(unpacked(rows))
    a, b = as_dense(a), as_dense(b)
    left, right = _still_unknown(a, b, decides), _still_unknown(b, a, decides)
    if left is unknown_of(a) and right is unknown_of(b):
        return pointwise(op, a, b)
    return partly_known(op(harmless(a), harmless(b)), either(left, right), compress=True)


def may_decide(x: Any, decides: Test = _is_zero) -> bool:
    """A weight that happens to be zero decides nothing: its gradient needs the other factor."""
    if isinstance(x, torch.Tensor):
        return decides is not _is_zero or not (x.requires_grad and torch.is_grad_enabled())
    return isinstance(x, Dense)


def _still_unknown(x: Any, other: Any, decides: Test) -> torch.Tensor | None:
    unknown, unknown_other = unknown_of(x), unknown_of(other)
    if unknown is None or not may_decide(other, decides):
        return unknown
    if unknown_other is not None and not (unknown & ~unknown_other).any():
        return unknown
    decided = decides(data_of(other))
    if unknown_other is not None:
        decided = decided & ~unknown_other
    return unknown & ~decided if decided.any() else unknown


def _holds_at_padding(test: Test, x: Any, packed: Packed) -> bool:
    """Whether `x` is known, and passes the test, at all the rows that `packed` lacks."""
    data, rank = data_of(x), max(x.dim(), packed.dim())
    dims = tuple(dim + rank - packed.dim() for dim in packed.dims)
    sizes = (1,) * (rank - x.dim()) + tuple(x.shape)
    if all(sizes[dim] == 1 for dim in dims):
        return False

    def read() -> bool:
        first: list[Any] = [slice(None)] * rank
        for dim, position in zip(dims, packed.rows.first_gap, strict=True):
            first[dim] = min(position, sizes[dim] - 1)
        if not test(data.detach().view(sizes)[tuple(first)]).all():
            return False
        padding = at_rows(x, Rows.of(~packed.rows.mask), dims, rank)
        return padding is not None and bool(test(padding).all())

    if on_gpu(data) and x is data and not data.requires_grad:  # reading waits for the GPU, so the layers share it
        return _tested.get([data], (test, packed.rows, dims), read)
    return read()


@rule("where")
def where(op: Op, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 3 or kwargs:
        return NotImplemented
    if op is torch.Tensor.where:
        args = (args[1], args[0], args[2])
    condition, a, b = args
    return _choose(torch.where, args, condition, a, b)


@rule("masked_fill")
def masked_fill(op: Op, x: Any, mask: Any, value: Any) -> Any:
    return _choose(op, (x, mask, value), mask, value, x)


def _choose(op: Op, args: tuple[Any, ...], condition: Any, if_true: Any, if_false: Any) -> Any:
    if unknown_of(condition) is not None:
        return pointwise(op, *args)
    for packed, other, picks_other in ((if_true, if_false, torch.logical_not), (if_false, if_true, torch.Tensor.bool)):
        if not isinstance(packed, Packed):
            continue
        if isinstance(other, Packed) or not _holds_at_padding(picks_other, condition, packed):
            return pointwise(op, *args)
    chosen = data_of(condition).bool()
    masks = [(unknown_of(if_true), chosen), (unknown_of(if_false), ~chosen)]
    unknown = either(*(mask & taken for mask, taken in masks if mask is not None))
    return partly_known(op(*(data_of(as_dense(x)) for x in args)), unknown, compress=True)


@rule(F.relu)
def relu(op: Op, x: Packed | Dense, inplace: bool = False) -> Value:
    return x.with_data(tokenwise.relu(x.data) if tokenwise.is_large_inference(x.data) else x.data.relu())


@rule(F.dropout, torch.dropout)
def drop(op: Op, x: Any, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True) -> Any:
    if not 0 <= p <= 1:
        return NotImplemented
    return x.with_data(dropout(x.data, p)) if training and train and p else x


@rule("to type float double half bfloat16 long int short char byte bool cpu cuda clone")
def convert(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.pop("memory_format", None) not in (None, torch.preserve_format, torch.contiguous_format):
        return NotImplemented
    result = op(x.data, *args, **kwargs)
    if result is x.data:
        return x
    if not isinstance(result, torch.Tensor):
        return result
    if isinstance(x, Dense) and x.unknown is not None:
        return Dense(result, x.unknown.to(result.device))
    return x.with_data(result)


@rule("detach", *getters("data"), among=[VIEWS, ON_KNOWN])
def detach(op: Op, x: Any) -> Value:
    return x.with_data(x.data.detach())


@rule("contiguous", among=[MAYBE_VIEWS, ON_KNOWN])
def contiguous(op: Op, x: Any, *args: Any, **kwargs: Any) -> Value:
    return x.with_data(x.data.contiguous())
