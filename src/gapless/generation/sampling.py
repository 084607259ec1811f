"""Greedy search and sampling: each row takes one token in each step."""

from collections.abc import Callable

import torch

from .choosing import History, Rules, in_rows
from .schedule import Sequence


class Sampling:
    """`ids` are the padded prompts. A row that has ended gets `pad`, or with None goes on until all have.

    `announce` is given each step's tokens.
    """

    def __init__(
        self,
        ids: torch.Tensor,
        prompts: list[Sequence],
        rules: Rules,
        pad: int | None,
        announce: Callable[[torch.Tensor], None] | None,
    ) -> None:
        self.ids, self.running, self.history = ids, prompts, History(rules)
        self._rules, self._pad, self._announce = rules, pad, announce
        self._rows, self._start = list(range(len(ids))), ids.size(1)  # the rows of those that are running
        self.most_new_tokens = len(ids) * max(rules.max_length - self._start, 1)
        self._ends: dict[int, int] = {}  # the length at which each row has ended
        self._drops_rows = pad is not None and not (rules.keeps_scores or rules.keeps_logits)

    def choose(self, logits: torch.Tensor, computed: list[Sequence]) -> None:
        tokens = self._tokens(logits.to(self.ids.device))
        if self._pad is not None:
            tokens = [self._pad if row in self._ends else token for row, token in enumerate(tokens)]
        column = torch.tensor(tokens, device=self.ids.device)
        self.ids = torch.cat((self.ids, column[:, None]), 1)
        for row, has_ended in enumerate(self._rules.has_ended(self.ids, self.history.scores).tolist()):
            if has_ended:
                self._ends.setdefault(row, self.ids.size(1))
        if self._announce:
            self._announce(column.cpu())
        pairs = list(zip(self._rows, computed, strict=True))
        if self._drops_rows or len(self._ends) == len(self.ids):
            pairs = [(row, x) for row, x in pairs if row not in self._ends]
        self._rows, self.running = [row for row, _ in pairs], [x.then(tokens[row]) for row, x in pairs]

    def new_tokens(self) -> list[list[int]]:
        return [ids[self._start : self._ends[row]] for row, ids in enumerate(self.ids.tolist())]

    def _tokens(self, logits: torch.Tensor) -> list[int]:
        """For all rows. Those that have left get logits of zero, so that a seed draws what it does for stock."""
        rules = self._rules
        if not (rules.process or rules.samples or rules.keeps_scores or rules.keeps_logits):
            best = dict(zip(self._rows, _argmax(logits), strict=True))
            return [best.get(row, 0) for row in range(len(self.ids))]
        logits = in_rows(logits, self._rows, len(self.ids))
        scores = rules.process(self.ids, logits) if rules.process else logits
        self.history.add(logits, scores)
        return scores.softmax(1).multinomial(1)[:, 0].tolist() if rules.samples else _argmax(scores)


def _argmax(scores: torch.Tensor) -> list[int]:
    """NumPy's is vectorised, and torch's is not on a CPU."""
    if scores.is_cpu and scores.dtype == torch.float32:
        return scores.numpy().argmax(1).tolist()
    return scores.argmax(1).tolist()
