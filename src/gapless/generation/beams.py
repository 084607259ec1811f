"""Beam search, by the rules of `transformers`. A beam lists the slots of its history, so no keys are moved."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F

from .choosing import History, Rules, in_rows
from .schedule import Sequence

_NEVER = -1e9  # added to the score of what must not be chosen
_BLOCK = 128  # scores, of which only the largest is looked at first


class Settings(NamedTuple):
    beams: int
    candidates: int  # of an item in each step: enough that `beams` of them don't end it
    returned: int
    length_penalty: float
    early_stopping: bool | str
    fill: int  # behind a sequence's end


class Beams(NamedTuple):
    """Each is `(items, beams, ...)`."""

    scores: torch.Tensor
    ids: torch.Tensor
    parents: torch.Tensor  # for each new token, the row that it followed, or -1 behind the end

    def best(self, count: int) -> tuple[Beams, torch.Tensor]:
        scores, order = self.scores.topk(count)
        return self.picked(order)._replace(scores=scores), order

    def picked(self, order: torch.Tensor) -> Beams:
        items = torch.arange(len(order), device=order.device)[:, None]
        return Beams(*(x[items, order] for x in self))


class BeamSearch:
    """`ids` has each padded prompt once for each beam. An item leaves when its finished beams can't be bettered."""

    def __init__(self, ids: torch.Tensor, prompts: list[Sequence], rules: Rules, settings: Settings) -> None:
        self.running, self.history = prompts, History(rules)
        self._rules, self._settings, self._start = rules, settings, ids.size(1)
        self.most_new_tokens = len(ids) * max(rules.max_length - self._start, 1)
        shape = len(ids) // settings.beams, settings.beams
        never = torch.full(shape, _NEVER, dtype=torch.float32, device=ids.device)
        self._finished = Beams(never, ids.unflatten(0, shape), ids.new_empty(*shape, 0, dtype=torch.int32))
        self._live = self._finished._replace(scores=F.pad(never[:, 1:], (1, 0)))  # the beams are all alike at first
        self._is_filled = torch.zeros_like(never, dtype=torch.bool)  # which of the finished ones are real
        self._may_improve = ~self._is_filled[:, 0]
        self._is_open = self._may_improve  # whether it takes finished beams
        self._rows = list(range(len(ids)))  # of those that are running
        self._drops_rows = not (rules.samples or rules.keeps_scores or rules.keeps_logits)

    @property
    def ids(self) -> torch.Tensor:
        """Of the live beams."""
        return self._live.ids.flatten(0, 1)

    def choose(self, logits: torch.Tensor, computed: list[Sequence]) -> None:
        beams, candidates = self._settings.beams, self._candidates(logits.to(self.ids.device))
        has_ended = self._rules.has_ended(candidates.ids.flatten(0, 1), self.history.scores).view_as(candidates.scores)
        self._live, _ = candidates._replace(scores=candidates.scores + has_ended * _NEVER).best(beams)
        self._keep_finished(candidates, has_ended)
        is_full = self._is_filled.all(1) & (self._settings.early_stopping is True)
        self._may_improve = self._may_improve & self._could_improve()
        self._is_open = self._may_improve & ~is_full
        if has_ended.all() or is_full.all() or not self._may_improve.any():
            self.running = []
            return
        before = dict(zip(self._rows, computed, strict=True))
        if self._drops_rows:
            is_open = self._is_open.tolist()
            self._rows = [row for row in self._rows if is_open[row // beams]]
        parents, tokens = (x[:, :, -1].flatten().tolist() for x in (self._live.parents, self._live.ids))
        self.running = [before[parents[row]].then(tokens[row]) for row in self._rows]

    def results(self) -> Beams:
        """With a row for each sequence that is returned, and only as long as the longest."""
        scores, ids, parents = (x[:, : self._settings.returned].flatten(0, 1) for x in self._finished)
        longest = int((parents >= 0).sum(1).max())
        return Beams(scores, ids[:, : self._start + longest], parents[:, :longest])

    def new_tokens(self) -> list[list[int]]:
        _, ids, parents = self.results()
        return [row[self._start :][is_real].tolist() for row, is_real in zip(ids, parents >= 0, strict=True)]

    def _candidates(self, logits: torch.Tensor) -> Beams:
        """Each item's best or drawn continuations, the best first."""
        items, beams = self._live.scores.shape
        count, (scores, rows) = self._settings.candidates, self._scores(logits)
        if self._rules.samples:
            totals, words = scores.view(items, beams, -1) + self._live.scores[:, :, None], scores.size(1)
            drawn = totals.flatten(1).softmax(1).multinomial(count)
            best, order = totals.flatten(1).gather(1, drawn).sort(descending=True)
            origins, tokens = drawn.gather(1, order) // words, drawn.gather(1, order) % words
        else:
            scores, tokens = (in_rows(x, rows, items * beams) for x in _largest(scores, min(count, scores.size(1))))
            best, order = (scores.view(items, beams, -1) + self._live.scores[:, :, None]).flatten(1).topk(count)
            origins, tokens = order // scores.size(1), tokens.view(items, -1).gather(1, order)
        _, ids, parents = self._live.picked(origins)
        own = (origins + beams * torch.arange(items, device=origins.device)[:, None]).int()
        return Beams(best, torch.cat((ids, tokens[..., None]), 2), torch.cat((parents, own[..., None]), 2))

    def _scores(self, logits: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
        """And the rows that they are for."""
        if self._drops_rows and not self._rules.process:
            return torch.log_softmax(logits, 1, out=logits if logits.is_contiguous() else None), self._rows
        logits = in_rows(logits, self._rows, len(self.ids))
        scores = logits.log_softmax(1)
        if self._rules.process:
            scores = self._rules.process(self.ids, scores)
        self.history.add(logits, scores)
        return scores, list(range(len(scores)))

    def _keep_finished(self, candidates: Beams, has_ended: torch.Tensor) -> None:
        """Only a candidate that is among the best `beams` of its item may finish."""
        settings, old = self._settings, self._finished
        old = Beams(old.scores, F.pad(old.ids, (0, 1), value=settings.fill), F.pad(old.parents, (0, 1), value=-1))
        finishes = has_ended.clone()
        finishes[:, settings.beams :] = False
        scores = candidates.scores / candidates.parents.size(2) ** settings.length_penalty
        scores = scores + ~self._is_open[:, None] * _NEVER + ~finishes * _NEVER
        both = Beams(*(torch.cat(pair, 1) for pair in zip(old, candidates._replace(scores=scores), strict=True)))
        self._finished, order = both.best(settings.beams)
        self._is_filled = torch.cat((self._is_filled, finishes), 1).gather(1, order)

    def _could_improve(self) -> torch.Tensor:
        """Whether each item's best live beam would beat one of its finished ones, by the estimate that is asked for."""
        settings, length = self._settings, self._live.parents.size(2)
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = self._rules.max_length - self._start
        bar = torch.where(self._is_filled.all(1), self._finished.scores.amin(1), _NEVER)
        return self._live.scores[:, 0] / length**settings.length_penalty > bar


def _largest(scores: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`topk`, several times faster for long rows: the largest scores are in the blocks with the largest maxima."""
    blocks, words = scores.size(1) // _BLOCK, scores.size(1)
    if blocks < 4 * count or not scores.is_cpu:
        return scores.topk(count)
    peaks = scores[:, : blocks * _BLOCK].unflatten(1, (blocks, _BLOCK)).amax(2)
    places = (peaks.topk(count, sorted=False)[1][..., None] * _BLOCK + torch.arange(_BLOCK, device="cpu")).flatten(1)
    places = torch.cat((places, torch.arange(blocks * _BLOCK, words, device="cpu").expand(len(scores), -1)), 1)
    best, order = scores.gather(1, places).topk(count)
    return best, places.gather(1, order)
