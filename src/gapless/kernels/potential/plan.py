"""What a potential's kernels are specialised on."""

from typing import NamedTuple

import torch

from ..contraction import Terms

GROUP = 12  # atoms at most. Their messages stay in L2 between the convolution and the linear layer after it
DEGREES = {torch.float32: 4, torch.float64: 7}  # of the polynomial in each interval of a radial table
Monomial = tuple[int, ...]  # the numbers of its variables, sorted
Harmonic = tuple[tuple[Monomial, float], ...]  # a polynomial in the x, y and z of an edge's direction


class Block(NamedTuple):
    """Some channels of one irrep in a row."""

    offset: int
    dim: int
    stride: int  # from one component to the next
    width: int  # the channels, padded to whole vectors


class Path(NamedTuple):
    """`message[m] += coefficient * x[i] * harmonics[j] * weight(length)`, for each term `(i, j, m)` and channel."""

    x: Block
    message: Block
    harmonics: range  # the columns of its degree
    weights: int  # the first of its channels in the radial table
    terms: Terms


class Convolution(NamedTuple):
    paths: tuple[Path, ...]
    x_size: int  # of a row, as the next
    message_size: int
    harmonic_count: int
    interval_size: int  # of the table. In an interval, each vector of channels has its coefficients, lowest power first


class Gated(NamedTuple):
    """`out = scale * activation(gate) * x`, where scalars have no `x`."""

    activation: str
    scale: float
    gate: Block
    x: Block | None
    out: Block
    is_shared: bool  # the gate's first vector serves all channels


class Polynomial(NamedTuple):
    """In each channel, each output is a polynomial in the inputs, with coefficients of that channel's own."""

    inputs: tuple[int, ...]  # the offsets of the components in a row, as the next
    outputs: tuple[int, ...]
    width: int
    terms: tuple[tuple[Monomial, int], ...]  # each with its output, in the order of the coefficients
