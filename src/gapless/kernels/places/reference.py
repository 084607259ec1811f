"""The places, worked out on the host."""

import numpy as np
import torch

from ..devices import on_device
from ..offsets import Integers, spans


def places(like: torch.Tensor, sizes: Integers, starts: Integers, strides: Integers) -> torch.Tensor:
    items, rest = spans(sizes.prod(axis=1))
    found = starts[items]
    for axis in range(sizes.shape[1] - 1, 0, -1):
        rest, position = np.divmod(rest, sizes[items, axis])
        found += position * strides[items, axis]
    return on_device(found + rest * strides[items, 0], like.device)
