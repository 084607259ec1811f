"""Operators on segments of rows in plain torch, one segment at a time. `values` is `(total, channels)`."""

from typing import Any

import torch

_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
EMPTY = {"sum": 0.0, "mean": torch.nan, "max": -torch.inf, "min": torch.inf}


def reduce(values: torch.Tensor, offsets: torch.Tensor, how: str) -> torch.Tensor:
    empty = values.new_full((1, values.size(1)), EMPTY[how])
    rows = [_REDUCTIONS[how](part, 0, keepdim=True) if len(part) else empty for part in _split(values, offsets)]
    return torch.cat([values[:0], *rows])


def spread(rows: torch.Tensor, offsets: torch.Tensor, total: int, mean: bool) -> torch.Tensor:
    lengths = offsets.diff().to(rows.device)
    shares = rows / lengths.clamp(min=1)[:, None] if mean else rows
    return shares.repeat_interleave(lengths, 0, output_size=total)


def softmax(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return torch.cat([values[:0], *(part.softmax(0) for part in _split(values, offsets))])


def cumsum(values: torch.Tensor, offsets: torch.Tensor, reverse: bool) -> torch.Tensor:
    parts = (part.flip(0).cumsum(0).flip(0) if reverse else part.cumsum(0) for part in _split(values, offsets))
    return torch.cat([values[:0], *parts])


def _split(values: torch.Tensor, offsets: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return values.split(offsets.diff().tolist()) if len(offsets) > 1 else ()
