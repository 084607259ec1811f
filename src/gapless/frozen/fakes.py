"""Runs an op on tensors with no data. For a few, torch would fail or assume too much of the sizes."""

from typing import Any

import torch

from ..torch_private import SymbolicTensors

_POOLS = {f"{kind}_pool{axes}d": axes for kind in ("max", "avg") for axes in (1, 2, 3)}


def on_fakes(op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name == "_grouped_mm" and (args[0].dim(), args[1].dim()) == (2, 3):  # torch knows its shape only for bf16
        return args[0].new_empty((args[0].size(0), args[1].size(2)), dtype=args[4] or args[0].dtype)
    if name == "adaptive_avg_pool1d":  # it would fix the length
        planar = torch.ops.aten.adaptive_avg_pool2d.default
        return SymbolicTensors.call(planar, (args[0].unsqueeze(-2), [1, *args[1]]), {}).squeeze(-2)
    if name in _POOLS and (result := _pooled(name, *args)) is not None:
        return result
    return SymbolicTensors.call(op, args, kwargs)


def _pooled(name: str, x: torch.Tensor, size: Any, stride: Any, padding: Any, *rest: Any) -> torch.Tensor | None:
    """torch would fix each size, or its remainder. None leaves it what is unusual, and all that it must refuse."""
    axes = _POOLS[name]
    dilation, ceil_mode = rest if name.startswith("max") else ([1], rest[0])
    settings = [
        list(each) * axes if len(each) == 1 else list(each) for each in (size, stride or size, padding, dilation)
    ]
    if ceil_mode or x.dim() != axes + 2 or not x.is_floating_point() or any(len(each) != axes for each in settings):
        return None
    if axes > 1 and not x.is_contiguous():  # the result would be channels last too
        return None
    shape = list(x.shape[:2])
    for cells, taps, step, pad, spacing in zip(x.shape[2:], *settings, strict=True):
        room = cells + 2 * pad - spacing * (taps - 1) - 1
        if min(taps, step, spacing) < 1 or not 0 <= 2 * pad <= taps or room < 0:
            return None
        shape.append(room // step + 1)
    return x.new_empty(shape)
