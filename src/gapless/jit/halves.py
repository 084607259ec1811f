"""Conversions between fp32 and the bits of bf16 and fp16."""

import torch
from llvmlite import ir

from .values import Value, ir_type, where

_REBIAS = (127 - 15) << 23  # the gap between the two exponent biases, in fp32's exponent field


def widen(bits: Value, dtype: torch.dtype) -> Value:
    """int16 bits of a `dtype` half, as fp32."""
    k = bits.k
    if dtype == torch.bfloat16:
        return (bits.to(torch.int32) << 16).view(torch.float32)
    if k.target.converts_half:
        half = k.ir.bitcast(bits.ir, _half_type(bits.lanes))
        return Value(k, k.ir.fpext(half, ir_type(torch.float32, bits.lanes)), torch.float32, bits.lanes)
    word = bits.to(torch.int32)
    magnitude = (word & 0x7FFF) << 13
    finite = (magnitude.view(torch.float32) * 2.0**112).view(torch.int32)  # right for subnormals too
    unsigned = where(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, finite)
    return (unsigned | (word & 0x8000) << 16).view(torch.float32)


def narrow(x: Value, dtype: torch.dtype) -> Value:
    """fp32 as the int16 bits of a `dtype` half, rounded to nearest even."""
    k, word = x.k, x.view(torch.int32)
    if dtype == torch.bfloat16:
        rounded = (word + 0x7FFF + (word >> 16 & 1)) >> 16
        return where(x.differs(x), 0x7FC0, rounded).to(torch.int16)
    if k.target.converts_half:
        half = k.ir.fptrunc(x.ir, _half_type(x.lanes))
        return Value(k, k.ir.bitcast(half, ir_type(torch.int16, x.lanes)), torch.int16, x.lanes)
    magnitude = word & 0x7FFFFFFF
    normal = (magnitude - _REBIAS + 0xFFF + (magnitude >> 13 & 1)) >> 13
    # Adding 0.5 leaves the last bit worth 2**-24, fp16's smallest step, so the adder does the rounding.
    subnormal = (magnitude.view(torch.float32) + 0.5).view(torch.int32) - 0x3F000000
    unsigned = where(magnitude < (127 - 14) << 23, subnormal, normal)
    unsigned = where(magnitude >= (127 + 16) << 23, 0x7C00, unsigned)
    return (where(x.differs(x), 0x7E00, unsigned) | word >> 16 & 0x8000).to(torch.int16)


def _half_type(lanes: int | None) -> ir.Type:
    return ir.HalfType() if lanes is None else ir.VectorType(ir.HalfType(), lanes)
