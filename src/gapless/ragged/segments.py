"""Presents the dims that an op works along as consecutive rows, which is what the segment kernels take."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from ..kernels import segment
from ..kernels.devices import host_tensor, on_device
from ..kernels.offsets import Integers, running_sum, spans
from ..kernels.operator import FLOATS
from .dispatch import Op, name_of
from .form import STATIC, inverse
from .rearrange import without_axes
from .tensor import RaggedTensor, in_order, mark, stored


class Segments:
    """`x` as `values` of `(rows, channels)`, with a segment of rows for each slice along `dims`.

    `dims` holds a ragged dim or more, and maybe static ones, but not the batch dim.
    """

    def __init__(self, x: RaggedTensor, dims: Sequence[int]) -> None:
        inner = [x._form.dims[dim] for dim in dims if x._form.dims[dim] >= 0]
        outer = [axis for axis in range(x._form.layout.axes) if axis not in inner]
        x = in_order(x, (*outer, *inner))
        self._form, self._dims, values = x._form, dims, stored(x)
        layout = self._form.layout
        along = [self._form.stored_dim(dim) for dim in dims if self._form.dims[dim] == STATIC]
        self._order = [0, *along, *(dim for dim in range(1, values.dim()) if dim not in along)]
        values = values.permute(self._order) if along else values
        self._shape, self._channels = values.shape, values.shape[1 + len(along) :]
        repeat = math.prod(values.shape[1 : 1 + len(along)])
        self.values = values.reshape(layout.total * repeat, math.prod(self._channels))

        def describe() -> tuple[Integers, Integers, torch.Tensor]:
            items = layout.select(range(len(outer))).cells[0] if outer else np.arange(layout.batch)
            lengths = layout.sizes[:, len(outer) :].prod(axis=1)[items] * repeat
            return items, lengths, host_tensor(running_sum(lengths))

        self._items, self.lengths, self.offsets = layout.cached(("segments", len(outer), repeat), describe)

    def require_rows(self, op: Op, count: int = 1) -> None:
        if (self.lengths < count).any():
            short = np.argmax(self.lengths < count)
            raise IndexError(
                f"{name_of(op)} needs at least {count} along the ragged dim, but item {self._items[short]} has "
                f"{self.lengths[short]}. Leave that item out, or use .padded()."
            )

    def owners(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's segment, and its position there."""
        segments, positions = (on_device(array, self.values.device) for array in spans(self.lengths))
        return segments, positions

    def counts(self) -> torch.Tensor:
        """`(segments, 1)`"""
        return on_device(self.lengths, self.values.device)[:, None]

    def reduce(self, values: torch.Tensor, how: str) -> torch.Tensor:
        """Each segment's sum, mean, max, min or prod, for any dtype."""
        if values.dtype in FLOATS and how != "prod":
            return segment.reduce(values, self.offsets, how)
        if how == "mean":
            if not values.is_complex():
                raise RuntimeError(f"mean needs a floating dtype, not {values.dtype}. Convert with .float().")
            return self.reduce(values, "sum") / self.counts()
        initial = values.new_full((len(self.lengths), values.size(1)), int(how == "prod"))
        if how == "sum":
            return initial.index_add(0, self.owners()[0], values)
        index = self.owners()[0][:, None].expand_as(values)
        return initial.scatter_reduce(0, index, values, how if how == "prod" else f"a{how}", include_self=how == "prod")

    def spread(self, rows: torch.Tensor) -> torch.Tensor:
        """Repeats each segment's row over its rows."""
        if rows.dtype in FLOATS:
            return segment.spread(rows, self.offsets, len(self.values))
        return rows.index_select(0, self.owners()[0])

    def reduced(self, rows: torch.Tensor, keepdim: bool) -> torch.Tensor:
        """A row for each segment, in the shape of a reduction's result."""
        layout, kinds = self._form
        remaining = [kind for dim, kind in enumerate(kinds) if dim not in self._dims]
        result = without_axes(rows.reshape(len(rows), *self._channels), layout, remaining)
        for dim in self._dims if keepdim else ():
            result = result.unsqueeze(dim)
        return result

    def restored(self, values: torch.Tensor) -> RaggedTensor:
        """A row for each row, in the shape of `x`."""
        return mark(values.reshape(self._shape).permute(inverse(self._order)), self._form)
