"""The places in Triton. A program finds the items of its cells by a binary search of the offsets."""

from typing import Any

import numpy as np
import torch
import triton.language as tl

from ...jit.gpu import Tile, gpu_kernel, tiles_in
from ..devices import on_device
from ..first_run import Draw, guarded
from ..offsets import Integers, running_sum
from . import reference


@gpu_kernel
def cell_places(
    table: tl.tensor, out: tl.tensor, total: tl.int64, items: tl.int32, halvings: tl.int32, AXES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A row of the table is an item's first cell, its first place, its sizes and its strides."""
    cell = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    fields, is_real = 2 + 2 * AXES, cell < total
    item = tl.zeros((COLUMNS,), tl.int64)
    for halving in range(halvings):
        later = item + (1 << (halvings - 1 - halving))
        item = tl.where(tl.load(table + later * fields, later < items, total) <= cell, later, item)
    row = table + item * fields
    rest, place = cell - tl.load(row, is_real, 0), tl.load(row + 1, is_real, 0)
    for axis in tl.static_range(AXES - 1, -1, -1):
        size = tl.load(row + 2 + axis, is_real, 1)
        place += rest % size * tl.load(row + 2 + AXES + axis, is_real, 0)
        rest //= size
    tl.store(out + cell, place, is_real)


def _sample(draw: Draw, axes: int) -> tuple[Any, ...]:
    sizes = np.array([[3], [0], [11], [1], [0]]) * np.ones(axes, np.int64)
    return draw(torch.float32, 0), sizes, np.arange(5) << 40, np.arange(5 * axes).reshape(5, axes)


@guarded(
    "places of cells",
    reference=reference.places,
    kind=lambda like, sizes, *_: (sizes.shape[1],),
    sample=_sample,
    examples=[(1,), (3,)],
)
def places(like: torch.Tensor, sizes: Integers, starts: Integers, strides: Integers) -> torch.Tensor:
    offsets = running_sum(sizes.prod(axis=1))
    with torch.inference_mode(False):  # it may be cached
        out = torch.empty(int(offsets[-1]), dtype=torch.int64, device=like.device)
    cell_places.launch(
        [Tile(columns=256)],
        len(out),
        lambda tile: tiles_in(len(out), tile.columns),
        table=on_device(np.column_stack((offsets[:-1], starts, sizes, strides)), like.device),
        out=out,
        total=len(out),
        items=len(sizes),
        halvings=len(sizes).bit_length(),
        AXES=sizes.shape[1],
    )
    return out
