"""One channel-wise path on a batch of a node's edges. The coefficients meet whatever changes least."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ....jit import CACHE_LINE, Builder, Index, Matrix, Pointer, Value, Variable, round_up, routine
from ..plan import Terms, Tree
from .immediates import Strip, Use, add_product, branches

BATCH = 8  # edges. With more, their rows evict each other from L1, and the kernel is slower
_MOST_STRIPS = 4  # side by side


class Stream(NamedTuple):
    """The row of an operand that has one for each edge, and where a block starts in it."""

    size: int
    offset: Index


class Rows(NamedTuple):
    """A block for each edge of the batch: the one at `stride` times the edge's entry in `table`, or its number."""

    matrix: Matrix
    stride: Index = 0
    table: Pointer | None = None
    is_padded: bool = True  # to whole vectors
    stream: Stream | None = None  # if this path is the one to prefetch it

    def of(self, edge: Index) -> Matrix:
        if isinstance(self.stride, int) and not self.stride:
            return self.matrix
        return self.matrix._replace(data=self.matrix.data + (self.table[edge] if self.table else edge) * self.stride)

    def at(self, channel: Index) -> "Rows":
        stream = self.stream and Stream(self.stream.size, self.stream.offset + channel)
        return self._replace(matrix=self.matrix.at(0, channel), stream=stream)


class _Prefetcher:
    """Fetches as much of later edges' rows as the loop uses of this batch's, but one whole row after the other.

    In the order of their use, the lines of a batch's rows would alternate, which makes long rows a third slower.
    """

    def __init__(self, k: Builder, rows: Rows, count: Value, channels: int) -> None:
        assert rows.stream
        self._k, self._rows, self._channels, (self._size, self._offset) = k, rows, channels, rows.stream
        done = count * self._offset
        self._edge, self._at = k.variable(done // self._size + BATCH), k.variable(done % self._size)
        self._start = k.variable(self._row())

    def _row(self) -> Value:
        return self._rows.table[self._edge] * self._rows.stride - self._offset  # type: ignore[index]

    def advance(self) -> None:
        data = self._rows.matrix.data + (self._start + self._at)
        for at in range(0, self._channels, CACHE_LINE // data.dtype.itemsize):
            data.prefetch(at, level=2)
        self._at.set(self._at + self._channels)
        with self._k.when(self._at >= self._size):
            self._at.set(self._at - self._size)
            self._edge.set(self._edge + 1)
            self._start.set(self._row())


class Spread(NamedTuple):
    """A factor over the batch. Scalars' values have a row for each component, with the edges along it."""

    source: Rows | None
    result: Rows | None
    dim: int
    is_vector: bool
    add: bool


def _pieces(k: Builder, channels: int, size: int) -> Iterator[tuple[Index, int]]:
    if channels >= size:
        with k.loop(0, channels - channels % size, size) as at:
            yield at, size
    if channels % size:
        yield channels - channels % size, channels % size


def _order(factors: tuple[Spread, ...], held: int) -> tuple[list[int], int]:
    """The vector factors but the held one, those with one component first; and the scalars."""
    others = [n for n, factor in enumerate(factors) if factor.is_vector and n != held]
    scalars = next(n for n, factor in enumerate(factors) if not factor.is_vector)
    return sorted(others, key=lambda n: (factors[n].dim > 1, factors[n].result is None)), scalars


@routine
def sum_over_edges(
    k: Builder, factors: tuple[Spread, ...], held: int, terms: Terms, channels: int, count: Value, spare: Pointer
) -> None:
    """The held node's result. Edges are the inner loop, so its sums stay in registers.

    The coefficients first meet the scalars, with the edges along the lanes. `spare` has a row for every term.
    """
    (others, scalars), lanes, dtype = _order(factors, held), k.lanes(spare.dtype), spare.dtype
    tree, result, values = terms.nested([*others, held, scalars]), factors[held].result, factors[scalars].source
    assert result and values
    leaves = branches(tree, len(others) + 1)
    folded = {id(leaf): spare + n * values.matrix.row for n, leaf in enumerate(leaves)}
    with k.loop(0, count, lanes) as edge:
        for leaf in leaves:
            total = None
            for pick, coefficient in leaf.items():
                total = add_product(total, values.matrix.at(pick).data.load(edge), coefficient)
            folded[id(leaf)].store(edge, total)  # type: ignore[arg-type]
    dim, vectors = factors[held].dim, -(-channels // lanes)
    most = max(min((k.target.registers - 2) // (dim + 2), _MOST_STRIPS), 1)
    for first, size in _pieces(k, channels, lanes * max(n for n in range(1, most + 1) if vectors % n == 0)):
        strips = [(at, size - at if size - at < lanes else None) for at in range(0, size, lanes)]
        sums = [[k.variable(k.vector(0, dtype)) for _ in strips] for _ in range(dim)]
        sources = [factors[n].source.at(first) for n in others]  # type: ignore[union-attr]
        prefetchers = [_Prefetcher(k, rows, count, size) for rows in sources if rows.stream]
        with k.loop(0, count) as edge:
            for prefetcher in prefetchers:
                prefetcher.advance()
            blocks = [(rows.of(edge), rows.is_padded) for rows in sources]
            _add_edge(tree, blocks, strips, [None] * len(strips), sums, lambda leaf: folded[id(leaf)][edge])
        for c, row in enumerate(sums):
            cell = result.matrix.at(c, first).data
            for (at, _), total in zip(strips, row, strict=True):
                cell.store(at, cell.load(at) + total)


def _add_edge(
    tree: Tree,
    blocks: list[tuple[Matrix, bool]],
    strips: list[tuple[int, int | None]],
    outer: list[Value | None],
    sums: list[list[Variable]],
    scalar: Callable[[Tree], Value],
) -> None:
    for pick, branch in tree.items():
        if blocks:
            row, is_padded = blocks[0][0].at(pick).data, blocks[0][1]
            loaded = [row.load(at, None if is_padded else count) for at, count in strips]
            products = [add_product(None, a, b) for a, b in zip(outer, loaded, strict=True)]
            _add_edge(branch, blocks[1:], strips, products, sums, scalar)
        else:
            scale = scalar(branch).broadcast(sums[0][0].lanes)
            for total, product in zip(sums[pick], outer, strict=True):
                total.set(add_product(total.get(), product, scale))


def spare_size(k: Builder, terms: Terms, dtype: torch.dtype) -> int:
    """What `sum_over_edges` and `for_each_edge` need."""
    return max(len(terms.coefficients) * round_up(BATCH, k.lanes(dtype)), k.target.l1_bytes // (4 * dtype.itemsize))


def for_each_edge(
    k: Builder, factors: tuple[Spread, ...], held: int, terms: Terms, channels: int, count: Value, spare: Pointer
) -> None:
    """The other results. The coefficients meet the held node's values once for the batch, and no edge sees them.

    Those sums take a quarter of L1 at most, so many channels go in several passes.
    """
    lanes, source = k.lanes(spare.dtype), factors[held].source
    assert source
    rest = [n for n in range(len(factors)) if n != held]
    picks = sorted(set(zip(*(terms.picks[n] for n in rest), strict=True)))
    numbers = {each: n for n, each in enumerate(picks)}
    targets = tuple(numbers[each] for each in zip(*(terms.picks[n] for n in rest), strict=True))
    plain = Terms((1.0,) * len(picks), (*zip(*picks, strict=True), tuple(range(len(picks)))))
    vectors = -(-channels // lanes)
    most = max(k.target.l1_bytes // (4 * k.target.vector_bytes * len(picks)), 1)
    width = lanes * -(-vectors // -(-vectors // most))
    met = Matrix(spare, width)
    for first, size in _pieces(k, channels, width):
        _meet(k, met, source.matrix.at(0, first), Terms(terms.coefficients, (targets, terms.picks[held])), size)
        own = [_from_channel(factors[n], first) if factors[n].is_vector else factors[n] for n in rest]
        _each_edge(k, (*own, Spread(Rows(met), None, len(picks), True, False)), plain, size, count)


def _from_channel(factor: Spread, first: Index) -> Spread:
    return factor._replace(
        source=factor.source and factor.source.at(first), result=factor.result and factor.result.at(first)
    )


@routine
def _meet(k: Builder, met: Matrix, values: Matrix, terms: Terms, channels: int) -> None:
    with k.loop(0, channels, k.lanes(met.data.dtype)) as at:
        loaded = {c: values.at(c, at).data.load() for c in sorted(set(terms.picks[1]))}
        for row, leaf in terms.nested([0, 1]).items():
            total = None
            for pick, coefficient in leaf.items():
                total = add_product(total, loaded[pick], coefficient)
            met.at(row, at).data.store(0, total)  # type: ignore[arg-type]


@routine
def _each_edge(k: Builder, factors: tuple[Spread, ...], terms: Terms, channels: int, count: Value) -> None:
    others, scalars = _order(factors, len(factors) - 1)
    order, dtype = [*others, scalars, len(factors) - 1], factors[-1].source.matrix.data.dtype  # type: ignore[union-attr]
    tree, sums = terms.nested(order), factors[scalars].result
    prefetchers = [_Prefetcher(k, rows, count, channels) for f in factors for rows in f[:2] if rows and rows.stream]
    with k.loop(0, count) as edge:
        for prefetcher in prefetchers:
            prefetcher.advance()
        uses = tuple(
            Use(f.source and f.source.of(edge), f.result and f.result.of(edge), f.dim, f.is_vector, f.add, n)
            for n, f in enumerate(factors)
        )
        cells = {(scalars, c): sums.of(edge).at(c).data for c in sorted(set(terms.picks[scalars]))} if sums else {}
        carried = {key: k.variable(cell.load()) for key, cell in cells.items()}
        for at, size in _pieces(k, channels, k.lanes(dtype)):
            tail = size if size < k.lanes(dtype) else None
            counts = [[None if not rows or rows.is_padded else tail for rows in f[:2]] for f in factors]
            strip = Strip(k, uses, order, at, carried, dtype, counts=counts, is_chained=True)
            strip.visit(tree, 0, None, False)
            strip.store()
        for key, cell in cells.items():
            cell.store(0, carried[key])
