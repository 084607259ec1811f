"""The order of `PackedSequence`: all first steps, then all second steps, with the longest items first."""

from typing import NamedTuple

import numpy as np
import torch

from ..kernels.devices import host_tensor
from ..kernels.offsets import Integers, running_sum
from .layout import Layout


class TimeOrder(NamedTuple):
    items: Integers  # from longest to shortest
    batch_sizes: torch.Tensor  # how many items reach each step
    rows: Integers  # the packed row of each place in time order
    places: Integers  # the inverse of `rows`


def time_order(layout: Layout) -> TimeOrder:
    def build() -> TimeOrder:
        items, (owners, (steps,)) = np.argsort(-layout.counts, kind="stable"), layout.cells
        sizes = np.bincount(steps)
        places = running_sum(sizes)[steps] + np.argsort(items)[owners]
        return TimeOrder(items, host_tensor(sizes), np.argsort(places), places)

    return layout.cached("time order", build)
