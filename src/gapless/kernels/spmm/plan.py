"""The order in which the CPU kernels walk a pattern. It points into the values and never copies them.

A *group* is one, two or four neighbouring rows with the same columns, or 16 for a matrix unit: one load of activations
feeds them all.
A *band* is a run of rows with about an equal share of the work; threads take whole bands.
A *slab* is a run of columns whose activations fit in L1. A *segment* is a group's nonzeros in one slab.
"""

import numpy as np
import torch

from ..devices import host_tensor
from ..offsets import Integers, running_sum
from .pattern import Pattern

BAND_ROWS = 128  # at most
ALIGN = 16  # bands start at multiples of this, so results are stored in whole vectors
LOOK_AHEAD = 8  # segments that a kernel may read past the one that it is at
_ROW_COST = 8  # of clearing and storing a row, in nonzeros
_RARE = 0.05  # a height that holds less of the nonzeros is not worth a kernel of its own


class Plan:
    def __init__(self, pattern: Pattern, band_rows: int, heights: tuple[int, ...]) -> None:
        self._shape, self._offsets, self._indices = pattern.shape, pattern.offsets, pattern.indices
        self._height_at = _group_heights(pattern, heights)
        self.heights = tuple(int(h) for h in np.unique(self._height_at)[::-1] if h) or (1,)
        self._cost = self._offsets + _ROW_COST * np.arange(pattern.rows + 1)
        self.bands = _cut(self._cost, np.append(np.arange(0, pattern.rows, ALIGN), pattern.rows), band_rows, 1)
        self.index_dtype = torch.from_numpy(self._indices).dtype
        arrays = {"offsets": self._offsets, "bands": self.bands, "height_at": self._height_at}
        arrays["lengths"] = np.pad(np.diff(self._offsets), (0, BAND_ROWS))  # a look ahead may land in the padding
        self.arguments = {name: host_tensor(array) for name, array in arrays.items()}
        self.arguments["indices"] = pattern.padded_indices()
        self._segments: dict[int, dict[str, torch.Tensor]] = {}
        self._parts: dict[tuple[int, int], torch.Tensor] = {}

    def parts(self, most_rows: int, at_least: int) -> torch.Tensor:
        """Cuts the bands into parts of equal work: the first band of each, then the number of bands."""
        if (most_rows, at_least) not in self._parts:
            cuts = _cut(self._cost, self.bands, most_rows, at_least)
            self._parts[most_rows, at_least] = host_tensor(np.searchsorted(self.bands, cuts))
        return self._parts[most_rows, at_least]

    def segments(self, depth: int) -> dict[str, torch.Tensor]:
        """`segments` for slabs of `depth` columns, and `runs`: where those of each (slab, band, height) start.

        A segment is its first value's place, its row in the band times 2**32 and its length times 2**48. Each run is
        sorted by length, so that the branch predictor knows where the loop over a segment ends.
        """
        if depth not in self._segments:
            slabs, bands = -(-self._shape[1] // depth), len(self.bands) - 1
            slab = self._indices // np.int32(depth)
            opens = np.append(np.diff(slab, prepend=-1) != 0, True)
            opens[self._offsets] = True
            starts = np.flatnonzero(opens)
            starts, lengths = starts[:-1], np.diff(starts)
            rows = np.searchsorted(self._offsets, starts, side="right") - 1
            starts, lengths, rows = (x[self._height_at[rows] > 0] for x in (starts, lengths, rows))
            band = np.searchsorted(self.bands, rows, side="right") - 1
            kind = np.searchsorted(-np.array(self.heights), -self._height_at[rows].astype(np.int64))
            run = (slab[starts].astype(np.int64) * bands + band) * len(self.heights) + kind
            order = np.argsort(run * (depth + 1) + lengths, kind="stable")
            packed = starts | (rows - self.bands[band]) << 32 | lengths << 48
            runs = running_sum(np.bincount(run, minlength=slabs * bands * len(self.heights)))
            self._segments[depth] = {
                "segments": host_tensor(np.pad(packed[order], (0, LOOK_AHEAD))),
                "runs": host_tensor(runs),
            }
        return self._segments[depth]


def plan_of(pattern: Pattern, heights: tuple[int, ...] = (4, 2, 1)) -> Plan:
    """With bands so low that each thread gets two, where the rows suffice."""
    band_rows = min(max(pattern.rows // (2 * torch.get_num_threads() * ALIGN), 1) * ALIGN, BAND_ROWS)
    return pattern.derive((Plan, band_rows, heights), lambda: Plan(pattern, band_rows, heights))


def _group_heights(pattern: Pattern, allowed: tuple[int, ...]) -> np.ndarray:
    """The height of the group that starts at each row, and 0 inside a group."""
    lengths, rows = np.diff(pattern.offsets), np.arange(pattern.rows)
    starts = np.flatnonzero(~pattern.repeats() | (rows % ALIGN == 0))
    sizes = np.diff(starts, append=pattern.rows)
    at, size = rows - np.repeat(starts, sizes), np.repeat(sizes, sizes)
    heights = np.zeros(pattern.rows, dtype=np.int64)
    for height in allowed:
        fits = (heights == 0) & (at // height < size // height)
        if height == allowed[-1] or lengths[fits].sum() > _RARE * pattern.count:
            heights[fits] = height
    return np.where(at % heights == 0, heights, 0).astype(np.uint8)


def _cut(cost: Integers, allowed: Integers, most_rows: int, at_least: int) -> Integers:
    """Some of the `allowed` rows, the first and last among them, that share out the cumulative `cost` evenly."""
    pieces = max(-(-int(allowed[-1]) // most_rows), 1)
    pieces = -(-pieces // at_least) * at_least
    reached, cuts = cost[allowed], [0]
    while cuts[-1] < len(allowed) - 1:
        here = cuts[-1]
        goal = reached[here] + (reached[-1] - reached[here]) / max(pieces - len(cuts) + 1, 1)
        furthest = int(np.searchsorted(allowed, allowed[here] + most_rows, side="right")) - 1
        cuts.append(here + 1 + int(np.abs(reached[here + 1 : furthest + 1] - goal).argmin()))
    return allowed[cuts]
