"""Moves rows between atoms and their ghosts on other MPI ranks."""

from typing import Any

import numpy as np
import torch


class Exchange:
    """All ranks make one together. Row `rows[n]` is that of the atom `tags[n]`, and the ghosts' rows follow the atoms'.

    `sent_bytes` counts what this rank has sent to others.
    """

    def __init__(self, comm: Any, tags: np.ndarray, rows: np.ndarray, ghost_tags: np.ndarray) -> None:
        self._comm, self.sent_bytes = comm, 0
        owners, owner_rows = _look_up(comm, tags, rows, ghost_tags)
        by_owner = _split_by(owners, comm.size)
        asked = comm.alltoall([owner_rows[ghosts] for ghosts in by_owner])
        self._ghost_rows, self._ghost_counts = _joined([len(tags) + ghosts for ghosts in by_owner])
        self._atom_rows, self._atom_counts = _joined(asked)

    def fill(self, rows: torch.Tensor) -> None:
        received = self._swap(rows.index_select(0, self._atom_rows), self._atom_counts, self._ghost_counts)
        rows.index_copy_(0, self._ghost_rows, received)

    def collect(self, rows: torch.Tensor) -> None:
        received = self._swap(rows.index_select(0, self._ghost_rows), self._ghost_counts, self._atom_counts)
        rows.index_add_(0, self._atom_rows, received)

    def _swap(self, sent: torch.Tensor, sent_counts: np.ndarray, counts: np.ndarray) -> torch.Tensor:
        width = sent.size(1)
        received = sent.new_empty(int(counts.sum()), width)
        self._comm.Alltoallv((sent.numpy(), sent_counts * width), (received.numpy(), counts * width))
        self.sent_bytes += sent.nbytes
        return received


def _split_by(ranks: np.ndarray, size: int) -> list[np.ndarray]:
    """For each rank, the places that name it."""
    return np.split(np.argsort(ranks, kind="stable"), np.cumsum(np.bincount(ranks, minlength=size))[:-1])


def _joined(rows: list[np.ndarray]) -> tuple[torch.Tensor, np.ndarray]:
    return torch.from_numpy(np.concatenate(rows)), np.array([len(each) for each in rows])


def _look_up(comm: Any, tags: np.ndarray, rows: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rank and the row of each wanted atom. Rank `tag % size` answers for a tag, so no rank needs to know all."""
    entries = np.stack([tags, np.full_like(tags, comm.rank), rows], 1)
    directory = np.concatenate(comm.alltoall([entries[mine] for mine in _split_by(tags % comm.size, comm.size)]))
    directory = directory[np.argsort(directory[:, 0])]
    asking = _split_by(wanted % comm.size, comm.size)
    questions = comm.alltoall([wanted[places] for places in asking])
    answers = comm.alltoall([directory[np.searchsorted(directory[:, 0], question)] for question in questions])
    found = np.empty((len(wanted), 3), dtype=np.int64)
    found[np.concatenate(asking)] = np.concatenate(answers)
    return found[:, 1], found[:, 2]
