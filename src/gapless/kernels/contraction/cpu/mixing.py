"""The small matrix products of paths whose weights mix channels. The weights are read where they are."""

from collections.abc import Iterator

from ....jit import Builder, Index, routine
from ....jit.tiles import Matrix

_SUMS = 8  # that keep two FMA units of four cycles busy


@routine
def mix(
    k: Builder, c: Matrix, a: Matrix, b: Matrix, rows: int, depth: int, columns: int, add: bool, unpadded: str
) -> None:
    """`c = a @ b`, or `+=`. Rows of `b` and `c` hold whole vectors, except in the one that `unpadded` names."""
    lanes, spare = k.lanes(c.data.dtype), k.target.registers - 2
    height = -(-rows // -(-rows // (spare // 2 - 1)))
    most = min(spare // (height + 1), _SUMS)
    for j, size in _pieces(k, columns, most * lanes):
        strip = [(at, size - at if size - at < lanes else None) for at in range(0, size, lanes)]
        for i, count in _pieces(k, rows, height):
            _tile(k, c.at(i, j), a.at(i), b.at(0, j), count, depth, strip, add, unpadded)


def _pieces(k: Builder, total: int, size: int) -> Iterator[tuple[Index, int]]:
    if total >= size:
        with k.loop(0, total - total % size, size) as at:
            yield at, size
    if total % size:
        yield total - total % size, total % size


def _tile(
    k: Builder,
    c: Matrix,
    a: Matrix,
    b: Matrix,
    rows: int,
    depth: int,
    strip: list[tuple[int, int | None]],
    add: bool,
    unpadded: str,
) -> None:
    """A small tile keeps several sets of sums, so that no FMA waits for the one before."""
    dtype, chains = c.data.dtype, max(min(_SUMS // (rows * len(strip)), depth // 4), 1)
    of_b, of_c = ([(at, count if unpadded == name else None) for at, count in strip] for name in "bc")
    sets = [
        [
            [k.variable(c.at(i).data.load(*at) if add and not chain else k.vector(0, dtype)) for at in of_c]
            for i in range(rows)
        ]
        for chain in range(chains)
    ]
    for first, count in _pieces(k, depth, chains):
        for chain in range(count):
            left, right = a.at(0, first + chain), [b.at(first + chain).data.load(*at) for at in of_b]
            for i, line in enumerate(sets[chain]):
                scalar = k.vector(left.at(i).data[0], dtype)
                for total, vector in zip(line, right, strict=True):
                    total.fma(scalar, vector)
    for i in range(rows):
        for n, (at, lanes) in enumerate(of_c):
            c.at(i).data.store(at, sum((sums[i][n] for sums in sets[1:]), sets[0][i][n].get()), lanes)
