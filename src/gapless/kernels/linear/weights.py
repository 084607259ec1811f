"""A dense weight as the product reads it: in *panels* of as many outputs as a register tile has lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ...dtypes import compute_dtype
from ..memory import new_result

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]


class Format(NamedTuple):
    """What the code depends on."""

    dtype: torch.dtype
    width: int  # the outputs of a panel
    is_packed: bool  # or else the weight is `(outputs, inputs)`, as torch stores it
    is_paired: bool  # two neighbouring bf16 inputs share a lane
    is_widened: bool = False  # the weights are halves, and all else is fp32

    def __str__(self) -> str:
        layout = f"{self.dtype}, {'packed' if self.is_packed else 'plain'} by {self.width}"
        return layout + ", pairs" * self.is_paired + ", widened" * self.is_widened

    @property
    def activations(self) -> torch.dtype:
        """The dtype of the input, the bias and the result."""
        return torch.float32 if self.is_widened else self.dtype


class Shape(NamedTuple):
    """A linear layer has one group and one tap."""

    groups: int
    outputs: int  # of a group
    taps: int
    channels: int  # of a group

    @property
    def depth(self) -> int:
        return self.taps * self.channels


def format_for(shape: Shape, dtype: torch.dtype, is_packed: bool) -> Format:
    """The widest panel among those that waste the fewest lanes, or nearly."""
    from ...jit import current_target, round_up
    from ...jit.tiles import register_tile

    target = current_target()
    lanes = target.vector_bytes // compute_dtype(dtype).itemsize
    widths = [vectors * lanes for vectors in range(register_tile(target)[1], 0, -1)]
    width = min(widths, key=lambda width: round_up(shape.outputs, width) * (1 + lanes / width))
    is_paired = dtype == torch.bfloat16 and target.multiplies_pairs and shape.channels % 2 == 0
    return Format(dtype, width, is_packed, is_paired)


class Weights(NamedTuple):
    """Packed, `data` is `(groups, panels, depth, width)`, with zeros past the last output."""

    data: torch.Tensor
    shape: Shape
    format: Format

    @staticmethod
    def in_place(weight: torch.Tensor) -> Weights:
        """Of a contiguous `(outputs, inputs)`."""
        shape = Shape(1, len(weight), 1, weight.size(1))
        return Weights(weight, shape, format_for(shape, weight.dtype, False))

    @staticmethod
    def packed(weight: torch.Tensor, allocate: Allocate = new_result) -> Weights:
        """A copy of `(groups, outputs, taps, channels)`."""
        shape = Shape(*weight.shape)
        format = format_for(shape, weight.dtype, True)
        panels, whole = -(-shape.outputs // format.width), shape.outputs // format.width
        weights = Weights(allocate((shape.groups, panels, shape.depth, format.width), weight.dtype), shape, format)
        cells, source = weights._cells(), weight.detach().unflatten(3, (-1, 1 + format.is_paired))
        if shape.groups == 1 and weight.is_contiguous() and not format.is_paired:
            for panel, rows in zip(weights.data[0, :whole], source[0].flatten(1).split(format.width), strict=False):
                panel.copy_(rows.T)  # torch transposes one matrix six times as fast as a batch of them
        else:
            cells[:, :whole] = source[:, : whole * format.width].unflatten(1, (whole, format.width))
        if whole < panels:
            cells[:, whole] = 0
            cells[:, whole, : shape.outputs % format.width] = source[:, whole * format.width :]
        return weights

    def widened(self) -> Weights:
        """The same halves, for a product with fp32."""
        return self._replace(format=self.format._replace(is_widened=True))

    def unpacked(self) -> torch.Tensor:
        """A new `(groups, outputs, taps, channels)`."""
        return self._cells().clone(memory_format=torch.contiguous_format).flatten(4).flatten(1, 2)[:, : self.shape[1]]

    def _cells(self) -> torch.Tensor:
        """A view of `(groups, panels, width, taps, channels / pair, pair)`."""
        pair = 1 + self.format.is_paired
        sizes = self.shape.taps, self.shape.channels // pair, self.format.width, pair
        return self.data.view(*self.data.shape[:2], *sizes).movedim(4, 2)
