"""Takes sequences one step further: schedule, run, and let each search choose its tokens."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch

from ..kernels.offsets import Integers
from .cache import Cache
from .schedule import Sequence, common_start, passes
from .work import Runner


class Search(Protocol):
    """Chooses the tokens of some rows. It has ended when no sequence is `running`."""

    running: list[Sequence]

    def choose(self, logits: torch.Tensor, computed: list[Sequence]) -> None:
        """Both have an entry for each of those that were running. The logits' memory is reused by the next step."""


class Engine:
    """It holds the caches of one call. `runner` is of `cpu` or `gpu`, and may give way to one that reaches further."""

    def __init__(self, runner: Runner) -> None:
        decoder, tables = runner.decoder, runner.tables
        self.runner, self._decoder = runner, decoder
        dtype = decoder.attentions[0].out.dtype
        self.cache, self._sources = (Cache(n, dtype, decoder.device) for n in (tables.cells, tables.source_cells))
        self._logits = torch.empty(0, decoder.logits.buffer.width, dtype=decoder.logits.buffer.dtype, device="cpu")
        self._last_prompt = Sequence([])  # with its slots, whose start the next prompt may share
        self.tokens = 0  # that have been computed

    def step(self, searches: list[Search]) -> None:
        logits, computed = self.compute([x for search in searches for x in search.running])
        start = 0
        for search in searches:
            stop = start + len(search.running)
            search.choose(logits[start:stop], computed[start:stop])
            start = stop

    def compute(self, sequences: list[Sequence]) -> tuple[torch.Tensor, list[Sequence]]:
        """The logits of each one's last token, and each with the slots of its pending tokens."""
        prompts = [n for n, x in enumerate(sequences) if not len(x.slots)]
        order = [n for n, x in enumerate(sequences) if len(x.slots)]
        if prompts:
            self._store_sources(sequences)
            order += sorted(prompts, key=lambda n: self._sharing_key(sequences[n]))
        computed, counts, ids = self._with_slots([sequences[n] for n in order])
        if len(self._logits) < len(computed):
            self._logits = self._logits.new_empty(len(computed), self._logits.size(1), device=self._decoder.device)
        done, self.tokens = 0, self.tokens + len(ids)
        for work in passes(computed, counts, ids, self.runner.most_tokens, self.cache.memory, self._sources.memory):
            self.runner.run(work, self._logits[done : done + len(work.wanted)])
            done += len(work.wanted)
        logits = self._logits[:done, : self._decoder.words]
        if order != sorted(order):
            places = np.argsort(order).tolist()
            logits, computed = logits[places], [computed[n] for n in places]
        return logits.float(), computed

    def _sharing_key(self, prompt: Sequence) -> tuple[int, list[int]]:
        """Prompts that can share their start sort next to each other. With sources, they are so already."""
        if prompt.source:
            return 0, []
        return prompt.padding if self.runner.tables.counts_padding else 0, prompt.pending

    def _with_slots(self, sequences: list[Sequence]) -> tuple[list[Sequence], Integers, Integers]:
        """Also how many tokens each one must compute, and their ids."""
        shared, previous = [], self._last_prompt
        for x in sequences:
            is_prompt = not len(x.slots)
            shared.append(self._shared(x, previous) if is_prompt else 0)
            previous = x if is_prompt else previous
        pending = [x.pending[start:] for x, start in zip(sequences, shared, strict=True)]
        ids = np.fromiter(itertools.chain.from_iterable(pending), np.int64)
        if ids.view(np.uint64).max() >= self._decoder.vocabulary:
            wrong = ids.max() if ids.max() >= self._decoder.vocabulary else ids.min()
            raise IndexError(f"the id {wrong} is out of range for a vocabulary of {self._decoder.vocabulary}.")
        new = self.cache.take(len(ids), lambda: self._slots_in_use(sequences))
        computed, taken = [], 0
        for x, start, own in zip(sequences, shared, pending, strict=True):
            earlier = self._last_prompt.slots[:start] if start else x.slots
            computed.append(Sequence([], x.padding, x.source, np.concatenate((earlier, new[taken : taken + len(own)]))))
            taken += len(own)
            if not len(x.slots):
                self._last_prompt = x._replace(slots=computed[-1].slots)
            if x.padding + len(computed[-1].slots) > self.runner.tables.reach:
                raise RuntimeError("a sequence has run past max_length, because no stopping criterion ended it.")
        return computed, np.array(list(map(len, pending))), ids

    def _shared(self, prompt: Sequence, previous: Sequence) -> int:
        """The last token is always computed, for its logits."""
        if prompt.source is not previous.source or self._sharing_key(prompt)[0] != self._sharing_key(previous)[0]:
            return 0
        return common_start(prompt.pending[:-1], previous.pending)

    def _slots_in_use(self, sequences: list[Sequence]) -> Iterator[Integers]:
        window = max(self.runner.tables.windows)
        yield self._last_prompt.slots
        for x in sequences:
            yield x.slots[-window:]

    def _store_sources(self, sequences: list[Sequence]) -> None:
        sources = list(dict.fromkeys(x.source for x in sequences if x.source))
        waiting = {source: source.states for source in sources if source.states is not None}
        if not waiting:
            return
        states, most = torch.cat(list(waiting.values())), self.runner.most_tokens
        slots = self._sources.take(len(states), lambda: (source.slots for source in sources))
        for start in range(0, len(states), most):
            self.runner.store_source(states[start : start + most], slots[start : start + most], self._sources.memory)
        for source, own in waiting.items():
            source.states, source.slots, slots = None, slots[: len(own)], slots[len(own) :]
