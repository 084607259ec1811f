"""Where each cell of some ragged items lies in another tensor. A GPU works that out from the items' sizes.

For a matrix over each item's pairs of tokens, an index from the host would be tens of megabytes for each batch.
"""

import numpy as np
import torch

from ...torch_private import is_observed, is_transformed
from ..devices import backend, on_gpu
from ..offsets import Integers
from . import reference


def places(like: torch.Tensor, sizes: Integers, starts: Integers, strides: Integers) -> torch.Tensor:
    """`starts[item] + position @ strides[item]` for each cell of each item, in row-major order, on `like`'s device.

    `sizes` is `(items, axes)`, `starts` is `(items,)`, and `strides` broadcasts to `sizes`.
    """
    strides = np.broadcast_to(strides, sizes.shape)
    if on_gpu(like) and not (is_observed() or is_transformed()):
        return backend(__name__, like).places(like, sizes, starts, strides)
    return reference.places(like, sizes, starts, strides)
