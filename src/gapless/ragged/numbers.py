"""The sizes that a program is given. Each stands for a number for each item, and never passes for the longest.

Where the items differ, it is no real `int`, since `range`, `math` and floats would read that without asking. It is a
`torch.SymInt`, which torch's functions accept.
"""

from __future__ import annotations

import linecache
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

import numpy as np
import torch

from ..torch_private import methods_never_compiled, never_compiled
from .compiler import is_seen_by_the_compiler
from .layout import require_same_batch
from .sizes import BatchSize, Each, Length, Origin, is_comparing_shapes
from .watch import Watch, state, watch

# These compare sizes only to choose a shortcut or to size a mask, and what suits the longest item suits all.
_ASK_FOR_THE_LONGEST = ("torch.nn.modules.transformer", "transformers.masking_utils", "transformers.integrations.sdpa")
# How ViT and its kin skip resizing their position table. Resizing it to its own size would change nothing.
_SKIPS_A_RESIZE = "is_tracing() and num_patches == num_positions and height == width:"
_PASSING_ON = ("gapless.ragged", "torch.overrides", "torch._tensor")


def caller() -> FrameType:
    """The code that used a size."""
    frame = sys._getframe(1)
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith(_PASSING_ON):
        frame = frame.f_back
    return frame


def asks_for_the_longest(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_ASK_FOR_THE_LONGEST)


def _skips_a_resize(frame: FrameType) -> bool:
    is_known = str(frame.f_globals.get("__name__")).startswith("transformers.models.")
    return is_known and linecache.getline(frame.f_code.co_filename, frame.f_lineno).rstrip().endswith(_SKIPS_A_RESIZE)


def disagreement(what: str, kind: type[Exception] = ValueError) -> Exception:
    frame = caller()
    file, number = frame.f_code.co_filename, frame.f_lineno
    line = linecache.getline(file, number).strip()
    return kind(
        f"{what}, at {file}:{number}{': ' if line else ''}{line}\n"
        "Use x.max_length for the longest length, x.lengths() for each item's own, or x.unbind() for the items."
    )


@methods_never_compiled
class Number:
    """Arithmetic gives another. One Python number or truth value is given only if the items agree on it."""

    each: Any  # an array with an entry for each item
    inner: Length | Each  # what rules are given in its place
    watch: Watch
    __array_priority__ = 1.0  # so that NumPy's numbers leave arithmetic to this class

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        value = _agreed(self.each, "is saved")
        return type(value), (value,)

    def __deepcopy__(self, memo: Any = None) -> Number:
        return self

    __copy__ = __deepcopy__

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def __invert__(self) -> Any:
        return -1 - self  # type: ignore[operator]

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self._with(np.abs(self.each))

    def __floor__(self) -> Any:
        return self._with(np.floor(self.each).astype(np.int64))

    def __ceil__(self) -> Any:
        return self._with(np.ceil(self.each).astype(np.int64))

    def __trunc__(self) -> Any:
        return self._with(self.each.astype(np.int64))

    def __round__(self, ndigits: Any = None) -> Any:
        return self._with(np.array([round(value, ndigits) for value in self.each.tolist()]))

    def _with(self, each: np.ndarray) -> Any:
        return number(each, self.inner.origin, self.watch)


class Even(Number, int):
    """All items have this size. It still makes `torch.zeros(x.shape)` ragged."""


class _WhereNoModeIs:
    """A `__torch_function__` for other threads, on which torch's arithmetic would put a placeholder for the size.

    Under the mode there must be none, or torch's parser refuses `torch.ones(T, T)`.
    """

    def __get__(self, instance: object, owner: type) -> Callable[..., Any]:
        if state.watch() is not None:
            raise AttributeError("__torch_function__")
        return lambda op, types, args=(), kwargs=None: Uneven._enter(op, args, kwargs or {})


@methods_never_compiled
class Uneven(Number):
    _enter: ClassVar[Callable[..., Any]]
    __torch_function__ = _WhereNoModeIs()

    @property
    def node(self) -> Any:
        """torch reads this only if the mode did not take the call."""
        raise disagreement(f"{_described(self.each)} reached code that needs one number, or another thread")

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        return _agreed(self.each.astype(np.int64), "is used as one int")

    def __float__(self) -> float:
        return float(_agreed(self.each, "is used as one float"))

    def __hash__(self) -> int:
        raise disagreement(f"{_described(self.each)} is unhashable", TypeError)

    def __repr__(self) -> str:
        return f"<={self.each.max()}"

    def __format__(self, spec: str) -> str:
        return f"<={self.each.max():{spec}}"


class UnevenInt(Uneven, torch.SymInt):
    __index__ = Uneven.__int__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """An item's own size would pass `isinstance(size, int)`."""
        return UnevenInt if is_seen_by_the_compiler() else int


class UnevenFloat(Uneven, torch.SymFloat):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return UnevenFloat if is_seen_by_the_compiler() else float


NUMBERS = frozenset((Even, UnevenInt, UnevenFloat))


def number(each: np.ndarray, origin: Origin, held: Watch | None = None) -> Any:
    """A program's number with these values. A float that is the same for all items is a plain one."""
    if each.dtype.kind == "i":
        return from_length(Length(int(each.max()) if len(each) else 0, each, origin), held)
    if (each == each[:1]).all():
        return float(each[0]) if len(each) else 0.0
    made: Any = object.__new__(UnevenFloat)
    made.each, made.inner, made.watch = each, Each(each, origin), held or watch()
    return made


def from_length(length: Length, held: Watch | None = None) -> Any:
    made: Any = Even(length) if length.is_uniform else object.__new__(UnevenInt)
    made.each, made.inner, made.watch = length.each, length, held or watch()
    return made


def for_the_program(leaf: Any) -> Any:
    return from_length(leaf) if type(leaf) is Length else leaf


def for_a_rule(leaf: Any) -> Any:
    return leaf.inner if type(leaf) in NUMBERS else leaf


def _described(each: np.ndarray) -> str:
    return f"a ragged size, which ranges from {each.min():g} to {each.max():g} over the items,"


def _agreed(each: np.ndarray, use: str) -> Any:
    if not (each == each[:1]).all():
        raise disagreement(f"{_described(each)} {use}")
    return each[0].item() if len(each) else 0


def _values_of(other: Any, like: Number) -> Any:
    """None if it is no number."""
    if type(other) is Even and len(other.each) != len(like.each):
        return int(other)
    if type(other) in NUMBERS:
        if type(like) is not Even:
            require_same_batch("combine the sizes of", len(like.each), len(other.each))
        return other.each
    if type(other) is BatchSize:
        return int(other)
    return other if isinstance(other, int | float | np.integer | np.floating) else None


def _arithmetic(op: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[..., Any]:
    @never_compiled
    def method(self: Any, other: Any) -> Any:
        if type(other) is BatchSize and op is operator.mul and type(self) is not UnevenFloat:
            return other * self
        if type(self) is Even and isinstance(other, Uneven):
            return op(other, int(self)) if is_reflected else op(int(self), other)
        values = _values_of(other, self)
        if values is None:
            return NotImplemented
        # Python's own numbers, which neither overflow nor divide by zero.
        ours, theirs = self.each.astype(object), np.asarray(values).astype(object)
        results = np.array((op(theirs, ours) if is_reflected else op(ours, theirs)).tolist() or ours.astype(np.int64))
        if results.dtype.kind not in "if":
            return _agreed(results, "gives a number that is huge or complex")
        return self._with(results)

    return method


def _comparison(op: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    @never_compiled
    def method(self: Any, other: Any) -> Any:
        values = _values_of(other, self)
        if values is None:
            return NotImplemented
        answers = op(self.each, values)
        if answers.all() or not answers.any():
            return bool(answers[0])
        frame = caller()
        is_shape = op in (operator.eq, operator.ne) and type(other) is int and is_comparing_shapes(frame)
        if is_shape or asks_for_the_longest(frame):
            return bool(op(self.each.max(), np.max(values)))
        if _skips_a_resize(frame):
            return False
        raise disagreement(f"{_described(self.each)} is compared with {other}, and the items disagree")

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    setattr(Number, f"__{_name}__", _arithmetic(getattr(operator, f"__{_name}__"), is_reflected=False))
    setattr(Number, f"__r{_name}__", _arithmetic(getattr(operator, f"__{_name}__"), is_reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Uneven, f"__{_name}__", _comparison(getattr(operator, _name)))
