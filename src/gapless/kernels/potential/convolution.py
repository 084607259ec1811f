"""A convolution with its radial network and the linear layer after it. Messages never leave scratch memory."""

from collections import defaultdict

import torch

from ...jit import Builder, Matrix, Pointer, described_kernel, routine
from ...jit.tiles import clear_tile, new_tile
from ..contraction.cpu.immediates import add_product
from .groups import Groups, rows
from .linear import add_products
from .plan import GROUP, Convolution, Path
from .radial import BATCH, Batch, Batches, coefficients_of, prefetch, weight_and_slope


@described_kernel
def convolve(k: Builder, plan: Convolution, dtype: torch.dtype) -> None:
    """`out += messages @ weights`, where an atom's message is the sum over its links."""
    groups, products, batches = Groups(k, dtype), k.pointer("products", torch.int64), Batches(k, plan, dtype)
    x, out = Matrix(k.pointer("x", dtype), plan.x_size), rows(k, "out", dtype)
    messages = Matrix(k.scratch(dtype, GROUP * plan.message_size), k.value(plan.message_size, torch.int64))
    harmonics = new_tile(k, dtype, plan.harmonic_count, BATCH)
    factors = new_tile(k, dtype, max(len(_by_x_and_message(path)) for path in plan.paths), BATCH)
    clear_tile(k, harmonics, plan.harmonic_count)  # leftovers past a batch's end could be slow denormals
    with k.tasks() as number:
        group = groups[number]
        clear_tile(k, messages, group.size)
        with k.loop(0, group.size) as n:
            for _, batch in batches.of(group.first + n):
                with k.loop(0, batch.size) as edge:
                    for column in range(plan.harmonic_count):
                        harmonics.at(column).data[edge] = batch.harmonics.at(edge).data[column]
                for path in plan.paths:
                    _weigh_harmonics(k, factors, harmonics, batch, path)
                    _sum_path(k, messages.at(n).data, x, factors, batch, path)
        add_products(k, out.at(group.first), messages, group.size, group.weights, products)


def _by_x_and_message(path: Path) -> dict[tuple[int, int], dict[int, float]]:
    """For each component of x and of the message, the coefficients of the harmonics that join them."""
    found: dict[tuple[int, int], dict[int, float]] = defaultdict(dict)
    for of_x, of_harmonics, of_message, coefficient in zip(*path.terms.picks, path.terms.coefficients, strict=True):
        found[of_x, of_message][path.harmonics[of_harmonics]] = coefficient
    return dict(sorted(found.items()))


def _weigh_harmonics(k: Builder, factors: Matrix, harmonics: Matrix, batch: Batch, path: Path) -> None:
    """Multiplies the coefficients into the harmonics, which all channels share, with the edges along the lanes."""
    with k.loop(0, batch.size, k.lanes(factors.data.dtype)) as edge:
        for row, coefficients in enumerate(_by_x_and_message(path).values()):
            total = None
            for column, coefficient in coefficients.items():
                total = add_product(total, harmonics.at(column).data.load(edge), coefficient)
            factors.at(row).data.store(edge, total)  # type: ignore[arg-type]


@routine
def _sum_path(k: Builder, message: Pointer, x: Matrix, factors: Matrix, batch: Batch, path: Path) -> None:
    """The edges are the inner loop, so the sums stay in registers. Several vectors of channels share each broadcast."""
    dtype = message.dtype
    lanes, components = k.lanes(dtype), range(path.message.dim)
    most = max(min((k.target.registers - 2) // (path.message.dim + 2), 4), 1)
    for first, size in k.pieces(path.x.width, most * lanes):
        strip, target = range(0, size, lanes), message + path.message.offset + first
        sums = {(m, at): k.variable(target.load(m * path.message.stride + at)) for m in components for at in strip}
        with k.loop(0, batch.size) as edge:
            table = coefficients_of(batch.interval(edge), first + path.weights).in_register()
            prefetch(coefficients_of(table, size), len(strip))
            place = k.vector(batch.places[edge], dtype)
            weights = [weight_and_slope(coefficients_of(table, at), place)[0] for at in strip]
            sender = x.at(batch.senders[edge], first + path.x.offset).data.in_register()
            of_edge = (factors.data + edge).in_register()
            weighted = {}
            for row, (of_x, of_message) in enumerate(_by_x_and_message(path)):
                if of_x not in weighted:
                    loaded = [sender.load(of_x * path.x.stride + at) for at in strip]
                    weighted[of_x] = [value * weight for value, weight in zip(loaded, weights, strict=True)]
                factor = k.vector(of_edge[row * BATCH], dtype)
                for at, value in zip(strip, weighted[of_x], strict=True):
                    sums[of_message, at].fma(value, factor)
        for (m, at), total in sums.items():
            target.store(m * path.message.stride + at, total)
