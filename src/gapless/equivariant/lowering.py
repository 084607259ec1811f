"""Writes a tensor product as a sparse contraction."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..kernels.contraction import RECEIVER, SAMPLE, SENDER, SHARED, Block, Contraction, Factor, Operand, Path, Terms
from .instructions import MODES, Instruction
from .irreps import Irreps

_FEW = 4  # channels: with fewer, the lanes are better spent on the other multiplicity


class Description(NamedTuple):
    irreps: tuple[Irreps, ...]  # of x, y and the output
    instructions: tuple[Instruction, ...]
    shared_weights: bool
    layout: str

    @property
    def weight_count(self) -> int:
        return sum(path.weight_count for path in self.instructions)


def lowered(product: Description, coefficients: Callable[[int, int, int], np.ndarray]) -> tuple[str, str]:
    """The texts of the product and of its convolution. Both take x, y and, if there are any, the weights."""
    starts = itertools.accumulate((path.weight_count for path in product.instructions), initial=0)
    paths = tuple(
        _path(product, instruction, start, coefficients)
        for instruction, start in zip(product.instructions, starts, strict=False)
        if all(instruction.path_shape) and instruction.path_weight
    )
    paths = tuple(sorted(paths, key=lambda path: path.factors[0].block.offset))  # a block of x is used while in cache
    x, y, out = (irreps.dim for irreps in product.irreps)
    weights = [Operand(SHARED if product.shared_weights else SAMPLE, product.weight_count)] * bool(product.weight_count)
    plain, on_graph = (
        Contraction((Operand(reads, x), Operand(SAMPLE, y), *weights), (Operand(writes, out),), paths).text
        for reads, writes in ((SAMPLE, SAMPLE), (SENDER, RECEIVER))
    )
    return plain, on_graph


def _path(
    product: Description, instruction: Instruction, start: int, coefficients: Callable[[int, int, int], np.ndarray]
) -> Path:
    mode, sizes = instruction.connection_mode, {"v": 1} | instruction.sizes
    along, looped = "vu" if _lies_along_v(mode, sizes["u"], sizes["v"]) else "uv"
    mixed = sizes.get("w", 0) * instruction.has_weight

    def block(offset: int, dim: int, letters: str) -> Block:
        count = math.prod(sizes[letter] for letter in letters)
        interleaved = product.layout == "mul_ir" and count > 1
        strides = {
            letter: math.prod(sizes[later] for later in letters[n + 1 :]) * (dim if interleaved else 1)
            for n, letter in enumerate(letters)
        }
        repeat = strides.get(looped, 0) * (sizes[looped] > 1)
        component = 1 if interleaved or dim == 1 else count
        return Block(offset, dim, component, strides.get(along, 0), repeat, strides.get("w", 0) * bool(mixed))

    sides = zip(product.irreps, instruction[:3], strict=True)
    entries = [(irreps[n].ir, irreps.slices()[n].start) for irreps, n in sides]
    x, y, out = (block(at, ir.dim, letters) for (ir, at), letters in zip(entries, MODES[mode], strict=False))
    dense = coefficients(*(ir.l for ir, _ in entries)) * instruction.path_weight
    factors = [Factor(x, 0, None), Factor(y, 1, None), Factor(out, None, 0)]
    if instruction.has_weight:
        factors.insert(2, Factor(block(start, 1, MODES[mode][3]), 2, None))
        dense = dense[:, :, None]
    return Path(tuple(factors), Terms.of(dense), sizes[along], sizes[looped], mixed)


def _lies_along_v(mode: str, u: int, v: int) -> bool:
    """The lanes follow the index that is contiguous in the output, unless that is too short."""
    if mode == "uvuv":
        return v >= min(u, _FEW)
    return mode == "uvv" or (mode == "uvw" and u < min(v, _FEW))
