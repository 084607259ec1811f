"""Operators on segments of rows in plain torch, one segment at a time. `values` is `(total, channels)`."""

from collections.abc import Callable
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


def move(source: torch.Tensor, offsets: torch.Tensor, length: int, fill: float) -> torch.Tensor:
    """`(total, channels)` to `(segments, length, channels)`, or back."""
    real = (torch.arange(length, device="cpu") < offsets.diff()[:, None]).flatten().nonzero()[:, 0].to(source.device)
    if source.dim() == 3:
        return source.flatten(0, 1).index_select(0, real)
    padded = source.new_full(((len(offsets) - 1) * length, source.size(1)), fill).index_copy(0, real, source)
    return padded.unflatten(0, (len(offsets) - 1, length))


def _extreme_backward(x: torch.Tensor, grad: torch.Tensor, result: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    ties = (x == spread(result, offsets, len(x), False)).to(x.dtype)
    return ties * spread(grad / reduce(ties, offsets, "sum"), offsets, len(x), False)


def _softmax_backward(_: Any, grad: torch.Tensor, result: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return result * (grad - spread(reduce(grad * result, offsets, "sum"), offsets, len(grad), False))


# What the kernels compute, each from `x`, `grad`, `result` and the offsets.
SWEEPS: dict[str, Callable[..., torch.Tensor]] = {
    **{how: lambda x, _, __, offsets, how=how: reduce(x, offsets, how) for how in EMPTY},
    "spread": lambda x, _, __, offsets: spread(x, offsets, int(offsets[-1]), False),
    "spread mean": lambda x, _, __, offsets: spread(x, offsets, int(offsets[-1]), True),
    "extreme backward": _extreme_backward,
    "softmax": lambda x, _, __, offsets: softmax(x, offsets),
    "softmax backward": _softmax_backward,
    "cumsum": lambda x, _, __, offsets: cumsum(x, offsets, False),
    "reverse cumsum": lambda x, _, __, offsets: cumsum(x, offsets, True),
}
