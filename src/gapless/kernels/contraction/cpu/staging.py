"""Moves a block between an operand and scratch memory, where each component is a row of whole vectors of channels."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ....jit import Builder, Index, Pointer, Value, round_up, routine, where
from ....jit.tiles import transpose


class Shape(NamedTuple):
    """A block's sizes, each followed by its stride in the operand. A channel stride of 0 marks scalars."""

    dim: int
    component: int
    channels: int
    channel: int
    repeats: int
    repeat: int

    def width(self, lanes: int) -> int:
        """Of a component in scratch memory. Past the last channel, it holds zeros."""
        return round_up(self.channels, lanes)

    def is_staged_form(self, lanes: int) -> bool:
        """Whether the operand's components are rows of whole vectors already."""
        return self.channel == 1 and self.channels % lanes == 0


def strips(k: Builder, size: int, lanes: int) -> Iterator[tuple[Index, int | None]]:
    """As `k.strips`, but never unrolled: these bodies are long."""
    for at, count in k.pieces(size, lanes):
        yield at, None if count == lanes else count


@routine
def clear(k: Builder, data: Pointer, repeats: int, repeat: int, dim: int, component: int, width: int) -> None:
    with k.loop(0, repeats) as r, k.loop(0, dim) as c, k.loop(0, width, k.lanes(data.dtype), unroll=4) as at:
        data.store(r * repeat + c * component + at, k.vector(0, data.dtype))


@routine
def carry(k: Builder, row: Pointer, total: Pointer, size: Value, has_begun: Value, is_last: Value) -> None:
    """Adds a row to its fp64 total. The last time, the row becomes the total."""
    lanes = k.lanes(row.dtype)
    with k.blocks(0, size, lanes) as (at, count):
        found = row.load(at, count).to(torch.float64) + where(has_begun, total.load(at, lanes=lanes), 0)
        total.store(at, found)
        with k.when(is_last):
            row.store(at, found.to(row.dtype), count)


@routine
def copy_in(k: Builder, slot: Pointer, block: Pointer, shape: Shape) -> None:
    """Copies an operand's block to its slot in scratch memory."""
    lanes = k.lanes(slot.dtype)
    for rows, source, width in _repeats(k, slot, block, shape):
        if shape.channel == 1:
            with k.loop(0, shape.dim) as c:
                for at, count in strips(k, shape.channels, lanes):
                    rows.store(c * width + at, source.load(c * shape.component + at, count))
        elif _is_interleaved(shape):
            for at, count in strips(k, shape.channels, lanes):
                counts = _counts(count, shape.dim, lanes)
                loaded = [source.load(at * shape.dim + n * lanes, part) for n, part in enumerate(counts)]
                for n, vector in enumerate(_split(loaded + [k.vector(0, slot.dtype)] * (shape.dim - len(loaded)))):
                    rows.store(n * width + at, vector)
        elif _is_square(shape, lanes):
            with k.loop(0, width, lanes) as at, k.loop(0, shape.dim, lanes) as c:
                square = [source.load((at + n) * shape.channel + c) for n in range(lanes)]
                for n, vector in enumerate(transpose(square)):
                    rows.store((c + n) * width + at, vector)
        else:
            with k.loop(0, shape.dim) as c:
                rows.store(c * width + width - lanes, k.vector(0, slot.dtype))
                with k.loop(0, shape.channels, unroll=4) as u:
                    rows[c * width + u] = source[c * shape.component + u * shape.channel]


@routine
def copy_out(k: Builder, block: Pointer, slot: Pointer, shape: Shape, add: bool) -> None:
    """Copies or adds a slot to a result's block. A scalar's slot is a vector, whose lanes are summed here."""
    lanes = k.lanes(slot.dtype)

    def write(cell: Pointer, value: Value, count: int | None = None) -> None:
        if add:
            value = value + (cell.load(0, count) if value.lanes else cell[0])
        cell.store(0, value, count)

    for rows, target, width in _repeats(k, slot, block, shape):
        if not shape.channel:
            with k.loop(0, shape.dim) as c:
                write(target + c * shape.component, rows.load(c * width).reduce(Value.__add__))
        elif shape.channel == 1:
            with k.loop(0, shape.dim) as c:
                for at, count in strips(k, shape.channels, lanes):
                    write(target + (c * shape.component + at), rows.load(c * width + at), count)
        elif _is_interleaved(shape):
            for at, count in strips(k, shape.channels, lanes):
                merged = _interleave([rows.load(c * width + at) for c in range(shape.dim)])
                for n, part in enumerate(_counts(count, shape.dim, lanes)):
                    write(target + (at * shape.dim + n * lanes), merged[n], part)
        elif _is_square(shape, lanes):
            with k.loop(0, width, lanes) as at, k.loop(0, shape.dim, lanes) as c:
                for n, vector in enumerate(transpose([rows.load((c + n) * width + at) for n in range(lanes)])):
                    write(target + ((at + n) * shape.channel + c), vector)
        else:
            with k.loop(0, shape.channels) as u, k.loop(0, shape.dim, unroll=4) as c:
                write(target + (c * shape.component + u * shape.channel), rows[c * width + u])


def _repeats(k: Builder, slot: Pointer, block: Pointer, shape: Shape) -> Iterator[tuple[Pointer, Pointer, int]]:
    width = shape.width(k.lanes(slot.dtype))
    with k.loop(0, shape.repeats) as r:
        yield slot + r * (shape.dim * width), block + r * shape.repeat, width


def _is_interleaved(shape: Shape) -> bool:
    """e3nn's `mul_ir`: each channel's components, an odd number of them, are neighbours."""
    return shape.component == 1 and shape.channel == shape.dim and shape.dim % 2 == 1 and shape.dim < 64


def _is_square(shape: Shape, lanes: int) -> bool:
    return shape.component == 1 and shape.dim % lanes == shape.channels % lanes == 0


def _counts(channels: int | None, dim: int, lanes: int) -> list[int | None]:
    """The lanes in use of each vector that holds these interleaved channels. None stands for all."""
    whole, rest = divmod((channels or lanes) * dim, lanes)
    return [None] * whole + [rest] * (rest > 0)


# An odd `dim` shares no factor with the lane count, so the channels of one component fall into different lanes of the
# interleaved vectors. Moving between the layouts then takes one permutation and log2(dim) blends for each vector.


def _split(interleaved: list[Value]) -> list[Value]:
    dim, lanes = len(interleaved), interleaved[0].lanes or 1
    ordered = [interleaved[n] for n in sorted(range(dim), key=lambda n: n * lanes % dim)]
    return [v.shuffle(v, _lanes_of(c, dim, lanes)) for c, v in enumerate(_rotate(ordered, -1))]


def _interleave(components: list[Value]) -> list[Value]:
    dim, lanes = len(components), components[0].lanes or 1
    placed = [v.shuffle(v, list(map(_lanes_of(c, dim, lanes).index, range(lanes)))) for c, v in enumerate(components)]
    rotated = _rotate(placed, 1)
    return [rotated[n * lanes % dim] for n in range(dim)]


def _lanes_of(component: int, dim: int, lanes: int) -> list[int]:
    return [(channel * dim + component) % lanes for channel in range(lanes)]


def _rotate(vectors: list[Value], sign: int) -> list[Value]:
    """Lane `n` of each vector comes from the vector `sign * n` places further on, cyclically."""
    dim, lanes = len(vectors), vectors[0].lanes or 1
    for bit in range((min(dim, lanes) - 1).bit_length()):
        picks = [n + lanes * (n % dim >> bit & 1) for n in range(lanes)]
        vectors = [vectors[at].shuffle(vectors[(at + (sign << bit)) % dim], picks) for at in range(dim)]
    return vectors
