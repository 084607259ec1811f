"""Memory inside a kernel: scalar and vector loads and stores."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from ..dtypes import HALVES, compute_dtype
from .halves import narrow, widen
from .values import ELEMENTS, Emitter, Index, Operand, Value, ir_type, mangled


class Pointer:
    """The address of elements of one dtype. Halves become fp32 on a load and are rounded on a store."""

    def __init__(self, k: Emitter, address: ir.Value, dtype: torch.dtype, offset: int = 0) -> None:
        self.k, self.dtype, self._base, self._offset = k, dtype, address, offset
        self._stored = torch.int16 if dtype in HALVES else dtype

    @property
    def ir(self) -> ir.Value:
        return self._moved(self._offset) if self._offset else self._base

    def __add__(self, elements: Index) -> Pointer:
        """Constants are gathered until the address is used, which halves the IR of unrolled code."""
        if isinstance(elements, Value):
            return Pointer(self.k, self._moved(elements), self.dtype, self._offset)
        return Pointer(self.k, self._base, self.dtype, self._offset + operator.index(elements))

    def _moved(self, elements: Index) -> Any:
        return self.k.ir.gep(self._base, [self.k.value(elements, torch.int64).ir], source_etype=ELEMENTS[self._stored])

    def __getitem__(self, at: Index) -> Value:
        return self._read(at, None, None)

    def __setitem__(self, at: Index, value: Operand) -> None:
        self.store(at, self.k.value(value, compute_dtype(self.dtype)))

    def view(self, dtype: torch.dtype) -> Pointer:
        """The same address, as that of another dtype."""
        return Pointer(self.k, self.ir, dtype)

    def in_register(self) -> Pointer:
        """The same address, worked out once. Else x86 code adds an index in each access, which splits an FMA in two."""
        same = ir.FunctionType(self.ir.type, [self.ir.type])
        return Pointer(self.k, self.k.ir.asm(same, "", "=r,0", [self.ir], side_effect=False), self.dtype)

    def or_else(self, condition: Value, other: Pointer) -> Pointer:
        """This address where the condition holds, else the other."""
        return Pointer(self.k, self.k.ir.select(condition.ir, self.ir, other.ir), self.dtype)

    def address_at(self, at: Index) -> Pointer:
        """The address that an int64 element holds."""
        return Pointer(self.k, self.k.ir.load((self + at).ir, typ=ir.PointerType()), torch.uint8)

    def is_given(self) -> Value:
        """False for an argument that was passed as None."""
        return Value(self.k, self.k.ir.ptrtoint(self.ir, ELEMENTS[torch.int64]), torch.int64).differs(0)

    def load(self, at: Index = 0, count: Index | None = None, lanes: int | None = None) -> Value:
        """The vector that starts at element `at`. Lanes from `count` on touch no memory and hold zero."""
        return self._read(at, count, lanes or self.k.lanes(self.dtype))

    def store(self, at: Index, value: Value, count: Index | None = None) -> None:
        """Writes `value`, or its first `count` lanes, from element `at` on."""
        value = self.k.value(value, compute_dtype(self.dtype), value.lanes)
        raw = narrow(value, self.dtype) if self.dtype in HALVES else value
        if count is None or raw.lanes is None:
            self.k.ir.store(raw.ir, (self + at).ir, align=self.dtype.itemsize)
        else:
            name = f"llvm.masked.store.{mangled(raw.dtype, raw.lanes)}.p0"
            mask = self.k.first_lanes(count, raw.lanes)
            self.k.intrinsic(name, ir.VoidType(), raw, self + at, self._alignment(), mask)

    def load_where(self, at: Index, mask: Value) -> Value:
        """The vector that starts at element `at`. Lanes outside the mask touch no memory and hold zero."""
        return self._masked("load", "p0", self + at, mask)

    def gather(self, places: Value, mask: Value) -> Value:
        """The elements at a vector of places. Lanes outside the mask touch no memory and hold zero."""
        addresses = self.k.ir.gep(self.ir, [places.ir], source_etype=ELEMENTS[self._stored])
        addresses.type = ir.VectorType(self.ir.type, places.lanes)
        return self._masked("gather", f"v{places.lanes}p0", Pointer(self.k, addresses, self.dtype), mask)

    def prefetch(self, at: Index = 0, level: int = 1) -> None:
        """Asks for the cache line of element `at` in L1 or L2. The address need not be valid."""
        settings = (self.k.value(n, torch.int32) for n in (0, 4 - level, 1))  # for reading; how near; data
        self.k.intrinsic("llvm.prefetch.p0", ir.VoidType(), self + at, *settings)

    def _masked(self, verb: str, suffix: str, source: Pointer, mask: Value) -> Value:
        name = f"llvm.masked.{verb}.{mangled(self._stored, mask.lanes)}.{suffix}"
        zeros = self.k.value(0, self._stored, mask.lanes)
        loaded = self.k.intrinsic(name, zeros.ir.type, source, self._alignment(), mask, zeros)
        return self._widened(zeros.like(loaded))

    def _widened(self, raw: Value) -> Value:
        return widen(raw, self.dtype) if self.dtype in HALVES else raw

    def _read(self, at: Index, count: Index | None, lanes: int | None) -> Value:
        if count is not None and lanes is not None:
            return self.load_where(at, self.k.first_lanes(count, lanes))
        loaded = self.k.ir.load((self + at).ir, typ=ir_type(self._stored, lanes), align=self.dtype.itemsize)
        return self._widened(Value(self.k, loaded, self._stored, lanes))

    def _alignment(self) -> Value:
        return self.k.value(self.dtype.itemsize, torch.int32)


class Matrix(NamedTuple):
    """A strided view of memory. Strides count elements; those given as ints specialise the code."""

    data: Pointer
    row: Index
    column: Index = 1

    def at(self, i: Index, j: Index = 0) -> Matrix:
        """The view that starts at row `i` and column `j`."""
        return Matrix(self.data + _times(i, self.row) + _times(j, self.column), self.row, self.column)

    @property
    def T(self) -> Matrix:
        return Matrix(self.data, self.column, self.row)


def _times(index: Index, stride: Index) -> Index:
    for constant, other in ((index, stride), (stride, index)):
        if isinstance(constant, int) and constant in (0, 1):
            return other if constant else 0
    return index * stride
