"""Memory inside a kernel: scalar and vector loads and stores."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from llvmlite import ir

from .halves import HALVES, compute_dtype, narrow, widen
from .values import ELEMENTS, Index, Operand, Value, ir_type, mangled

if TYPE_CHECKING:
    from .builder import Builder


class Pointer:
    """The address of elements of one dtype. Halves become fp32 on a load and are rounded on a store."""

    def __init__(self, k: Builder, address: ir.Value, dtype: torch.dtype) -> None:
        self.k, self.ir, self.dtype = k, address, dtype
        self._stored = torch.int16 if dtype in HALVES else dtype

    def __add__(self, elements: Index) -> Pointer:
        index = self.k.value(elements, torch.int64).ir
        return Pointer(self.k, self.k.ir.gep(self.ir, [index], source_etype=ELEMENTS[self._stored]), self.dtype)

    def __getitem__(self, at: Index) -> Value:
        return self._read(at, None, None)

    def __setitem__(self, at: Index, value: Operand) -> None:
        self.store(at, self.k.value(value, compute_dtype(self.dtype)))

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

    def _read(self, at: Index, count: Index | None, lanes: int | None) -> Value:
        k, kind = self.k, ir_type(self._stored, lanes)
        if count is None or lanes is None:
            loaded = k.ir.load((self + at).ir, typ=kind, align=self.dtype.itemsize)
        else:
            name, zeros = (f"llvm.masked.load.{mangled(self._stored, lanes)}.p0", k.value(0, self._stored, lanes))
            loaded = k.intrinsic(name, kind, self + at, self._alignment(), k.first_lanes(count, lanes), zeros)
        raw = Value(k, loaded, self._stored, lanes)
        return widen(raw, self.dtype) if self.dtype in HALVES else raw

    def _alignment(self) -> Value:
        return self.k.value(self.dtype.itemsize, torch.int32)
