"""What a search is told, beside its prompts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Rules(NamedTuple):
    """Both functions take the ids so far as `(rows, length)`, with the padding and the rows that have ended."""

    process: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None  # from logits to scores
    has_ended: Callable[[torch.Tensor, Any], torch.Tensor]  # it also takes the scores that are kept, or None
    samples: bool
    keeps_scores: bool
    keeps_logits: bool
    max_length: int  # of the ids


class History:
    """The `(rows, vocabulary)` tensors of each step, where they are kept."""

    def __init__(self, rules: Rules) -> None:
        self.scores: tuple[torch.Tensor, ...] | None = () if rules.keeps_scores else None
        self.logits: tuple[torch.Tensor, ...] | None = () if rules.keeps_logits else None

    def add(self, logits: torch.Tensor, scores: torch.Tensor) -> None:
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)


def in_rows(values: torch.Tensor, rows: list[int], count: int, fill: float = 0) -> torch.Tensor:
    """A new tensor of `count` rows, of which these hold the values."""
    if len(rows) == count:
        return values.clone(memory_format=torch.contiguous_format)
    whole = values.new_full((count, *values.shape[1:]), fill)
    whole[rows] = values
    return whole
