"""bf16 numbers two to a lane, as the CPU's bf16 products take them. `fma` and `multiply` accept such `PAIR`s.

The two are neighbours along the depth of a product. Those instructions take subnormal numbers for zero.
"""

import torch
from llvmlite import ir

from .builder import Builder, routine
from .pointer import Matrix
from .values import PAIR, Emitter, Index, Value, bfloats, ir_type, minimum, where


def pair(first: Value, second: Value) -> Value:
    """Of two fp32 vectors that were loaded from bf16, and so need no rounding."""
    return first.view(PAIR) >> 16 | second.view(PAIR)


def pairs_in(depth: Index) -> Index:
    return (depth + 1) // 2


@routine
def load_pairs_across(k: Builder, tile: Matrix, source: Matrix, rows: Index, columns: Index) -> None:
    """Pairs neighbouring columns of `source`, which is bf16 or fp32. An odd one out gets a zero."""
    lanes = k.lanes(PAIR)
    with k.loop(0, rows) as i:
        row = source.at(i).data
        for at, count in k.strips(columns, 2 * lanes):
            if row.dtype == torch.bfloat16:
                found = _as_pairs(k, row.view(torch.int16).load(at, count, 2 * lanes).ir)
            else:
                found = _rounded(row.load(at, count), row.load(at + lanes, None if count is None else count - lanes))
            tile.at(i).data.store(at // 2, found)


@routine
def load_pairs_down(k: Builder, tile: Matrix, source: Matrix, rows: Value, columns: Index) -> None:
    """The same for neighbouring rows."""
    lanes = k.lanes(PAIR)
    with k.loop(0, rows, 2) as i:
        upper, lower = source.at(i).data, source.at(minimum(i + 1, rows - 1)).data
        kept = k.vector(where(i + 1 < rows, -1, 0xFFFF).to(PAIR), PAIR)
        for at, count in k.strips(columns, lanes):
            first, second = upper.load(at, count), lower.load(at, count)
            found = pair(first, second) if upper.dtype == torch.bfloat16 else _interleaved(_rounded(first, second))
            tile.at(i // 2).data.store(at, found & kept)


def _rounded(front: Value, back: Value) -> Value:
    """Two fp32 vectors as one of bf16, end to end."""
    k = front.k
    return _as_pairs(k, k.intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", bfloats(2 * k.lanes(PAIR)), back, front))


def _interleaved(halves: Value) -> Value:
    k, lanes = halves.k, halves.k.lanes(PAIR)
    numbers = Value(k, k.ir.bitcast(halves.ir, ir_type(torch.int16, 2 * lanes)), torch.int16, 2 * lanes)
    return _as_pairs(k, numbers.shuffle(numbers, [n // 2 + n % 2 * lanes for n in range(2 * lanes)]).ir)


def _as_pairs(k: Emitter, vector: ir.Value) -> Value:
    return Value(k, k.ir.bitcast(vector, ir_type(PAIR, k.lanes(PAIR))), PAIR, k.lanes(PAIR))
