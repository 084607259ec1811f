"""An equivariant linear layer: one matrix for each irrep, which all of its components share."""

from collections.abc import Sequence

import torch

from ...jit import Builder, Matrix, Pointer, Target, Value, current_target, kernel, minimum, round_up
from ...jit.tiles import multiply, register_tile
from .groups import Groups, rows
from .plan import Block

_FIELDS = 6  # of each product


def _panel_width(target: Target, dtype: torch.dtype) -> int:
    return register_tile(target)[1] * target.vector_bytes // dtype.itemsize


def packed(matrices: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """Matrices of `(inputs, outputs)` end to end, each in panels of as many outputs as a register tile has lanes."""
    width, panels = _panel_width(current_target(), dtype), []
    for matrix in matrices:
        padded = torch.nn.functional.pad(matrix.to(dtype), (0, -matrix.size(1) % width))
        panels.append(padded.unflatten(1, (-1, width)).transpose(0, 1).flatten())
    return torch.cat(panels)


def products_of(pairs: Sequence[tuple[Block, Block]], dtype: torch.dtype) -> torch.Tensor:
    """Describes the matrices of `packed` by their input and output blocks, each of which is a whole irrep."""
    width, start, found = _panel_width(current_target(), dtype), 0, [len(pairs)]
    for x, out in pairs:
        found += [x.dim, x.offset, x.width, out.offset, out.width, start]
        start += x.width * round_up(out.width, width)
    return torch.tensor(found, dtype=torch.int64)


def add_products(k: Builder, out: Matrix, x: Matrix, atoms: Value, weights: Pointer, products: Pointer) -> None:
    """Each panel serves all components of all the atoms while it is in L1."""
    width = _panel_width(k.target, out.data.dtype)
    with k.loop(0, products[0]) as number:
        fields = products + (1 + _FIELDS * number)
        dim, x_offset, inputs, out_offset, outputs, start = (fields[n] for n in range(_FIELDS))
        with k.loop(0, outputs, width) as column, k.loop(0, dim) as component:
            panel = Matrix(weights + (start + column * inputs), width)
            target, source = (
                out.at(0, out_offset + component * outputs + column),
                x.at(0, x_offset + component * inputs),
            )
            multiply(k, target, source, panel, atoms, inputs, minimum(outputs - column, width), True)


@kernel
def linear(k: Builder, dtype: torch.dtype) -> None:
    """`out += x @ weights`. With transposed weights, it is its own reverse pass."""
    groups, products = Groups(k, dtype), k.pointer("products", torch.int64)
    x, out = rows(k, "x", dtype), rows(k, "out", dtype)
    with k.tasks() as number:
        group = groups[number]
        add_products(k, out.at(group.first), x.at(group.first), group.size, group.weights, products)
