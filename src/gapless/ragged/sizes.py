"""The sizes that rules work with. Programs get those of `numbers.py` instead."""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from ..cached import cached_property
from ..kernels.devices import on_device
from ..kernels.offsets import Integers
from ..torch_private import never_compiled
from .dispatch import Op

# Functions that turn a dense tensor into a ragged one when given a ragged size. Rules register here.
SIZE_RULES: dict[Op, Callable[..., Any]] = {}
_compared = threading.local()


class Origin(NamedTuple):
    """The tensor that a size came from, as far as needed to find the batch dim in its reductions."""

    rank: int
    batch_dim: int
    batch_dim_once_reduced: int

    def batch_dim_in(self, rank: int) -> int:
        return self.batch_dim if rank == self.rank else self.batch_dim_once_reduced


class BatchSize(int):
    """`x.size(0)`. Times a length, it is the number of real positions in the batch."""

    @never_compiled
    def __mul__(self, other: Any) -> Any:
        each: Any = getattr(other, "each", None)
        is_length = each is not None and each.dtype.kind == "i" and len(each) == int(self)
        return int(each.sum()) if is_length else int(self) * other

    @never_compiled
    def __eq__(self, other: Any) -> Any:
        is_equal = int.__eq__(self, other)
        if is_equal is True:
            frame = sys._getframe(1)
            _compared.place = id(frame), frame.f_code, frame.f_lasti
        return is_equal

    __hash__ = int.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def is_comparing_shapes(frame: FrameType) -> bool:
    """Whether the running comparison has just matched the batch size, as `x.shape == mask.shape` does.

    A whole shape is compared with that of the padded batch. `torch.Size` allows no subclass that could do it.
    """
    return getattr(_compared, "place", None) == (id(frame), frame.f_code, frame.f_lasti)


def _integer_op(op: Callable[[Any, Any], Any], swap: bool = False) -> Callable[..., Any]:
    @never_compiled
    def method(self: Length, other: Any) -> Any:
        if isinstance(other, BatchSize) and op is operator.mul:
            return other * self
        if not isinstance(other, int | np.integer):
            return NotImplemented
        pairs = (int(self), int(other)), (self.each, other.each if isinstance(other, Length) else int(other))
        longest, each = (op(b, a) if swap else op(a, b) for a, b in pairs)
        return Length(longest, each, self.origin)

    return method


class Length(int):
    """The size of a ragged dim: the longest length as an int, and each item's own in `each`."""

    each: Integers
    origin: Origin

    def __new__(cls, longest: int, each: Integers, origin: Origin) -> Length:
        length = super().__new__(cls, longest)
        length.each, length.origin = each, origin
        return length

    __add__ = __radd__ = _integer_op(operator.add)
    __mul__ = __rmul__ = _integer_op(operator.mul)
    __sub__, __rsub__ = _integer_op(operator.sub), _integer_op(operator.sub, swap=True)
    __floordiv__, __rfloordiv__ = _integer_op(operator.floordiv), _integer_op(operator.floordiv, swap=True)
    __mod__, __rmod__ = _integer_op(operator.mod), _integer_op(operator.mod, swap=True)

    def __neg__(self) -> Length:
        return self * -1

    @cached_property
    def is_uniform(self) -> bool:
        return bool((self.each == int(self)).all())

    def as_operand(self, like: torch.Tensor, rank: int, batch_dim: int) -> torch.Tensor:
        """The lengths along dim `batch_dim` of `rank`, promoting `like` no more than a Python int would."""
        lengths = on_device(self.each.copy(), like.device).view([-1 if d == batch_dim else 1 for d in range(rank)])
        return lengths if like.dtype == torch.bool else lengths.to(like.dtype)


class Each:
    """A float or a tensor for each item."""

    def __init__(self, each: Any, origin: Origin) -> None:
        self.each, self.origin = each, origin

    def as_operand(self, like: torch.Tensor, rank: int, batch_dim: int) -> torch.Tensor:
        """As `Length.as_operand`, for floats."""
        values = on_device(self.each.copy(), like.device).view([-1 if d == batch_dim else 1 for d in range(rank)])
        return values.to(torch.result_type(like, 1.0))


def as_int(leaf: Any) -> Any:
    """A size as a plain int, and anything else as it is."""
    return int(leaf) if isinstance(leaf, Length | BatchSize) else leaf


def varies(*arguments: Any) -> bool:
    """Whether any is a ragged size that differs between items, which a call on the packed values can't be given."""
    return any(isinstance(argument, Length) and not argument.is_uniform for argument in arguments)


def as_dim(dim: Any) -> int:
    if varies(dim):
        raise ValueError("a dim can't be a ragged size, since it must be the same for all items.")
    return int(operator.index(dim))


def at_most(size: int, limit: int) -> int:
    if isinstance(size, Length):
        return Length(min(int(size), limit), np.minimum(size.each, limit), size.origin)
    return min(size, limit)


def per_item(size: int, batch: int) -> Integers:
    """What a size is for each item."""
    return size.each if isinstance(size, Length) else np.full(batch, operator.index(size), dtype=np.int64)


def sizes_from(args: tuple[Any, ...]) -> list[int]:
    """The sizes or dims in `f(2, 3)` or `f((2, 3))`."""
    given = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
    return [size if isinstance(size, int) else operator.index(size) for size in given]
