"""The radial network inside a convolution: each edge's weights are read from a table, and never stored."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...jit import CACHE_LINE, Builder, Index, Matrix, Pointer, Value, fma, minimum
from .edges import Links
from .plan import DEGREES, Convolution

BATCH = 64  # of an atom's edges, which go through each path together


class Batch(NamedTuple):
    """What each edge of a batch reads."""

    size: Value
    intervals: Pointer  # the address of its interval of the table. One entry past the end may be read, to prefetch
    places: Pointer  # where its length lies in that interval, from -1 to 1
    slopes: Pointer  # the derivative of its place by its length
    senders: Pointer
    harmonics: Matrix

    def interval(self, edge: Index) -> Pointer:
        return self.intervals.address_at(edge).view(self.places.dtype)


class Batches:
    """`pairs` numbers each edge's pair of elements. `tables` has each pair's address, intervals and fp64 density."""

    def __init__(self, k: Builder, plan: Convolution, dtype: torch.dtype) -> None:
        self._k, self._interval_bytes = k, plan.interval_size * dtype.itemsize
        self._links = Links(k, dtype, plan.harmonic_count)
        self._senders, self._pairs, self._tables = (k.pointer(n, torch.int64) for n in ("senders", "pairs", "tables"))
        addresses, senders = k.scratch(torch.int64, BATCH + 1), k.scratch(torch.int64, BATCH)
        self._scratch = addresses, k.scratch(dtype, BATCH), k.scratch(dtype, BATCH), senders

    def of(self, atom: Value) -> Iterator[tuple[Value, Batch]]:
        """Loops over the batches of an atom's links, giving each with its first link."""
        k, links = self._k, self._links
        addresses, places, slopes, senders = self._scratch
        with k.blocks(links.starts[atom], links.stops[atom], BATCH) as (first, size):
            with k.loop(0, size) as n:
                edge = links.edges[first + n]
                table = self._tables + 3 * self._pairs[edge]
                density = table[2].view(torch.float64)
                position = links.lengths[first + n] * density
                interval = minimum(position.to(torch.int64), table[1] - 1)
                addresses[n] = addresses[n + 1] = table[0] + interval * self._interval_bytes
                places[n] = (2 * (position - interval.to(torch.float64)) - 1).to(places.dtype)
                slopes[n] = (2 * density).to(slopes.dtype)
                senders[n] = self._senders[edge]
            yield first, Batch(size, addresses, places, slopes, senders, links.harmonics.at(first))


def coefficients_of(interval: Pointer, channel: Index) -> Pointer:
    """Of the vector that starts at this channel."""
    return interval + channel * (DEGREES[interval.dtype] + 1)


def prefetch(coefficients: Pointer, vectors: int) -> None:
    """A table doesn't fit L2, and edges jump about in it."""
    size = vectors * (DEGREES[coefficients.dtype] + 1) * coefficients.k.lanes(coefficients.dtype)
    for at in range(0, size, CACHE_LINE // coefficients.dtype.itemsize):
        coefficients.prefetch(at)


def weight_and_slope(coefficients: Pointer, place: Value) -> tuple[Value, Value]:
    """A vector of weights, and their derivatives by the place. LLVM drops those if they go unused."""
    lanes, degree = coefficients.k.lanes(coefficients.dtype), DEGREES[coefficients.dtype]
    slope = coefficients.load(degree * lanes)
    weight = fma(slope, place, coefficients.load((degree - 1) * lanes))
    for power in range(degree - 2, -1, -1):
        slope = fma(slope, place, weight)
        weight = fma(weight, place, coefficients.load(power * lanes))
    return weight, slope
