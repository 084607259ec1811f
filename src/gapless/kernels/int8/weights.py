"""An int8 weight as the kernels read it: in *panels* of `width` outputs.

A panel starts with its outputs' scales, and the sums of their weights, in fp32. A dense one goes on with
`(inputs / 4, width, 4)` bytes. A sparse one has the number of *quads* in each row, and then the rows' quads: four
columns of 16 bits, and their four weights.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ..devices import host_tensor
from ..linear import Allocate, Shape
from ..memory import new_result
from ..offsets import Integers, running_sum, spans
from ..quantised import Quantised, padded

PANEL_FIELDS = ("start", "output", "count")  # the first is in words of 4 bytes
QUAD_WORDS = 3


class Format(NamedTuple):
    """What the code depends on."""

    dtype: torch.dtype  # of the input, the bias and the result
    depth: int
    width: int
    is_sparse: bool

    def __str__(self) -> str:
        return f"{self.dtype}, {self.depth} inputs, {'sparse' if self.is_sparse else 'dense'} by {self.width}"


class Int8Weights(NamedTuple):
    data: torch.Tensor  # int32 words
    shape: Shape
    format: Format
    panels: torch.Tensor  # a row of `PANEL_FIELDS` for each
    sparse: Quantised | None  # what a sparse one was made from

    @staticmethod
    def packed(weight: Quantised, dtype: torch.dtype, allocate: Allocate = new_result) -> Int8Weights:
        from ...jit import current_target
        from ...jit.tiles import register_tile

        target, outputs = current_target(), len(weight.scales)
        width = register_tile(target)[1] * target.vector_bytes // 4
        words, starts = _sparse_panels(weight, width) if weight.pattern else _dense_panels(weight, width)
        first = np.arange(len(starts)) * width
        panels = host_tensor(np.stack((starts, first, np.minimum(outputs - first, width)), 1))
        data, format = allocate(words.shape, torch.int32), Format(dtype, weight.inputs, width, bool(weight.pattern))
        shape = Shape(1, outputs, 1, weight.inputs)
        return Int8Weights(data.copy_(words), shape, format, panels, weight if weight.pattern else None)

    def quantised(self) -> Quantised:
        if self.sparse is not None:
            return self.sparse
        (_, outputs, _, inputs), width = self.shape, self.format.width
        words = self.data.view(len(self.panels), -1, width)
        values = words[:, 2:].mT.reshape(-1, padded(inputs) // 4)[:outputs].contiguous().view(torch.int8)
        return Quantised(values, words[:, 0].flatten()[:outputs].view(torch.float32).clone(), inputs, None)

    def unpacked(self) -> torch.Tensor:
        """A new `(1, outputs, 1, inputs)`."""
        return self.quantised().matrix().to(self.format.dtype).view(self.shape)

    def widened(self) -> Int8Weights:
        return self._replace(format=self.format._replace(dtype=torch.float32))


def joined_panels(weights: list[Int8Weights]) -> torch.Tensor:
    """For weights whose results lie side by side. A launch is given the first one's data."""
    tables, output = [], 0
    for each in weights:
        start = (each.data.data_ptr() - weights[0].data.data_ptr()) // 4
        tables.append(each.panels.numpy() + np.array([start, output, 0]))
        output += each.shape.outputs
    return host_tensor(np.concatenate(tables))


def _in_panels(x: torch.Tensor, width: int) -> torch.Tensor:
    """From `(outputs, words)` to `(panels, words, width)`."""
    return F.pad(x.view(torch.int32), (0, 0, 0, -len(x) % width)).unflatten(0, (-1, width)).mT


def _dense_panels(weight: Quantised, width: int) -> tuple[torch.Tensor, Integers]:
    parts = weight.scales[:, None], weight.values.sum(1, keepdim=True, dtype=torch.int32).float(), weight.values
    words = torch.cat([_in_panels(x.contiguous(), width) for x in parts], 1)
    return words.flatten(), np.arange(len(words)) * words[0].numel()


def _sparse_panels(weight: Quantised, width: int) -> tuple[torch.Tensor, Integers]:
    assert weight.pattern is not None
    lengths, values = np.diff(weight.pattern.offsets).astype(np.int64), weight.values.numpy()
    rows, places = spans(lengths)
    sums = torch.from_numpy(np.bincount(rows, values, len(lengths)).astype(np.float32))
    quads = torch.from_numpy(-(-lengths // 4)).int()
    heads = torch.cat([_in_panels(x[:, None].contiguous(), width) for x in (weight.scales, sums, quads)], 1).numpy()
    counts = heads[:, 2].astype(np.int64)
    starts = running_sum(3 * width + QUAD_WORDS * counts.sum(1))
    words = np.zeros(starts[-1], np.int32)
    words[starts[:-1, None] + np.arange(3 * width)] = heads.reshape(len(heads), -1)
    row_starts = starts[:-1, None] + 3 * width + QUAD_WORDS * (counts.cumsum(1) - counts)
    quad_starts = row_starts.ravel()[rows] + QUAD_WORDS * (places // 4)
    words.view(np.uint16)[2 * quad_starts + places % 4] = weight.pattern.indices
    words.view(np.int8)[4 * (quad_starts + 2) + places % 4] = values
    return torch.from_numpy(words), starts[:-1]
