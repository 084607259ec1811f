"""Gathering windows and its adjoint, in plain torch."""

import torch

from .plan import Geometry


def unfold(values: torch.Tensor, geometry: Geometry, fill: float, first: int, last: int) -> torch.Tensor:
    filled = torch.cat([values, values.new_full((1, values.size(1)), fill)])
    sources = _sources(geometry)[first:last].to(values.device)
    return filled.index_select(0, sources.flatten()).view(*sources.shape, values.size(1))


def fold(taps: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    sums = taps.new_zeros(geometry.total_cells + 1, taps.size(2))
    return sums.index_add(0, _sources(geometry).flatten().to(taps.device), taps.flatten(0, 1))[:-1]


def _sources(geometry: Geometry) -> torch.Tensor:
    """`(windows, taps)`: the row that each tap reads, or one past the last row if it falls outside its item."""
    size, stride, padding, dilation = map(torch.tensor, geometry[2:6])
    start, total, found = 0, geometry.total_cells, [torch.zeros(0, geometry.taps, dtype=torch.int64)]
    for cells, windows in zip(geometry.cells, geometry.windows, strict=True):
        at = torch.ones(windows.tolist()).nonzero()[:, None] * stride - padding
        at = at + torch.ones(size.tolist()).nonzero() * dilation
        steps = torch.tensor([cells[axis + 1 :].prod() for axis in range(len(cells))])
        found.append(torch.where(((at >= 0) & (at < cells)).all(2), start + (at * steps).sum(2), total))
        start += int(cells.prod())
    return torch.cat(found)
