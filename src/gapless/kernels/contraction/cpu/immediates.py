"""One path as straight-line code, with its coefficients as constants."""

from collections import defaultdict
from typing import Any, NamedTuple

from ....jit import Builder, Index, Matrix, Pointer, Value, Variable, fma, routine
from ..plan import Terms, Tree


class Use(NamedTuple):
    """A factor as a path sees it: a row for each component. Scalars are read one by one, and summed as vectors."""

    source: Matrix | None
    result: Matrix | None
    dim: int
    is_vector: bool
    add: bool  # to what the result holds, rather than replace it
    twin: int  # the first factor that has the same result


@routine
def with_immediates(k: Builder, uses: tuple[Use, ...], terms: Terms, width: int, spare: Pointer) -> None:
    """Computes one path's results for one sample, by Horner's rule over its factors.

    Scalars are innermost: the coefficients are multiplied into them once, and each nonzero that is left costs one
    vector FMA. The factors that have a result are outermost, where they share the inner sums. `spare` has room for
    every term.
    """
    order = sorted(
        range(len(uses)),
        key=lambda factor: (not uses[factor].is_vector, uses[factor].dim > 1, uses[factor].result is None),
    )
    tree, last, lanes = terms.nested(order), uses[order[-1]], k.lanes(spare.dtype)
    folded: dict[int, int] = {}
    if not last.is_vector and last.source and any(uses[factor].result for factor in order[:-1]):
        for at, branch in enumerate(_branches(tree, len(order) - 1)):
            total = None
            for pick, coefficient in branch.items():
                total = add_product(total, last.source.at(pick).data[0], coefficient)
            spare[at], folded[id(branch)] = total, at  # type: ignore[assignment]
    carried = {
        (factor, component): k.variable(use.result.at(component).data.load() if use.add else k.vector(0, spare.dtype))
        for factor, use in enumerate(uses)
        if use.result and not use.is_vector and use.twin == factor
        for component in range(use.dim)
    }
    with k.loop(0, width, lanes) as channel:
        strip = _Strip(k, uses, order, channel, carried, spare, folded)
        strip.visit(tree, 0, None, False)
        strip.store()
    for (factor, component), total in carried.items():
        uses[factor].result.at(component).data.store(0, total)  # type: ignore[union-attr]


def _branches(tree: Tree, depth: int) -> list[Tree]:
    return [found for branch in tree.values() for found in _branches(branch, depth - 1)] if depth else [tree]


def add_product(total: Value | None, a: Value | None, b: Value | float) -> Any:
    """`total + a * b`, where None stands for a total of 0 and for an `a` of 1."""
    if a is None:
        return b if total is None else total + b
    return a * b if total is None else fma(a, b, total)


class _Strip:
    """One vector of channels."""

    def __init__(
        self,
        k: Builder,
        uses: tuple[Use, ...],
        order: list[int],
        at: Index,
        carried: dict[tuple[int, int], Variable],
        spare: Pointer,
        folded: dict[int, int],
    ) -> None:
        self._k, self._uses, self._order, self._carried = k, uses, order, carried
        self._spare, self._folded = spare, folded
        self._sources = [use.source and use.source.at(0, at if use.is_vector else 0) for use in uses]
        self._results = [use.result and use.result.at(0, at) for use in uses]
        self._loaded: dict[tuple[int, int], Value] = {}
        self._sums: dict[tuple[int, int], Value | None] = defaultdict(lambda: None)

    def visit(self, tree: Tree, level: int, outer: Value | None, is_needed: bool) -> Any:
        """Adds to the results of the factors from `level` on. `outer` is the product of those before them.

        Returns the sum of the tree's terms over those factors, if it `is_needed`.
        """
        factor, deeper = self._order[level], any(self._uses[later].result for later in self._order[level + 1 :])
        use, total = self._uses[factor], None
        summed = is_needed and id(tree) not in self._folded
        for pick, branch in tree.items() if summed or use.result or deeper else ():
            inner = branch
            if level + 1 < len(self._order):
                reach = add_product(None, outer, self._value(factor, pick)) if deeper else None
                inner = self.visit(branch, level + 1, reach, summed or use.result is not None)
            if use.result:
                self._sums[use.twin, pick] = add_product(self._start(use.twin, pick), outer, inner)
            if summed:
                total = add_product(total, self._value(factor, pick), inner)
        if is_needed and not summed:
            return self._k.vector(self._spare[self._folded[id(tree)]], self._spare.dtype)
        return total

    def store(self) -> None:
        for key, carried in self._carried.items():
            if (total := self._sums[key]) is not None:  # added last, so that strips don't wait for each other
                carried.set(carried + total)
        for factor, (use, result) in enumerate(zip(self._uses, self._results, strict=True)):
            for component in range(use.dim) if result and use.is_vector and use.twin == factor else ():
                if (total := self._sums[factor, component]) is not None or not use.add:
                    result.at(component).data.store(0, self._k.vector(0 if total is None else total, self._spare.dtype))  # type: ignore[union-attr]

    def _start(self, factor: int, component: int) -> Value | None:
        if self._sums[factor, component] is None and self._uses[factor].add and self._uses[factor].is_vector:
            return self._results[factor].at(component).data.load()  # type: ignore[union-attr]
        return self._sums[factor, component]

    def _value(self, factor: int, component: int) -> Value:
        if (factor, component) not in self._loaded:
            cell = self._sources[factor].at(component).data  # type: ignore[union-attr]
            self._loaded[factor, component] = (
                cell.load() if self._uses[factor].is_vector else self._k.vector(cell[0], cell.dtype)
            )
        return self._loaded[factor, component]
