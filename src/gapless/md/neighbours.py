"""A neighbour list with a skin, which serves until an atom could have come within the cutoff unseen."""

import numpy as np
from ase import Atoms
from scipy.spatial import cKDTree

from ..potential.errors import BadEdge
from ..potential.tables import CLOSEST

_MOST_IMAGES = 10**5  # of the cell


class NeighbourList:
    """An edge's vector is `positions[sender] - positions[receiver] + images @ cell`."""

    def __init__(self, atoms: Atoms, cutoff: float, skin: float) -> None:
        self._cutoff, self._skin, self._periodic = cutoff, skin, atoms.pbc.copy()
        self._positions, self._cell = atoms.positions.copy(), _whole_cell(atoms)
        inverse = np.linalg.inv(self._cell)
        fractions = self._positions @ inverse
        home = -np.floor(fractions) * self._periodic
        reaches = (cutoff + skin) * np.linalg.norm(inverse, axis=0) * self._periodic
        owners, images = _images_within(fractions + home, reaches)
        images += home[owners]
        everywhere = cKDTree(self._positions[owners] + images @ self._cell)
        inside = cKDTree(self._positions + home @ self._cell)
        self._refuse_overlaps(everywhere, inside, owners)
        pairs = inside.sparse_distance_matrix(everywhere, cutoff + skin, output_type="ndarray")
        pairs = pairs[pairs["v"] > CLOSEST * cutoff / 2]  # all but each atom with itself
        self.receivers, self.senders = pairs["i"].copy(), owners[pairs["j"]]
        self._images = images[pairs["j"]] - home[self.receivers]

    def _refuse_overlaps(self, everywhere: cKDTree, inside: cKDTree, owners: np.ndarray) -> None:
        """Before all pairs are listed: atoms in one heap would have too many."""
        closest = CLOSEST * self._cutoff
        lengths, nearest = everywhere.query(inside.data, k=2, distance_upper_bound=closest)
        for atom in np.flatnonzero(lengths[:, 1] < closest)[:1].tolist():
            other = next((owner for owner in owners[nearest[atom]].tolist() if owner != atom), atom)
            raise BadEdge(atom, other, float(lengths[atom, 1]), closest)

    def serves(self, atoms: Atoms) -> bool:
        """A change of the cell stretches all distances alike, and the atoms' own moves come on top of that."""
        if len(atoms) != len(self._positions) or (atoms.pbc != self._periodic).any():
            return False
        deformation = np.linalg.solve(self._cell, _whole_cell(atoms))
        moved = np.linalg.norm(atoms.positions - self._positions @ deformation, axis=1).max(initial=0)
        least_stretch = np.linalg.svd(deformation, compute_uv=False)[-1]
        return bool((self._cutoff + self._skin) * least_stretch - 2 * moved >= self._cutoff)

    def vectors(self, atoms: Atoms) -> np.ndarray:
        vectors = self._images @ atoms.cell.array
        vectors += atoms.positions.take(self.senders, 0)
        vectors -= atoms.positions.take(self.receivers, 0)
        return vectors


def _whole_cell(atoms: Atoms) -> np.ndarray:
    """The periodic vectors, and unit vectors at right angles to them."""
    if not (np.isfinite(atoms.positions).all() and np.isfinite(atoms.cell.array).all()):
        raise ValueError("a position or the cell is not finite. Check the structure and the time step.")
    periodic = atoms.cell.array[atoms.pbc]
    if len(periodic) and np.linalg.matrix_rank(periodic) < len(periodic):
        raise ValueError(f"pbc is {atoms.pbc.tolist()}, but the cell is flat along those. Set the cell, or pbc=False.")
    return type(atoms.cell)(atoms.cell.array * atoms.pbc[:, None]).complete().array


def _images_within(fractions: np.ndarray, reaches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's atom and cell, for those that are within so many cells of the first. A reach of 0 has no images."""
    if np.prod(2 * np.ceil(reaches) + 1) > _MOST_IMAGES:
        raise ValueError("the cell is so thin that the cutoff spans over 100,000 of its images. Check the cell.")
    owners, images = np.arange(len(fractions)), np.zeros((len(fractions), 3))
    for axis in np.flatnonzero(reaches):
        steps = np.arange(-np.ceil(reaches[axis]), np.ceil(reaches[axis]) + 1)
        kept, step = np.nonzero(np.abs(fractions[owners, axis, None] + steps - 0.5) <= 0.5 + reaches[axis])
        owners, images = owners[kept], images[kept]
        images[:, axis] = steps[step]
    return owners, images
