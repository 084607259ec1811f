"""Channel-wise paths on a batch of a node's edges. The coefficients meet whatever changes least."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
        moved = self.vector_sources(), {n for path in self.paths for n in path.results[:-1]}
        sources, results = (
            tuple(rows.at(channel) if n in among else rows for n, rows in enumerate(side))
            for side, among in zip((self.sources, self.results), moved, strict=True)
        )
        return self._replace(sources=sources, results=results)


def spare_size(k: Builder, terms: Terms, paths: int, dtype: torch.dtype) -> int:
    """What `sum_over_edges` and `for_each_edge` need."""
    folded = paths * len(terms.coefficients) * round_up(BATCH, k.lanes(dtype))
    return max(folded, k.target.l1_bytes // (4 * dtype.itemsize))


def _pieces(k: Builder, channels: int, size: int) -> Iterator[tuple[Index, int]]:
    whole = channels - channels % size
    if whole > size:
        with k.loop(0, whole, size) as at:
            yield at, size
    elif whole:
        yield 0, size
    if channels % size:
        yield whole, channels % size


def _grouped(terms: Terms, by: int) -> dict[Picks, dict[int, dict[int, float]]]:
    """Of terms whose last two factors are the scalars and the held one: by the picks of the others, then of `by`."""
    found: Any = defaultdict(lambda: defaultdict(lambda: defaultdict(float)))
    for *picks, coefficient in sorted(zip(*terms.picks, terms.coefficients, strict=True)):
        found[tuple(picks[:-2])][picks[by]][picks[-3 - by]] += coefficient
    return found


def _combined(weights: dict[int, float], vector: Any) -> Value:
    total = None
    for pick, coefficient in weights.items():
        total = add_product(total, vector(pick), coefficient)
    return total  # type: ignore[return-value]


class _Loads:
    """One vector of channels of one edge's sources. Each is read once."""

    def __init__(self, bundle: Bundle, blocks: dict[int, Matrix], at: Index, count: int | None) -> None:
        self._bundle, self._count, self._loaded = bundle, count, dict[tuple[int, int], Value]()
        self._blocks = {n: block.at(0, at) for n, block in blocks.items()}

    def factors(self, path: Wiring, picks: Picks, but: int = -1) -> list[Value]:
        keys: Any = [key for n, key in enumerate(zip(path.sources, picks, strict=False)) if n != but]
        for n, c in keys:
            if (n, c) not in self._loaded:
                count = None if self._bundle.sources[n].is_padded else self._count
                self._loaded[n, c] = self._blocks[n].at(c).data.load(0, count)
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

    The coefficients first meet the scalars, with the edges along the lanes.
    """
    rows, lanes, dtype = _grouped(terms, -1), k.lanes(spare.dtype), spare.dtype
    by_scalars: dict[Any, list[Wiring]] = defaultdict(list)
    for path in bundle.paths:
        by_scalars[path.sources[-1]].append(path)
    keys = [(n, picks, c) for n in by_scalars for picks, row in rows.items() for c in row]
    places = {key: at * round_up(BATCH, lanes) for at, key in enumerate(keys)}
    for edge, _ in _pieces(k, round_up(BATCH, lanes), lanes):
        for n in by_scalars:
            load = functools.cache(lambda c, n=n, at=edge: bundle.sources[n].matrix.at(c, at).data.load())
            for picks, c in ((picks, c) for picks, row in rows.items() for c in row):
                (spare + edge).store(places[n, picks, c], _combined(rows[picks][c], load))
    components, vectors = sorted(set(terms.picks[-1])), -(-channels // lanes)
    most = max(min((k.target.registers - 2) // (len(components) + 2), _WIDEST // k.target.vector_bytes), 1)
    for first, size in _pieces(k, channels, lanes * max(n for n in range(1, most + 1) if vectors % n == 0)):
        strips = {at: size - at if size - at < lanes else None for at in range(0, size, lanes)}
        sums = {(c, at): k.variable(k.vector(0, dtype)) for c in components for at in strips}
        sources = {n: bundle.sources[n].at(first) for n in bundle.vector_sources()}
        prefetchers = [Prefetcher(k, each, count, size) for each in sources.values() if each.stream]
        with k.loop(0, count) as edge:
            for prefetcher in prefetchers:
                prefetcher.advance()
            blocks, folded = {n: each.of(edge) for n, each in sources.items()}, spare + edge
            loads = {at: _Loads(bundle, blocks, at, used) for at, used in strips.items()}
            totals = {key: total.get() for key, total in sums.items()}
            for picks, n in ((picks, n) for picks in rows for n in by_scalars):
                products = {
                    at: _sum_of_products(k, [each.factors(path, picks) for path in by_scalars[n]], dtype)
                    for at, each in loads.items()
                }
                for c in rows[picks]:
                    scale = k.vector(folded[places[n, picks, c]], dtype)
                    totals |= {(c, at): add_product(totals[c, at], x, scale) for at, x in products.items()}
            for key, total in sums.items():
                total.set(totals[key])
        block = held.at(0, first)
        for (c, at), total in sums.items():
            block.at(c).data.store(at, block.at(c).data.load(at) + total)


def for_each_edge(
    k: Builder, bundle: Bundle, held: Matrix, terms: Terms, channels: int, count: Value, spare: Pointer
) -> None:
    """The edges' results. The coefficients meet the held node's values once for the batch, and no edge sees them.

    Those sums take a quarter of L1 at most, so many channels go in several passes.
    """
    pattern = tuple((picks, tuple(row)) for picks, row in _grouped(terms, -2).items())
    vectors = -(-channels // k.lanes(spare.dtype))
    most = max(k.target.l1_bytes // (4 * k.target.vector_bytes * sum(len(row) for _, row in pattern)), 1)
    met = Matrix(spare, k.lanes(spare.dtype) * -(-vectors // -(-vectors // most)))
    for first, size in _pieces(k, channels, met.row):  # type: ignore[arg-type]
        _meet(k, met, held.at(0, first), terms, size)
        _each_edge(k, bundle.at(first), met, pattern, size, count)


@routine
def _meet(k: Builder, met: Matrix, held: Matrix, terms: Terms, channels: int) -> None:
    with k.loop(0, channels, k.lanes(met.data.dtype)) as at:
        target, source = met.at(0, at), held.at(0, at)
        load = functools.cache(lambda c: source.at(c).data.load())
        for n, weights in enumerate(weights for row in _grouped(terms, -2).values() for weights in row.values()):
            target.at(n).data.store(0, _combined(weights, load))


Pattern = tuple[tuple[Picks, tuple[int, ...]], ...]  # with the scalars' components: what each row of `met` is for


@routine
def _each_edge(k: Builder, bundle: Bundle, met: Matrix, pattern: Pattern, channels: int, count: Value) -> None:
    lanes, scalars = k.lanes(met.data.dtype), {path.results[-1] for path in bundle.paths} - {None}
    prefetchers = [Prefetcher(k, rows, count, channels) for rows in bundle.sources + bundle.results if rows.stream]
    with k.loop(0, count) as edge:
        for prefetcher in prefetchers:
            prefetcher.advance()
        sources, results = ([rows.of(edge) for rows in side] for side in (bundle.sources, bundle.results))
        cells: Any = {(n, j): results[n].at(j).data for _, row in pattern for j in row for n in scalars}  # type: ignore[index]
        carried = {key: k.variable(cell.load()) for key, cell in cells.items()}
        for at, size in _pieces(k, channels, lanes):
            strip = _Strip(k, bundle, sources, results, at, size if size < lanes else None)
            totals = strip.run(met.at(0, at), pattern, {key: total.get() for key, total in carried.items()})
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
        self._wanted = [(path, f, n) for path in bundle.paths for f, n in enumerate(path.results[:-1]) if n is not None]
        self._results = {n: results[n].at(0, at) for _, _, n in self._wanted}

    def run(self, met: Matrix, pattern: Pattern, totals: dict[Any, Value]) -> dict[Any, Value]:
        """Writes the vectors' results, each as soon as it is whole. Returns the scalars' new `totals`."""
        k, dtype, paths, sums = self._k, met.data.dtype, self._bundle.paths, dict[tuple[int, int], Value]()
        last = {(n, picks[f]): picks for picks, _ in pattern for _, f, n in self._wanted}
        scalar = functools.cache(lambda n, j: k.vector(self._sources[n].at(j).data[0], dtype))
        for picks, row in pattern:
            inner: dict[Any, Any] = dict.fromkeys(path.sources[-1] for path, _, _ in self._wanted)
            outer = {
                n: _sum_of_products(k, [self._loads.factors(p, picks) for p in paths if p.results[-1] == n], dtype)
                for n in dict.fromkeys(path.results[-1] for path in paths)
                if n is not None
            }
            for j in row:
                vector, met = met.data.load(), met.at(1)
                inner = {n: add_product(total, scalar(n, j), vector) for n, total in inner.items()}
                totals |= {(n, j): add_product(totals[n, j], product, vector) for n, product in outer.items()}
            products = defaultdict(list)
            for path, f, n in self._wanted:
                products[n, picks[f]].append([*self._loads.factors(path, picks, f), inner[path.sources[-1]]])
            for key, each in products.items():
                if last[key] == picks:
                    self._store(*key, each, sums.get(key))
                else:
                    sums[key] = _sum_of_products(k, each, dtype, sums.get(key))
        for n, c in {(n, c): None for _, f, n in self._wanted for c in range(self._bundle.dims[f])}:
            if (n, c) not in last and not self._bundle.adds[n]:
                self._store(n, c, [], k.vector(0, dtype))
        return totals

    def _store(self, n: int, c: int, products: list[list[Value]], total: Value | None) -> None:
        cell, count = self._results[n].at(c).data, None if self._bundle.results[n].is_padded else self._count
        if self._bundle.adds[n]:
            total = add_product(total, None, cell.load(0, count))
        cell.store(0, _sum_of_products(self._k, products, cell.dtype, total), count)
