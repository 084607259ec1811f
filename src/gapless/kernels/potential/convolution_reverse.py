"""The reverse pass of a convolution: from the gradient of its linear layer's output to those of x and of the links."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...jit import Builder, Index, Matrix, Pointer, Value, Variable, described_kernel, routine
from ...jit.tiles import clear_tile
from ..contraction.cpu.immediates import add_product
from .edges import link_gradients
from .groups import Groups, rows
from .linear import add_products
from .plan import GROUP, Convolution, Path
from .radial import Batch, Batches, coefficients_of, prefetch, weight_and_slope

Paths = tuple[Path, ...]


class _SenderGrads(NamedTuple):
    data: Matrix
    slots: Pointer  # each atom's row in `data`


@described_kernel
def convolve_reverse(k: Builder, plan: Convolution, dtype: torch.dtype, needs_x: bool) -> None:
    """A task is a run of groups, from `parts[task]` on. It adds to rows of `x_grads` that no other task has."""
    groups, products, batches = Groups(k, dtype), k.pointer("products", torch.int64), Batches(k, plan, dtype)
    x, out_grads = Matrix(k.pointer("x", dtype), plan.x_size), rows(k, "out_grads", dtype)
    x_grads, slots = Matrix(k.pointer("x_grads", dtype), plan.x_size), rows(k, "slots", torch.int64)
    link_grads, parts = link_gradients(k, dtype, plan.harmonic_count), k.pointer("parts", torch.int64)
    message_grads = Matrix(k.scratch(dtype, GROUP * plan.message_size), k.value(plan.message_size, torch.int64))
    passes = _by_degree(plan.paths)
    weighted = k.scratch(dtype, max(_weighted_size(paths) for paths in passes))
    with k.tasks() as task, k.loop(parts[task], parts[task + 1]) as number:
        group, sender_grads = groups[number], _SenderGrads(x_grads, slots.at(task).data) if needs_x else None
        clear_tile(k, message_grads, group.size)
        add_products(k, message_grads, out_grads.at(group.first), group.size, group.weights, products)
        with k.loop(0, group.size) as n:
            for first, batch in batches.of(group.first + n):
                for paths in passes:
                    _weigh_gradient(k, weighted, message_grads.at(n).data, paths)
                    _each_edge(k, link_grads.at(first), sender_grads, x, weighted, batch, paths)


def _by_degree(paths: Paths) -> list[Paths]:
    """A pass over the edges takes one degree of harmonics, so that their gradients fit the registers."""
    ordered = sorted(paths, key=lambda path: (path.harmonics.start, path.x))
    return [tuple(same) for _, same in itertools.groupby(ordered, key=lambda path: path.harmonics)]


def _by_x(paths: Paths) -> list[tuple[int, Paths]]:
    """Paths on one block of x share its loads and stores. Each such set comes with its start in `weighted`."""
    found, start = [], 0
    for _, group in itertools.groupby(paths, key=lambda path: path.x):
        same = tuple(group)
        found.append((start, same))
        start += _weighted_size(same)
    return found


def _by_x_and_harmonic(path: Path) -> dict[tuple[int, int], dict[int, float]]:
    """For each component of x and each harmonic, the coefficients of the message's components."""
    found: dict[tuple[int, int], dict[int, float]] = defaultdict(dict)
    for of_x, of_harmonics, of_message, coefficient in zip(*path.terms.picks, path.terms.coefficients, strict=True):
        found[of_x, path.harmonics[of_harmonics]][of_message] = coefficient
    return dict(sorted(found.items()))


def _row_count(paths: Sequence[Path]) -> int:
    return sum(len(_by_x_and_harmonic(path)) for path in paths)


def _weighted_size(paths: Sequence[Path]) -> int:
    return sum(len(_by_x_and_harmonic(path)) * path.x.width for path in paths)


@routine
def _weigh_gradient(k: Builder, weighted: Pointer, message_grad: Pointer, paths: Paths) -> None:
    """Multiplies the coefficients into the message's gradient, which all edges share. Rows are in the order of use."""
    lanes = k.lanes(weighted.dtype)
    for start, same in _by_x(paths):
        with k.loop(0, same[0].x.width, lanes) as channel:
            target, source = weighted + start + channel * _row_count(same), message_grad + channel
            for path in same:
                grads = [source.load(path.message.offset + m * path.message.stride) for m in range(path.message.dim)]
                for coefficients in _by_x_and_harmonic(path).values():
                    total = None
                    for of_message, coefficient in coefficients.items():
                        total = add_product(total, grads[of_message], coefficient)
                    target.store(0, total)  # type: ignore[arg-type]
                    target += lanes


@routine
def _each_edge(
    k: Builder,
    link_grads: Matrix,
    sender_grads: _SenderGrads | None,
    x: Matrix,
    weighted: Pointer,
    batch: Batch,
    paths: Paths,
) -> None:
    dtype, harmonics = weighted.dtype, paths[0].harmonics
    with k.loop(0, batch.size) as edge:
        by_place = k.variable(k.vector(0, dtype))
        by_harmonics = {column: k.variable(k.vector(0, dtype)) for column in harmonics if len(harmonics) > 1}
        sender = batch.senders[edge]
        source = x.at(sender).data
        target = sender_grads.data.at(sender_grads.slots[sender]).data if sender_grads else None
        reads = _Edge(batch, edge, harmonics)
        for start, same in _by_x(paths):
            block = same[0].x
            with k.loop(0, block.width, k.lanes(dtype)) as channel:
                places = [block.offset + component * block.stride for component in range(block.dim)]
                values = [(source + channel).load(place) for place in places]
                grads: list[Value | None] = [(target + channel).load(place) if target else None for place in places]
                rows = weighted + start + channel * _row_count(same)
                for path in same:
                    reads.add_path(path, channel, rows, values, grads, by_place, by_harmonics)
                    rows += _row_count([path]) * k.lanes(dtype)
                if target:
                    for place, grad in zip(places, grads, strict=True):
                        (target + channel).store(place, grad)  # type: ignore[arg-type]
        totals = link_grads.at(edge).data
        for column, total in by_harmonics.items():
            totals[column] = totals[column] + total.reduce(Value.__add__)
        last = link_grads.row - 1
        totals[last] = totals[last] + by_place.reduce(Value.__add__) * batch.slopes[edge]


class _Edge:
    """What one edge reads for all of its channels."""

    def __init__(self, batch: Batch, edge: Value, harmonics: range) -> None:
        k, dtype = edge.k, batch.places.dtype
        self._interval, self._next_interval = batch.interval(edge), batch.interval(edge + 1)
        self._place = k.vector(batch.places[edge], dtype)
        self._harmonics = {column: k.vector(batch.harmonics.at(edge).data[column], dtype) for column in harmonics}

    def add_path(
        self,
        path: Path,
        channel: Index,
        weighted: Pointer,
        x: list[Value],
        x_grads: list[Value | None],
        by_place: Variable,
        by_harmonics: dict[int, Variable],
    ) -> None:
        """Adds one vector of one path's channels to the three gradients."""
        lanes = weighted.k.lanes(weighted.dtype)
        prefetch(coefficients_of(self._next_interval, channel + path.weights), 1)
        table = coefficients_of(self._interval, channel + path.weights)
        weight, slope = weight_and_slope(table, self._place)
        by_weight = None
        for of_x, cells in itertools.groupby(enumerate(_by_x_and_harmonic(path)), key=lambda cell: cell[1][0]):
            weighted_x, by_weighted_x = weight * x[of_x], None
            for row, (_, column) in cells:
                grad = weighted.load(row * lanes)
                by_weighted_x = add_product(by_weighted_x, grad, self._harmonics[column])
                if by_harmonics:
                    by_harmonics[column].fma(grad, weighted_x)
            x_grads[of_x] = add_product(x_grads[of_x], weight, by_weighted_x)  # type: ignore[arg-type]
            by_weight = add_product(by_weight, x[of_x], by_weighted_x)  # type: ignore[arg-type]
        by_place.fma(by_weight, slope)  # type: ignore[arg-type]
