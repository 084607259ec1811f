"""Batches with a budget of tokens, not of examples."""

import heapq
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Sampler


class TokenBatchSampler(Sampler[list[int]]):
    """A `batch_sampler` whose batches hold at most `max_tokens` real tokens. Each example comes once an epoch.

    Under `torch.distributed` it splits by itself: every rank gets the same number of batches, and at each
    step near-equal numbers of tokens. Call `set_epoch` before each epoch to get a new order.

    Args:
        lengths: each example's number of tokens.
        max_tokens: the budget of one batch on one rank.
        shuffle: whether to draw the examples in random order.
        seed: with the epoch, fixes that order. It must be the same on every rank.
    """

    def __init__(
        self, lengths: Sequence[int] | torch.Tensor, max_tokens: int, shuffle: bool = True, seed: int = 0
    ) -> None:
        given = lengths.numpy(force=True) if isinstance(lengths, torch.Tensor) else np.asarray(lengths)
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise TypeError(f"lengths must be one integer for each example, not {given.dtype} of shape {given.shape}.")
        if operator.index(max_tokens) < 1:
            raise ValueError(f"max_tokens must be at least 1, not {max_tokens}.")
        for item in np.flatnonzero(given < 0)[:1]:
            raise ValueError(f"example {item} has the negative length {given[item]}.")
        for item in np.flatnonzero(given > max_tokens)[:1]:
            raise ValueError(
                f"example {item} has {given[item]} tokens, more than max_tokens={max_tokens}. Raise max_tokens to "
                f"{given.max()}, or shorten such examples."
            )
        self._lengths: list[int] = given.tolist()
        self._max_tokens, self._shuffle, self._seed = max_tokens, shuffle, seed
        self._epoch = self._position = self._resume_at = 0
        self._planned: tuple[tuple[int, int, int], list[list[int]]] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Selects an epoch's order. Naming the epoch that was just restored keeps the place in it."""
        if epoch != self._epoch:
            self._epoch, self._position, self._resume_at = epoch, 0, 0

    def state_dict(self, batches_done: int | None = None) -> dict[str, int]:
        """The place in the epoch. With workers, which read ahead, give the number of batches really used."""
        position = self._position if batches_done is None else batches_done
        return {"epoch": self._epoch, "position": position, **self._identity()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next iteration go on from a saved place."""
        for name, value in self._identity().items():
            if state[name] != value:
                raise ValueError(
                    f"the sampler was saved with {name}={state[name]} and now has {value}, so its batches differ."
                )
        self._epoch, self._position, self._resume_at = state["epoch"], state["position"], state["position"]

    def __len__(self) -> int:
        return len(self._batches())

    def __iter__(self) -> Iterator[list[int]]:
        self._position, self._resume_at = self._resume_at, 0
        for batch in self._batches()[self._position :]:
            self._position += 1
            yield list(batch)

    def _identity(self) -> dict[str, int]:
        settings = {"max_tokens": self._max_tokens, "shuffle": int(self._shuffle), "seed": self._seed}
        return {"examples": len(self._lengths), "tokens": sum(self._lengths), "ranks": _ranks()[1], **settings}

    def _batches(self) -> list[list[int]]:
        rank, ranks = _ranks()
        if self._planned is None or self._planned[0] != (self._epoch, rank, ranks):
            order = np.arange(len(self._lengths))
            if self._shuffle:
                np.random.default_rng([self._seed % 2**64, self._epoch]).shuffle(order)
            steps = _steps(order.tolist(), self._lengths, self._max_tokens, ranks)
            self._planned = (self._epoch, rank, ranks), [step[rank] for step in steps]
        return self._planned[1]


def _ranks() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def _steps(order: list[int], lengths: list[int], budget: int, ranks: int) -> list[list[list[int]]]:
    """For each step, a batch for each rank. An example joins the lightest batch; if it can't, the step is full."""
    steps: list[list[list[int]]] = []
    loads: list[tuple[int, int, int]] = []  # a heap of (tokens, examples, rank)
    for example in order:
        if not loads or loads[0][0] + lengths[example] > budget:
            steps.append([[] for _ in range(ranks)])
            loads = [(0, 0, rank) for rank in range(ranks)]
        tokens, examples, rank = loads[0]
        steps[-1][rank].append(example)
        heapq.heapreplace(loads, (tokens + lengths[example], examples + 1, rank))
    # A rank with an empty last batch would leave the others waiting, so it borrows from an earlier batch.
    lenders = (batch for step in reversed(steps) for batch in step for _ in batch[1:])
    for batch in steps[-1] if steps else ():
        if not batch:
            lender = next(lenders, None)
            if lender is None:
                raise ValueError(
                    f"{len(order)} examples can't fill {len(steps)} steps on {ranks} ranks. "
                    "Raise max_tokens, or use fewer ranks."
                )
            batch.append(lender.pop())
    return steps
