"""The ints in a ragged shape, which remember what they count."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..kernels.devices import on_device
from ..kernels.offsets import Integers
from ..torch_private import never_compiled
from .call_site import HiddenFromFactories
from .dispatch import Op, name_of
from .trees import leaves, mapped

_ARITHMETIC_ROOTS = (
    "add sub subtract rsub mul multiply div divide true_divide truediv floor_divide floordiv remainder mod fmod "
    "pow eq ne lt le gt ge greater less greater_equal less_equal not_equal clamp clip clamp_min clamp_max where "
    "lerp copysign float_power xlogy and or xor lshift rshift"
)
_ARITHMETIC = frozenset(
    spelling.format(root)
    for root in _ARITHMETIC_ROOTS.split()
    for spelling in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
)
# Functions that turn a dense tensor into a ragged one when given a ragged size. Rules register here.
SIZE_RULES: dict[Op, Callable[..., Any]] = {}


class Origin(NamedTuple):
    """The tensor that a size came from, as far as needed to find the batch dim in its reductions."""

    rank: int
    batch_dim: int
    batch_dim_once_reduced: int


class BatchSize(int):
    """`x.size(0)`. Times a length, it is the number of real positions in the batch."""

    @never_compiled
    def __mul__(self, other: Any) -> Any:
        return int(other.each.sum()) if isinstance(other, Length) and len(other.each) == self else int(self) * other

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _integer_op(op: Callable[[Any, Any], Any], swap: bool = False) -> Callable[..., Any]:
    @never_compiled
    def method(self: Length, other: Any) -> Any:
        if isinstance(other, BatchSize) and op is operator.mul:
            return other * self
        if isinstance(other, float):
            return op(other, float(self)) if swap else op(float(self), other)
        if not isinstance(other, int | np.integer):
            return NotImplemented
        pairs = (int(self), int(other)), (self.each, other.each if isinstance(other, Length) else int(other))
        longest, each = (op(b, a) if swap else op(a, b) for a, b in pairs)
        return Length(longest, each, self.origin)

    return method


def _real_op(op: Callable[[Any, Any], Any], swap: bool = False) -> Callable[..., Any]:
    @never_compiled
    def method(self: Length, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return op(float(other), float(self)) if swap else op(float(self), float(other))

    return method


class Length(int):
    """The size of a ragged dim: the longest length as an int, each item's own in arithmetic with a tensor."""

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
    __lshift__, __rlshift__ = _integer_op(operator.lshift), _integer_op(operator.lshift, swap=True)
    __rshift__, __rrshift__ = _integer_op(operator.rshift), _integer_op(operator.rshift, swap=True)
    __and__ = __rand__ = _integer_op(operator.and_)
    __or__ = __ror__ = _integer_op(operator.or_)
    __xor__ = __rxor__ = _integer_op(operator.xor)
    __truediv__, __rtruediv__ = _real_op(operator.truediv), _real_op(operator.truediv, swap=True)

    def __neg__(self) -> Length:
        return self * -1

    def __invert__(self) -> Length:
        return -1 - self

    def __abs__(self) -> Length:
        return Length(abs(int(self)), np.abs(self.each), self.origin)

    def __pos__(self) -> Length:
        return self

    __ceil__ = __floor__ = __trunc__ = __pos__

    def __round__(self, ndigits: Any = None) -> Length:
        return Length(round(int(self), ndigits), self.each.round(ndigits or 0), self.origin)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    @never_compiled
    def __pow__(self, power: Any) -> Any:  # type: ignore[override]
        if isinstance(power, int) and power >= 0:
            return Length(int(self) ** power, self.each**power, self.origin)
        return float(self) ** power if isinstance(power, int | float) else NotImplemented

    @never_compiled
    def __rpow__(self, base: Any) -> Any:  # type: ignore[override]
        if (
            isinstance(base, int)
            and self.each.min(initial=0) >= 0
            and abs(base) ** int(self.each.max(initial=0)) < 2**63
        ):
            return Length(base ** int(self), base**self.each, self.origin)
        return base ** int(float(self)) if isinstance(base, int | float) else NotImplemented

    @never_compiled
    def __float__(self) -> float:
        if not self.is_uniform:
            raise ValueError(
                f"a ragged size has no single float value: the items' range from {self.each.min()} to "
                f"{self.each.max()}. Use x.lengths() for each item's own, or int(size) for the longest."
            )
        return float(int(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    @property
    def is_uniform(self) -> bool:
        return bool((self.each == int(self)).all())

    def as_operand(self, like: torch.Tensor, rank: int, batch_dim: int) -> torch.Tensor:
        """The lengths along dim `batch_dim` of `rank`, promoting `like` no more than a Python int would."""
        lengths = on_device(self.each.copy(), like.device).view([-1 if d == batch_dim else 1 for d in range(rank)])
        return lengths if like.dtype == torch.bool else lengths.to(like.dtype)

    @never_compiled
    def _hook(cls: Any, op: Op, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, torch.Tensor) and hasattr(kind, "_fallback") for kind in types):
            return NotImplemented  # the ragged tensor's own rule reads its sizes
        kwargs = kwargs or {}
        if op in SIZE_RULES and (result := SIZE_RULES[op](op, *args, **kwargs)) is not NotImplemented:
            return result
        args, kwargs = without_sizes(op, args, kwargs)
        return op(*args, **kwargs)

    __torch_function__ = HiddenFromFactories(_hook, _ARITHMETIC)

    def against(self, op: Op, dense: torch.Tensor) -> torch.Tensor:
        rank, batch_dim, once_reduced = self.origin
        dim = batch_dim if dense.dim() == rank else once_reduced
        if dim >= dense.dim() or dense.size(dim) != len(self.each):
            raise ValueError(
                f"{name_of(op)} got a ragged size, which stands for each item's own length, and a tensor of shape "
                f"{tuple(dense.shape)}, which has no dim {dim} of {len(self.each)} items. Use x.lengths() for each "
                "item's length, x.lengths().sum() for their total, or int(size) for the longest."
            )
        return self.as_operand(dense, dense.dim(), dim)


def without_sizes(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments of an op on dense tensors, with each ragged size as what it stands for there."""
    tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]

    def resolve(leaf: Any) -> Any:
        if tensors and varies(leaf) and name_of(op) in _ARITHMETIC:
            return leaf.against(op, max(tensors, key=torch.Tensor.dim))
        return as_int(leaf)

    return mapped(resolve, (args, kwargs))


def as_int(leaf: Any) -> Any:
    """A size as a plain int, and anything else as it is."""
    return int(leaf) if isinstance(leaf, Length | BatchSize) else leaf


def varies(*arguments: Any) -> bool:
    """Whether any is a ragged size that differs between items, which a call on the packed values can't be given."""
    return any(isinstance(argument, Length) and not argument.is_uniform for argument in arguments)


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
