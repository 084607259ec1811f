"""Channel-wise paths on a batch of one node's edges.

The *held* node is the one whose edges these are. The coefficients are first multiplied into the operand that the inner
loop doesn't change: an edge's scalars in `sum_over_edges`, and the held node's values in `for_each_edge`.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ....jit import CACHE_LINE, Builder, Index, Matrix, Pointer, Value, round_up, routine
from ..plan import Terms
from .immediates import add_product
from .rows import BATCH, Prefetcher, Rows

_WIDEST = 2 * CACHE_LINE  # bytes of an edge's channels in one step. With more, its prefetches come in bursts
Picks = tuple[int, ...]  # a component of each of an edge's vector factors


class Wiring(NamedTuple):
    """For each of an edge's factors, the vectors first and the scalars last: the number of its source and result."""

    sources: tuple[int | None, ...]
    results: tuple[int | None, ...]


class Bundle(NamedTuple):
    """Paths that differ only in their operands, as the product rule gives them. They share their loads and sums.

    The values of scalars have a row for each component, with the edges along it. Their results are sums of vectors.
    """

    paths: tuple[Wiring, ...]
    sources: tuple[Rows, ...]
    results: tuple[Rows, ...]
    adds: tuple[bool, ...]  # whether a result is added to, rather than replaced
    dims: tuple[int, ...]  # of the edge's factors

    def vector_sources(self) -> list[int]:
        return sorted({n for path in self.paths for n in path.sources[:-1] if n is not None})

    def at(self, channel: Index) -> "Bundle":
        """The same bundle, with its vectors starting at this channel."""
        vector_sources, vector_results = self.vector_sources(), {n for path in self.paths for n in path.results[:-1]}
        sources = tuple(rows.at(channel) if n in vector_sources else rows for n, rows in enumerate(self.sources))
        results = tuple(rows.at(channel) if n in vector_results else rows for n, rows in enumerate(self.results))
        return self._replace(sources=sources, results=results)


def spare_size(k: Builder, terms: Terms, paths: int, dtype: torch.dtype) -> int:
    """The elements of scratch memory that `sum_over_edges` and `for_each_edge` need as `spare`."""
    folded = paths * len(terms.coefficients) * round_up(BATCH, k.lanes(dtype))
    return max(folded, k.target.l1_bytes // (4 * dtype.itemsize))


def _grouped(terms: Terms, held_first: bool) -> dict[Picks, dict[int, dict[int, float]]]:
    """The coefficients by component: `[vectors'][held node's][scalars']`, or else with the last two swapped."""
    found: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(float)))
    for *vectors, scalar, held, coefficient in sorted(zip(*terms.picks, terms.coefficients, strict=True)):
        if held_first:
            found[tuple(vectors)][held][scalar] += coefficient
        else:
            found[tuple(vectors)][scalar][held] += coefficient
    return found


def _weighted_sum(weights: dict[int, float], load_component: Callable[[int], Value]) -> Value:
    total = None
    for pick, coefficient in weights.items():
        total = add_product(total, load_component(pick), coefficient)
    return total  # type: ignore[return-value]


class _Loads:
    """One vector of channels of one edge's sources. Each is read once."""

    def __init__(self, bundle: Bundle, blocks: dict[int, Matrix], at: Index, count: int | None) -> None:
        self._bundle, self._count, self._loaded = bundle, count, dict[tuple[int, int], Value]()
        self._blocks = {n: block.at(0, at) for n, block in blocks.items()}

    def factors(self, path: Wiring, picks: Picks, without: int | None = None) -> list[Value]:
        """The picked component of each of a path's vector factors."""
        keys: Any = [key for factor, key in enumerate(zip(path.sources, picks, strict=False)) if factor != without]
        for source, component in keys:
            if (source, component) not in self._loaded:
                count = None if self._bundle.sources[source].is_padded else self._count
                self._loaded[source, component] = self._blocks[source].at(component).data.load(0, count)
        return [self._loaded[key] for key in keys]


def _sum_of_products(k: Builder, products: Sequence[list[Value]], dtype: torch.dtype, total: Any = None) -> Value:
    for *first, last in (factors or [k.vector(1, dtype)] for factors in products):
        total = add_product(total, functools.reduce(operator.mul, first) if first else None, last)
    return total


@routine
def sum_over_edges(
    k: Builder, bundle: Bundle, held: Matrix, terms: Terms, channels: int, count: Value, spare: Pointer
) -> None:
    """Adds to the held node's result. Edges are the inner loop, so its sums stay in registers.

    First the coefficients are multiplied into the scalars, with the edges along the lanes, and kept in `spare`.
    """
    coefficients, lanes, dtype = _grouped(terms, held_first=True), k.lanes(spare.dtype), spare.dtype
    by_scalars: dict[Any, list[Wiring]] = defaultdict(list)
    for path in bundle.paths:
        by_scalars[path.sources[-1]].append(path)
    keys = [
        (source, picks, component) for source in by_scalars for picks, row in coefficients.items() for component in row
    ]
    places = {key: at * round_up(BATCH, lanes) for at, key in enumerate(keys)}
    for edge, _ in k.pieces(round_up(BATCH, lanes), lanes):
        for source in by_scalars:
            load = functools.cache(
                lambda component, source=source, at=edge: bundle.sources[source].matrix.at(component, at).data.load()
            )
            for picks, component in ((picks, component) for picks, row in coefficients.items() for component in row):
                (spare + edge).store(
                    places[source, picks, component], _weighted_sum(coefficients[picks][component], load)
                )
    components, vectors = sorted(set(terms.picks[-1])), -(-channels // lanes)
    most = max(min((k.target.registers - 2) // (len(components) + 2), _WIDEST // k.target.vector_bytes), 1)
    for first, size in k.pieces(channels, lanes * max(each for each in range(1, most + 1) if vectors % each == 0)):
        strips = {at: size - at if size - at < lanes else None for at in range(0, size, lanes)}
        sums = {(component, at): k.variable(k.vector(0, dtype)) for component in components for at in strips}
        sources = {source: bundle.sources[source].at(first) for source in bundle.vector_sources()}
        prefetchers = [Prefetcher(k, each, count, size) for each in sources.values() if each.stream]
        with k.loop(0, count) as edge:
            for prefetcher in prefetchers:
                prefetcher.advance()
            blocks, folded = {source: each.of(edge) for source, each in sources.items()}, spare + edge
            loads = {at: _Loads(bundle, blocks, at, used) for at, used in strips.items()}
            totals = {key: total.get() for key, total in sums.items()}
            for picks, source in ((picks, source) for picks in coefficients for source in by_scalars):
                products = {
                    at: _sum_of_products(k, [each.factors(path, picks) for path in by_scalars[source]], dtype)
                    for at, each in loads.items()
                }
                for component in coefficients[picks]:
                    scale = k.vector(folded[places[source, picks, component]], dtype)
                    totals |= {
                        (component, at): add_product(totals[component, at], x, scale) for at, x in products.items()
                    }
            for key, total in sums.items():
                total.set(totals[key])
        block = held.at(0, first)
        for (component, at), total in sums.items():
            block.at(component).data.store(at, block.at(component).data.load(at) + total)


def for_each_edge(
    k: Builder, bundle: Bundle, held: Matrix, terms: Terms, channels: int, count: Value, spare: Pointer
) -> None:
    """Writes each edge's results. The coefficients are multiplied into the held node's values once for the batch.

    Those weighted sums may take a quarter of L1, so many channels go in several passes.
    """
    pattern = tuple((picks, tuple(row)) for picks, row in _grouped(terms, held_first=False).items())
    vectors = -(-channels // k.lanes(spare.dtype))
    most = max(k.target.l1_bytes // (4 * k.target.vector_bytes * sum(len(row) for _, row in pattern)), 1)
    passes = -(-vectors // most)
    width = k.lanes(spare.dtype) * -(-vectors // passes)
    weighted = Matrix(spare, width)
    for first, size in k.pieces(channels, width):
        _weigh_held(k, weighted, held.at(0, first), terms, size)
        _each_edge(k, bundle.at(first), weighted, pattern, size, count)


@routine
def _weigh_held(k: Builder, weighted: Matrix, held: Matrix, terms: Terms, channels: int) -> None:
    """Fills a row of `weighted` for each entry of the pattern, with a weighted sum of the held node's components."""
    rows = [weights for by_scalar in _grouped(terms, held_first=False).values() for weights in by_scalar.values()]
    with k.loop(0, channels, k.lanes(weighted.data.dtype)) as at:
        target, source = weighted.at(0, at), held.at(0, at)
        load = functools.cache(lambda c: source.at(c).data.load())
        for n, weights in enumerate(rows):
            target.at(n).data.store(0, _weighted_sum(weights, load))


# For each choice of the vectors' components, the scalars' components that have a nonzero coefficient with it.
Pattern = tuple[tuple[Picks, tuple[int, ...]], ...]


@routine
def _each_edge(k: Builder, bundle: Bundle, weighted: Matrix, pattern: Pattern, channels: int, count: Value) -> None:
    lanes = k.lanes(weighted.data.dtype)
    scalars = {path.results[-1] for path in bundle.paths if path.results[-1] is not None}
    prefetchers = [Prefetcher(k, rows, count, channels) for rows in bundle.sources + bundle.results if rows.stream]
    with k.loop(0, count) as edge:
        for prefetcher in prefetchers:
            prefetcher.advance()
        sources, results = ([rows.of(edge) for rows in side] for side in (bundle.sources, bundle.results))
        cells = {
            (result, component): results[result].at(component).data
            for _, row in pattern
            for component in row
            for result in scalars
        }
        carried = {key: k.variable(cell.load()) for key, cell in cells.items()}
        for at, size in k.pieces(channels, lanes):
            strip = _Strip(k, bundle, sources, results, at, size if size < lanes else None)
            totals = strip.run(weighted.at(0, at), pattern, {key: total.get() for key, total in carried.items()})
            for key, total in carried.items():
                total.set(totals[key])
        for key, cell in cells.items():
            cell.store(0, carried[key])


class _Strip:
    """One vector of channels of one edge."""

    def __init__(
        self, k: Builder, bundle: Bundle, sources: list[Matrix], results: list[Matrix], at: Index, count: int | None
    ) -> None:
        self._k, self._bundle, self._sources, self._count = k, bundle, sources, count
        self._loads = _Loads(bundle, {n: sources[n] for n in bundle.vector_sources()}, at, count)
        self._wanted = [
            (path, factor, result)
            for path in bundle.paths
            for factor, result in enumerate(path.results[:-1])
            if result is not None
        ]
        self._results = {result: results[result].at(0, at) for _, _, result in self._wanted}

    def run(self, weighted: Matrix, pattern: Pattern, totals: dict[Any, Value]) -> dict[Any, Value]:
        """Writes the vectors' results, each as soon as it is whole. Returns the scalars' new `totals`."""
        k, dtype = self._k, weighted.data.dtype
        last_picks = {(result, picks[factor]): picks for picks, _ in pattern for _, factor, result in self._wanted}
        scalar = functools.cache(lambda source, component: k.vector(self._sources[source].at(component).data[0], dtype))
        partial: dict[tuple[int, int], Value] = {}
        for picks, scalar_components in pattern:
            times_scalars: dict[Any, Any] = dict.fromkeys(path.sources[-1] for path, _, _ in self._wanted)
            of_vectors = self._products_of_vectors(picks, dtype)
            for component in scalar_components:
                held, weighted = weighted.data.load(), weighted.at(1)
                for source, total in times_scalars.items():
                    times_scalars[source] = add_product(total, scalar(source, component), held)
                for result, product in of_vectors.items():
                    totals[result, component] = add_product(totals[result, component], product, held)
            products = defaultdict(list)
            for path, factor, result in self._wanted:
                others = self._loads.factors(path, picks, without=factor)
                products[result, picks[factor]].append([*others, times_scalars[path.sources[-1]]])
            for cell, each in products.items():
                if last_picks[cell] == picks:
                    self._store(*cell, each, partial.get(cell))
                else:
                    partial[cell] = _sum_of_products(k, each, dtype, partial.get(cell))
        for result, dim in {result: self._bundle.dims[factor] for _, factor, result in self._wanted}.items():
            for component in range(dim):
                if (result, component) not in last_picks and not self._bundle.adds[result]:  # no term reaches it
                    self._store(result, component, [], k.vector(0, dtype))
        return totals

    def _products_of_vectors(self, picks: Picks, dtype: torch.dtype) -> dict[int, Value]:
        """For each result of scalars: the product of the vector factors, summed over the paths that have it."""
        by_result = defaultdict(list)
        for path in self._bundle.paths:
            if path.results[-1] is not None:
                by_result[path.results[-1]].append(self._loads.factors(path, picks))
        return {result: _sum_of_products(self._k, products, dtype) for result, products in by_result.items()}

    def _store(self, result: int, component: int, products: list[list[Value]], total: Value | None) -> None:
        cell = self._results[result].at(component).data
        count = None if self._bundle.results[result].is_padded else self._count
        if self._bundle.adds[result]:
            total = add_product(total, None, cell.load(0, count))
        cell.store(0, _sum_of_products(self._k, products, cell.dtype, total), count)
