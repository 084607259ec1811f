"""Sounds, images and volumes: `(batch, channels, *spatial)` with every spatial dim ragged."""

from collections.abc import Sequence
from typing import Any

import torch

from .dispatch import Op, mixes_items
from .form import BATCH, STATIC
from .rearrange import make_ragged, with_static
from .tensor import RaggedTensor


def as_spatial(op: Op, x: torch.Tensor, axes: int) -> RaggedTensor | None:
    """`x` with values of `(total, channels)`, or None if its channels are ragged or it is dense."""
    if not isinstance(x, RaggedTensor):
        return None
    if x.dim() != axes + 2 or x._form.dims[0] != BATCH:
        raise mixes_items(op, f"needs a batch dim, then channels, then {axes} spatial dims, not {tuple(x.shape)}")
    x = with_static(x, [1], spare=2)
    if x._form.dims[1] != STATIC:
        return None
    return make_ragged(x, range(2, x.dim()))


def per_axis(setting: Any, axes: int) -> list[Any]:
    """A setting that was given once or for each axis."""
    listed = list(setting) if isinstance(setting, Sequence) else [setting]
    if len(listed) not in (1, axes):
        raise ValueError(f"expected one value or {axes}, not {setting}.")
    return listed * (axes // len(listed))
