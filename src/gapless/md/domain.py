"""One LAMMPS rank's atoms and neighbour list, as a graph."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from ..potential.graph import Graph

_INDEX_BITS = (1 << 29) - 1  # of a neighbour. LAMMPS marks special bonds in the others


def per_atom(lmp: Any, name: str, *shape: int) -> np.ndarray:
    """A view of one of LAMMPS's arrays, for the rank's own atoms and then their ghosts."""
    count = lmp.extract_setting("nall")
    return lmp.numpy.extract_atom(name, nelem=count) if count else np.zeros((0, *shape), dtype=np.int32)


class Listing(NamedTuple):
    """All that a graph depends on. LAMMPS doesn't tell when it has made a new list, so each step compares these."""

    atoms: int
    tags: bytes
    types: bytes
    neighbours: list[tuple[int, bytes]]

    @staticmethod
    def of(lmp: Any) -> "Listing":
        number = lmp.find_pair_neighlist("zero")
        lists = (lmp.get_neighlist_element_neighbors(number, n) for n in range(lmp.get_neighlist_size(number)))
        neighbours = [(atom, ctypes.string_at(start, 4 * count) if count else b"") for atom, count, start in lists]
        tags, types = (per_atom(lmp, name).astype(np.int64).tobytes() for name in ("id", "type"))
        return Listing(lmp.extract_setting("nlocal"), tags, types, neighbours)


class Domain:
    """LAMMPS has a ghost for each periodic image. The graph has one node for each atom, whichever image it meets."""

    def __init__(self, listing: Listing, kind_of_type: np.ndarray, elements: int) -> None:
        atoms = listing.atoms
        tags, types = np.frombuffer(listing.tags, np.int64), np.frombuffer(listing.types, np.int64)
        centres = np.array([atom for atom, _ in listing.neighbours], dtype=np.int64)
        receivers = np.repeat(centres, [len(each) // 4 for _, each in listing.neighbours]).astype(np.int64)
        images = np.frombuffer(b"".join(each for _, each in listing.neighbours), np.int32) & _INDEX_BITS
        is_used = np.arange(len(tags)) < atoms
        is_used[images] = True
        used = np.flatnonzero(is_used)
        # The first place with a tag is the atom itself, if it is on this rank.
        _, firsts, same = np.unique(tags[used], return_index=True, return_inverse=True)
        node_of_image = np.zeros(len(tags), dtype=np.int64)
        node_of_image[used] = np.argsort(np.argsort(firsts))[same]
        nodes = used[np.sort(firsts)]
        self.tags = tags[nodes]
        self.graph = Graph(kind_of_type[types[nodes] - 1], receivers, node_of_image[images], elements, atoms)
        self._receivers, self._images = receivers[self.graph.edge_order], images[self.graph.edge_order].astype(np.int64)

    def vectors(self, positions: np.ndarray) -> np.ndarray:
        return positions.take(self._images, 0) - positions.take(self._receivers, 0)
