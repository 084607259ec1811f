"""A neighbour list in the order that the kernels want. It is worked out once, and serves until the list changes."""

import numpy as np
import torch

from ..kernels.devices import host_tensor
from ..kernels.potential.plan import GROUP


class Graph:
    """The first `atoms` nodes are computed here. The others are *ghosts*, which only send.

    Atoms get new numbers, or *rows*: each thread has a run of them, which is sorted by kind. Edges are sorted by their
    receivers' rows, and `edge_order` has each one's old number.
    """

    def __init__(
        self, kinds: np.ndarray, receivers: np.ndarray, senders: np.ndarray, elements: int, atoms: int | None = None
    ) -> None:
        self.nodes, self.atoms = len(kinds), len(kinds) if atoms is None else atoms
        if len(receivers) and not (min(receivers.min(), senders.min()) >= 0 and receivers.max() < self.atoms):
            raise IndexError(f"an edge's ends must be among the {self.atoms} atoms.")
        if len(senders) != len(receivers) or senders.max(initial=-1) >= self.nodes:
            raise IndexError(f"each edge needs a sender among the {self.nodes} atoms.")
        counts = np.bincount(receivers, minlength=self.atoms)
        self.part_count = max(min(torch.get_num_threads(), self.atoms // 2), 1)
        work = counts + max(counts.sum() // max(self.atoms, 1), 1)  # an atom's own layers cost about as its edges do
        parts = (np.cumsum(work) - work) * self.part_count // max(work.sum(), 1)

        present, kinds = np.unique(kinds, return_inverse=True)
        self.present_kinds: tuple[int, ...] = tuple(present.tolist())
        self.node_of_row = np.concatenate([np.lexsort((kinds[: self.atoms], parts)), np.arange(self.atoms, self.nodes)])
        self.row_of_node = np.argsort(self.node_of_row)
        kinds, counts = kinds[self.node_of_row], counts[self.node_of_row[: self.atoms]]
        self.edge_order = np.argsort(self.row_of_node[receivers], kind="stable")
        receivers, senders = np.repeat(np.arange(self.atoms), counts), self.row_of_node[senders[self.edge_order]]

        self.kinds = host_tensor(kinds)  # of each row, as places in `present_kinds`
        self.starts, self.senders = host_tensor(np.concatenate([[0], np.cumsum(counts)])), host_tensor(senders)
        element_of_row = (present % elements)[kinds]
        pairs, numbers = _numbered(element_of_row[receivers] * elements + element_of_row[senders], elements**2)
        self.present_pairs = tuple(divmod(pair, elements) for pair in pairs.tolist())
        self.pairs = host_tensor(numbers[element_of_row[receivers] * elements + element_of_row[senders]])
        self._group(kinds[: self.atoms], parts)

        # Each part adds its senders' gradients to slots of its own, so nothing is atomic and the sums repeat exactly.
        self.slot_rows: torch.Tensor | None = None
        slots = np.arange(self.nodes)
        if self.part_count > 1:
            used, slots = _numbered(parts[receivers] * self.nodes + senders, self.part_count * self.nodes)
            self.slot_rows = host_tensor(used % self.nodes)
        self.slots = host_tensor(slots)

    def _group(self, kinds: np.ndarray, parts: np.ndarray) -> None:
        """Cuts the runs of one part and kind into groups."""
        begins_run = np.diff(parts * len(self.present_kinds) + kinds, prepend=-1) != 0
        run_starts = np.maximum.accumulate(np.where(begins_run, np.arange(self.atoms), 0))
        firsts = np.flatnonzero((np.arange(self.atoms) - run_starts) % GROUP == 0)
        self.groups = host_tensor(np.stack([firsts, np.diff(firsts, append=self.atoms), kinds[firsts]], 1))
        self.parts = host_tensor(np.searchsorted(parts[firsts], np.arange(self.part_count + 1)))


def _numbered(values: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers under the limit that occur, and for each such number its place among those."""
    occurs = np.zeros(limit, dtype=bool)
    occurs[values] = True
    return np.flatnonzero(occurs), np.cumsum(occurs) - 1
