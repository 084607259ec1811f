"""Irreducible representations of O(3), in e3nn's notation. They are tuples, and compare equal to e3nn's."""

from __future__ import annotations

import itertools
import operator
import re
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_IRREP = re.compile(r"\s*([0-9]+)([eoy])\s*")
_ENTRY = re.compile(rf"(?:\s*([0-9]+)\s*x)?({_IRREP.pattern})")
# Of a layer's operand. The coefficients of a path take memory as the cube of its degrees.
_MOST_DEGREE, _MOST_COMPONENTS = 128, 2**24
_shortener = reprlib.Repr()
_shortener.maxstring = _shortener.maxother = 120
_shown = _shortener.repr


class Irrep(tuple[int, int]):
    """A degree `l` and a parity `p` of 1 or -1: `Irrep("1o")` or `Irrep(1, -1)`. "y" is the parity of a harmonic."""

    def __new__(cls, degree: Any, parity: int | None = None) -> Irrep:
        given = degree if parity is None else (degree, parity)
        try:
            if isinstance(given, str) and (found := _IRREP.fullmatch(given)):
                degree = int(found[1])
                parity = {"e": 1, "o": -1, "y": (-1) ** degree}[found[2]]
            else:
                degree, parity = map(operator.index, given)
        except (TypeError, ValueError):
            parity = None
        if parity not in (1, -1) or degree < 0:
            raise ValueError(f"{_shown(given)} is not an irrep. Write a degree and a parity, as in '1o' or (1, -1).")
        return super().__new__(cls, (degree, parity))

    @property
    def l(self) -> int:  # noqa: E743
        return self[0]

    @property
    def p(self) -> int:
        return self[1]

    @property
    def dim(self) -> int:
        return 2 * self.l + 1

    def __mul__(self, other: Any) -> list[Irrep]:  # type: ignore[override]
        """The irreps that the selection rules allow in a product."""
        other = Irrep(other)
        return [Irrep(degree, self.p * other.p) for degree in range(abs(self.l - other.l), self.l + other.l + 1)]

    def __rmul__(self, mul: Any) -> Irreps:  # type: ignore[override]
        return Irreps([(mul, self)])

    def __add__(self, other: Any) -> Irreps:  # type: ignore[override]
        return Irreps(self) + other

    def __repr__(self) -> str:
        return f"{self.l}{'e' if self.p == 1 else 'o'}"


class MulIrrep(NamedTuple):
    mul: int
    ir: Irrep

    @property
    def dim(self) -> int:
        return self.mul * self.ir.dim

    def __repr__(self) -> str:
        return f"{self.mul}x{self.ir}"


class Sorted(NamedTuple):
    irreps: Irreps
    p: tuple[int, ...]  # where each entry went
    inv: tuple[int, ...]  # where each entry came from


class Irreps(tuple[MulIrrep, ...]):
    """A sum of irreps with multiplicities: from a string such as "16x0e + 8x1o", pairs `(mul, irrep)`, or e3nn's."""

    def __new__(cls, irreps: Any = ()) -> Irreps:
        if isinstance(irreps, str):
            entries = irreps.split("+") if irreps.strip() else []
        elif type(irreps).__name__ == "Irrep":  # ours or e3nn's
            entries = [irreps]
        elif isinstance(irreps, Iterable):
            entries = list(irreps)
        else:
            raise TypeError(
                f"irreps are a string such as '16x0e + 8x1o' or a list of (mul, irrep), not {_shown(irreps)}."
            )
        return super().__new__(cls, (_entry(entry, irreps) for entry in entries))

    @staticmethod
    def spherical_harmonics(lmax: int, p: int = -1) -> Irreps:
        return Irreps((1, (degree, p**degree)) for degree in range(lmax + 1))

    @property
    def dim(self) -> int:
        return sum(entry.dim for entry in self)

    @property
    def num_irreps(self) -> int:
        return sum(entry.mul for entry in self)

    @property
    def ls(self) -> list[int]:
        return [ir.l for mul, ir in self for _ in range(mul)]

    @property
    def lmax(self) -> int:
        if not self.num_irreps:
            raise ValueError("empty irreps have no largest degree.")
        return max(ir.l for mul, ir in self if mul)

    def slices(self) -> list[slice]:
        """Where each entry is in a feature vector."""
        return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate((e.dim for e in self), initial=0))]

    def count(self, irrep: Any) -> int:
        return sum(mul for mul, ir in self if ir == Irrep(irrep))

    def simplify(self) -> Irreps:
        """Drops empty entries, and merges equal neighbours."""
        runs = itertools.groupby((entry for entry in self if entry.mul), key=lambda entry: entry.ir)
        return Irreps((sum(entry.mul for entry in run), ir) for ir, run in runs)

    def sort(self) -> Sorted:
        """By degree, odd before even. Equal irreps keep their order."""
        inv = tuple(sorted(range(len(self)), key=lambda n: self[n].ir))
        return Sorted(Irreps(self[n] for n in inv), tuple(sorted(range(len(self)), key=inv.__getitem__)), inv)

    def regroup(self) -> Irreps:
        return self.sort().irreps.simplify()

    def __contains__(self, irrep: Any) -> bool:
        return Irrep(irrep) in [entry.ir for entry in self]

    def __getitem__(self, at: Any) -> Any:
        found = super().__getitem__(at)
        return Irreps(found) if isinstance(at, slice) else found

    def __add__(self, other: Any) -> Irreps:
        return Irreps([*self, *Irreps(other)])

    def __mul__(self, times: Any) -> Irreps:
        return Irreps(list(self) * times)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return "+".join(map(repr, self))


def _entry(entry: Any, whole: Any) -> MulIrrep:
    try:
        if isinstance(entry, str) and (found := _ENTRY.fullmatch(entry)):
            return MulIrrep(int(found[1] or 1), Irrep(found[2]))
        mul, irrep = (1, entry) if type(entry).__name__ == "Irrep" else entry
        if operator.index(mul) >= 0:
            return MulIrrep(operator.index(mul), Irrep(irrep))
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"can't read {_shown(entry)} in the irreps {_shown(whole)}. Write a multiplicity, x, a degree and e or o, "
        "as in '16x0e + 8x1o'."
    )


def named(**operands: Any) -> Iterator[Irreps]:
    """Each as `Irreps` of a size that a layer can be built for. An error says which argument was wrong."""
    for name, irreps in operands.items():
        try:
            yield _within_limits(Irreps(irreps))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None


def _within_limits(irreps: Irreps) -> Irreps:
    if (degree := max((ir.l for _, ir in irreps), default=0)) > _MOST_DEGREE:
        raise ValueError(
            f"{_shown(irreps)} has degree {degree}, and the limit is {_MOST_DEGREE}. A multiplicity goes before an x, "
            "as in '256x0e'."
        )
    if irreps.dim > _MOST_COMPONENTS:
        raise ValueError(
            f"{_shown(irreps)} has {irreps.dim:,} components, and the limit is {_MOST_COMPONENTS:,}. Use smaller "
            "multiplicities."
        )
    return irreps
