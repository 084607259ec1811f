"""The lengths that an op is rehearsed on. A rule that compares a length with a number meets both answers."""

from typing import NamedTuple

import numpy as np

from ..layout import Layout

HUGE = 2**20 + 7


class Sample(NamedTuple):
    """Its sizes are primes, which few static dims equal."""

    items: int
    first_lengths: tuple[int, int]

    def layout(self, items: int | None, number: int) -> Layout:
        """With its own count of items, unless the graph has a fixed one. Each `number` gives other lengths."""
        lengths = np.resize([3, 2, 5], items or self.items)
        lengths[:2] = [length + 18 * number if length > 1 else length for length in self.first_lengths]
        layout = Layout.of(lengths)
        layout.forget()  # what an earlier trace left there
        return layout


WITH_AN_EMPTY_ITEM = Sample(13, (0, 23))
# The small ones come first: they stop an op whose planning takes time in the length, or in its square.
SAMPLES = (Sample(11, (1, 19)), Sample(31, (29, 7)), WITH_AN_EMPTY_ITEM, Sample(17, (HUGE, 2)))
