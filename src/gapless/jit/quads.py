"""Bytes four to an int32 lane, as int8 products take them. The four are neighbours along a product's depth."""

from collections.abc import Sequence

import torch

from .target import Target
from .values import Value, ir_type

_DOTS = {
    "avx512vnni": "llvm.x86.avx512.vpdpbusd.512",
    "avxvnni": "llvm.x86.avx512.vpdpbusd.256",
    "dotprod": "llvm.aarch64.neon.sdot.v4i32.v16i8",
}
# Without those, x86 multiplies bytes into 16 bits, and then adds neighbours of those into 32.
_TWO_STEPS = {
    "avx512": ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    "avx2": ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
}


def takes_signed_tokens(target: Target) -> bool:
    """Elsewhere the tokens' bytes are unsigned. The weights' are always signed."""
    return "dotprod" in target.features


def sums_in_16_bits(target: Target) -> bool:
    return target.name in _TWO_STEPS and _DOTS.keys().isdisjoint(target.features)


def add_products(total: Value, factors: Sequence[tuple[Value, Value]]) -> Value:
    """Adds the four products of each lane, for each `(tokens, weights)`.

    On some targets, the products of each half of a lane are first summed over all the factors, and must fit 16 bits.
    """
    k, lanes = total.k, total.lanes or 1
    if sums_in_16_bits(k.target):
        multiply, widen = _TWO_STEPS[k.target.name]
        halves = ir_type(torch.int16, 2 * lanes)
        parts = [
            Value(k, k.intrinsic(multiply, halves, _as(a, torch.uint8), _as(b, torch.uint8)), torch.int16, 2 * lanes)
            for a, b in factors
        ]
        ones = k.value(1, torch.int16, 2 * lanes)
        return total + total.like(k.intrinsic(widen, ir_type(torch.int32, lanes), sum(parts[1:], parts[0]), ones))
    dot = next((name for feature, name in _DOTS.items() if feature in k.target.features), None)
    for tokens, weights in factors:
        if dot is None:
            for shift in range(0, 32, 8):
                total = total + (tokens >> shift & 255) * (((weights >> shift & 255) ^ 128) - 128)
        else:
            if takes_signed_tokens(k.target):
                tokens, weights = _as(tokens, torch.uint8), _as(weights, torch.uint8)
            total = total.like(k.intrinsic(dot, ir_type(torch.int32, lanes), total, tokens, weights))
    return total


def interleaved(vectors: Sequence[Value]) -> list[Value]:
    """Four vectors whose lanes each have one byte of each of these four.

    Lane `4 * h + i` of result `m` has their byte `16 * h + 4 * m + i`, since the shuffles stay within 128 bits.
    """
    a, b, c, d = (_as(vector, torch.uint8) for vector in vectors)
    pairs = zip(_zipped(a, b), _zipped(c, d), strict=True)
    return [_as(x, torch.int32) for ab, cd in pairs for x in _zipped(_as(ab, torch.int16), _as(cd, torch.int16))]


def _zipped(a: Value, b: Value) -> list[Value]:
    lanes, group = a.lanes or 1, 16 // a.dtype.itemsize
    picks = [n - n % group + n % group // 2 + n % 2 * lanes for n in range(lanes)]
    return [a.shuffle(b, [pick + half for pick in picks]) for half in (0, group // 2)]


def _as(vector: Value, dtype: torch.dtype) -> Value:
    lanes = (vector.lanes or 1) * vector.dtype.itemsize // dtype.itemsize
    return Value(vector.k, vector.k.ir.bitcast(vector.ir, ir_type(dtype, lanes)), dtype, lanes)
