"""From each edge's vector to its length and harmonics, and from their gradients back to forces."""

import functools
import operator
from collections import defaultdict

import torch

from ...jit import Builder, Matrix, Value, kernel, minimum, where
from ...jit.maths import sqrt
from .plan import Harmonic

ATOMS = 32  # of a task


class Links:
    """The edges that are within the cutoff. An atom's are from `starts[atom]` to `stops[atom]`.

    `edges` has each one's number among all edges, which are sorted by their receivers.
    """

    def __init__(self, k: Builder, dtype: torch.dtype, harmonic_count: int) -> None:
        self.starts, self.stops, self.edges = (k.pointer(name, torch.int64) for name in ("starts", "stops", "edges"))
        self.lengths = k.pointer("lengths", torch.float64)
        self.harmonics = Matrix(k.pointer("harmonics", dtype), harmonic_count)


def link_gradients(k: Builder, dtype: torch.dtype, harmonic_count: int) -> Matrix:
    """For each link, the energy's derivatives by its harmonics, and last by its length."""
    return Matrix(k.pointer("link_grads", dtype), harmonic_count + 1)


def _evaluate(k: Builder, polynomial: Harmonic, variables: list[Value]) -> Value:
    total = k.value(0, torch.float64)
    for monomial, coefficient in polynomial:
        total = total + functools.reduce(operator.mul, [variables[n] for n in monomial], coefficient)
    return total


def _derivative(polynomial: Harmonic, axis: int) -> Harmonic:
    terms: dict[tuple[int, ...], float] = defaultdict(float)
    for monomial, coefficient in polynomial:
        if axis in monomial:
            at = monomial.index(axis)
            terms[monomial[:at] + monomial[at + 1 :]] += coefficient * monomial.count(axis)
    return tuple(terms.items())


def _dot(a: list[Value], b: list[Value]) -> Value:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@kernel
def link(k: Builder, harmonics: tuple[Harmonic, ...], dtype: torch.dtype) -> None:
    """`faults` gets, for each atom, an edge that is shorter than `closest` or not finite, or else -1."""
    links, atoms = Links(k, dtype, len(harmonics)), k.integer("atoms")
    vectors, faults = Matrix(k.pointer("vectors", torch.float64), 3), k.pointer("faults", torch.int64)
    closest, cutoff = k.real("closest", torch.float64), k.real("cutoff", torch.float64)
    with k.tasks() as task, k.loop(task * ATOMS, minimum(task * ATOMS + ATOMS, atoms)) as atom:
        stop, fault = k.variable(links.starts[atom]), k.variable(-1)
        with k.loop(links.starts[atom], links.starts[atom + 1]) as edge:
            vector = [vectors.at(edge).data[axis] for axis in range(3)]
            length = sqrt(_dot(vector, vector))
            is_sound = (length >= closest) & (length < torch.inf)
            fault.set(where(is_sound, fault, edge))
            with k.when(is_sound & (length < cutoff)):
                at, inverse = stop.get(), 1 / length
                links.edges[at], links.lengths[at] = edge, length
                direction = [x * inverse for x in vector]
                for column, polynomial in enumerate(harmonics):
                    links.harmonics.at(at).data[column] = _evaluate(k, polynomial, direction).to(dtype)
                stop.set(at + 1)
        links.stops[atom], faults[atom] = stop, fault


@kernel
def link_reverse(k: Builder, harmonics: tuple[Harmonic, ...], dtype: torch.dtype) -> None:
    """Writes the gradients of the links' vectors, and each receiver's sum of `vector x gradient` as a `(3, 3)`."""
    links, atoms = Links(k, dtype, len(harmonics)), k.integer("atoms")
    given = link_gradients(k, dtype, len(harmonics))
    vectors, grads = (Matrix(k.pointer(name, torch.float64), 3) for name in ("vectors", "vector_grads"))
    strains = Matrix(k.pointer("strain_grads", torch.float64), 9)
    with k.tasks() as task, k.loop(task * ATOMS, minimum(task * ATOMS + ATOMS, atoms)) as atom:
        sums = [k.variable(k.value(0, torch.float64)) for _ in range(9)]
        with k.loop(links.starts[atom], links.stops[atom]) as at:
            edge, inverse = links.edges[at], 1 / links.lengths[at]
            vector = [vectors.at(edge).data[axis] for axis in range(3)]
            direction = [x * inverse for x in vector]
            *by_harmonics, by_length = (given.at(at).data[n].to(torch.float64) for n in range(len(harmonics) + 1))
            by_direction = [k.value(0, torch.float64)] * 3
            for polynomial, grad in zip(harmonics, by_harmonics, strict=True):
                for axis in range(3):
                    if slope := _derivative(polynomial, axis):
                        by_direction[axis] = by_direction[axis] + grad * _evaluate(k, slope, direction)
            along = by_length - _dot(by_direction, direction) * inverse  # a direction can't change along itself
            for axis in range(3):
                grads.at(edge).data[axis] = grad = by_direction[axis] * inverse + along * direction[axis]
                for other in range(3):
                    sums[3 * other + axis].fma(vector[other], grad)
        for n, total in enumerate(sums):
            strains.at(atom).data[n] = total


@kernel
def sum_forces(k: Builder) -> None:
    """A vector points from the receiver to the sender. One thread adds to both ends, so the sums repeat exactly."""
    starts, stops, edges, senders = (k.pointer(name, torch.int64) for name in ("starts", "stops", "edges", "senders"))
    grads, forces = (Matrix(k.pointer(name, torch.float64), 3) for name in ("vector_grads", "forces"))
    atoms = k.integer("atoms")
    with k.tasks(), k.loop(0, atoms) as atom, k.loop(starts[atom], stops[atom]) as at:
        edge = edges[at]
        receiver, sender = forces.at(atom).data, forces.at(senders[edge]).data
        for axis in range(3):
            grad = grads.at(edge).data[axis]
            receiver[axis] = receiver[axis] + grad
            sender[axis] = sender[axis] - grad
