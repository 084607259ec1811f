"""Scalars and vectors inside a kernel, with Python's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias

import torch
from llvmlite import ir

from ..dtypes import compute_dtype
from .target import Target

PAIR = torch.uint32  # two bf16 in one lane; see `pairs`
ELEMENTS: dict[torch.dtype, ir.Type] = {
    torch.float64: ir.DoubleType(),
    torch.float32: ir.FloatType(),
    torch.int64: ir.IntType(64),
    torch.int32: ir.IntType(32),
    PAIR: ir.IntType(32),
    torch.int16: ir.IntType(16),
    torch.uint16: ir.IntType(16),
    torch.uint8: ir.IntType(8),
    torch.bool: ir.IntType(1),
}


def ir_type(dtype: torch.dtype, lanes: int | None) -> ir.Type:
    return ELEMENTS[dtype] if lanes is None else ir.VectorType(ELEMENTS[dtype], lanes)


class _BFloat(ir.Type):
    """llvmlite has no such type."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def bfloats(count: int) -> ir.Type:
    return ir.VectorType(_BFLOAT, count)


def mangled(dtype: torch.dtype, lanes: int | None) -> str:
    """A type as it is spelled in the name of an LLVM intrinsic."""
    return ("" if lanes is None else f"v{lanes}") + ELEMENTS[dtype].intrinsic_name


def _arithmetic(integer: str | None, real: str | None = None, swap: bool = False) -> Callable[..., Value]:
    def method(self: Value, other: Operand) -> Value:
        a, b = unify(other, self) if swap else unify(self, other)
        name = real if a.dtype.is_floating_point else integer
        if name is None:
            raise TypeError(f"{integer or real} is not defined for {a.dtype}. Convert with .to() first.")
        return a.like(getattr(a.k.ir, name)(a.ir, b.ir))

    return method


def _comparison(symbol: str) -> Callable[..., Value]:
    def method(self: Value, other: Operand) -> Value:
        a, b = unify(self, other)
        emit = a.k.ir.icmp_signed
        if a.dtype.is_floating_point:
            emit = a.k.ir.fcmp_unordered if symbol == "!=" else a.k.ir.fcmp_ordered
        return Value(a.k, emit(symbol, a.ir, b.ir), torch.bool, a.lanes)

    return method


class HasIr(Protocol):
    """A value or a pointer."""

    @property
    def ir(self) -> ir.Value: ...


class Emitter:
    """The part of a `Builder` that values and pointers need: where their instructions go, and constants."""

    ir: ir.IRBuilder

    def __init__(self, name: str, target: Target) -> None:
        self.target = target
        self.module = ir.Module(name)
        self.module.triple = target.triple

    def lanes(self, dtype: torch.dtype) -> int:
        """How many values stored as `dtype` one register computes on."""
        return self.target.vector_bytes // compute_dtype(dtype).itemsize

    def value(self, operand: Operand, dtype: torch.dtype, lanes: int | None = None) -> Value:
        """A number, a scalar or a vector as a value of exactly this type."""
        if isinstance(operand, Value):
            if operand.dtype != dtype:
                raise TypeError(f"expected a value of {dtype}, not {operand.dtype}. Convert it with .to().")
            return operand.broadcast(lanes)
        if isinstance(operand, float) and not dtype.is_floating_point:
            raise TypeError(f"can't use {operand} as {dtype}. Convert the other operand with .to().")
        number = float(operand) if dtype.is_floating_point else int(operand)
        return Value(self, ir_type(dtype, lanes)(number if lanes is None else [number] * lanes), dtype, lanes)

    def vector(self, operand: Operand, dtype: torch.dtype) -> Value:
        """One register's worth of copies."""
        return self.value(operand, compute_dtype(dtype), self.lanes(dtype))

    def iota(self, lanes: int, dtype: torch.dtype = torch.int32) -> Value:
        """The vector 0, 1, 2, ..."""
        return Value(self, ir_type(dtype, lanes)(list(range(lanes))), dtype, lanes)

    def first_lanes(self, count: Index, lanes: int) -> Value:
        """A mask of the lanes below `count`, which may be any int64."""
        return self.iota(lanes) < maximum(0, minimum(self.value(count, torch.int64), lanes)).to(torch.int32)

    def intrinsic(self, name: str, result: ir.Type, *operands: HasIr) -> ir.Value:
        values = [operand.ir for operand in operands]
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [value.type for value in values]), name)
        return self.ir.call(self.module.globals[name], values)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """`if condition:`"""
        body, end = self.ir.append_basic_block("then"), self.ir.append_basic_block("end")
        self.ir.cbranch(condition.ir, body, end)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(end)
        self.ir.position_at_end(end)


class Value:
    """A scalar (`lanes` is None) or a vector. Numbers and scalars broadcast; dtypes never convert silently.

    Integers are signed and wrap, `//` and `%` round towards zero, and `>>` shifts zeros in.
    """

    def __init__(self, k: Emitter, value: ir.Value, dtype: torch.dtype, lanes: int | None = None) -> None:
        self.k, self._value, self.dtype, self.lanes = k, value, dtype, lanes

    @property
    def ir(self) -> ir.Value:
        return self._value

    def like(self, value: Any) -> Value:
        return Value(self.k, value, self.dtype, self.lanes)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic(None, "fdiv"), _arithmetic(None, "fdiv", swap=True)
    __floordiv__, __mod__ = _arithmetic("sdiv"), _arithmetic("srem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Value:
        return self.like(self.k.ir.fneg(self.ir)) if self.dtype.is_floating_point else 0 - self

    def __abs__(self) -> Value:
        return maximum(self, -self)

    def __invert__(self) -> Value:
        return self.like(self.k.ir.not_(self.ir))

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is generated. Use k.when() or where().")

    def __eq__(self, other: object) -> bool:
        raise TypeError("== would compare Python objects. Use .equals() or .differs().")

    def to(self, dtype: torch.dtype) -> Value:
        """The same number in another dtype."""
        if dtype == self.dtype:
            return self
        wider, unsigned = dtype.itemsize > self.dtype.itemsize, not self.dtype.is_signed
        if self.dtype.is_floating_point:
            name = ("fpext" if wider else "fptrunc") if dtype.is_floating_point else "fptosi"
        elif dtype.is_floating_point:
            name = "uitofp" if unsigned else "sitofp"
        else:
            name = "trunc" if dtype.itemsize < self.dtype.itemsize else "zext" if unsigned else "sext"
        return self._cast(name, dtype)

    def view(self, dtype: torch.dtype) -> Value:
        """The same bits as another dtype."""
        return self._cast("bitcast", dtype)

    def _cast(self, name: str, dtype: torch.dtype) -> Value:
        return Value(self.k, getattr(self.k.ir, name)(self.ir, ir_type(dtype, self.lanes)), dtype, self.lanes)

    def broadcast(self, lanes: int | None) -> Value:
        if lanes == self.lanes:
            return self
        if lanes is None or self.lanes is not None:
            raise TypeError(f"can't use a vector of {self.lanes} lanes as one of {lanes}.")
        first = self.k.ir.insert_element(ir_type(self.dtype, 1)(None), self.ir, ir.IntType(32)(0))
        single = Value(self.k, first, self.dtype, 1)
        return single.shuffle(single, [0] * lanes)

    def shuffle(self, other: Value, picks: Sequence[int]) -> Value:
        """The lanes `picks` of this vector followed by `other`."""
        mask = ir_type(torch.int32, len(picks))(list(picks))
        return Value(self.k, self.k.ir.shuffle_vector(self.ir, other.ir, mask), self.dtype, len(picks))

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Folds a vector's lanes into a scalar, halving it at each step."""
        vector = self
        while vector.lanes and vector.lanes > 1:
            half = vector.lanes // 2
            vector = combine(*(vector.shuffle(vector, range(at, at + half)) for at in (0, half)))
        return Value(self.k, self.k.ir.extract_element(vector.ir, ir.IntType(32)(0)), self.dtype)


class Variable(Value):
    """A value that loops and branches can change. Each use reads its latest content."""

    @property
    def ir(self) -> ir.Value:
        return self.k.ir.load(self._value, typ=ir_type(self.dtype, self.lanes))

    def get(self) -> Value:
        """The content now, unaffected by later changes."""
        return self.like(self.ir)

    def set(self, value: Operand) -> None:
        self.k.ir.store(self.k.value(value, self.dtype, self.lanes).ir, self._value)

    def fma(self, a: Operand, b: Operand) -> None:
        """Adds `a * b`."""
        self.set(fma(a, b, self))


Operand: TypeAlias = Value | int | float
Index: TypeAlias = Value | int


def unify(*operands: Operand, lanes: int | None = None) -> list[Value]:
    """The operands as values of one dtype and lane count."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    lanes = next((value.lanes for value in values if value.lanes), lanes)
    return [values[0].k.value(operand, values[0].dtype, lanes) for operand in operands]


def join(parts: Sequence[Value]) -> Value:
    """One vector from scalars, or from vectors of one size. Their number is a power of two."""
    if len(parts) == 1:
        return parts[0].broadcast(parts[0].lanes or 1)
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return low.shuffle(high, range(2 * (low.lanes or 1)))


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, fused where the target can. Vectors of pairs add both of their products to an fp32 `c`."""
    if isinstance(a, Value) and isinstance(c, Value) and a.dtype == PAIR:
        k, halves = a.k, bfloats(2 * (c.lanes or 1))
        factors = (v.like(k.ir.bitcast(v.ir, halves)) for v in unify(a, b))
        return c.like(k.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", ir_type(c.dtype, c.lanes), c, *factors))
    x, y, z = unify(a, b, c)
    return x.like(x.k.intrinsic(f"llvm.fmuladd.{mangled(x.dtype, x.lanes)}", ir_type(x.dtype, x.lanes), x, y, z))


def where(condition: Value, a: Operand, b: Operand) -> Value:
    """`a` where the condition holds, else `b`. Two plain numbers count as int64."""
    if not isinstance(a, Value) and not isinstance(b, Value):
        a = condition.k.value(a, torch.int64)
    x, y = unify(a, b, lanes=condition.lanes)
    return x.like(x.k.ir.select(condition.ir, x.ir, y.ir))


def maximum(a: Operand, b: Operand) -> Value:
    """The larger of the two, in one instruction. If either is NaN, `b`."""
    x, y = unify(a, b)
    return where(x > y, x, y)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller of the two, in one instruction. If either is NaN, `b`."""
    x, y = unify(a, b)
    return where(x < y, x, y)
