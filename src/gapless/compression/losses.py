"""How much worse a model is than the original, on batches that it was not fitted on."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..adapters.pipelines import zeros_at_padding
from ..calls import Batch, real_rows
from ..sparse.distillation import main_output

_ACCURACY = "expected accuracy, where the original's probabilities are the truth"
_PERPLEXITY = "the log of perplexity, as the divergence from the original's predictions"
_ERROR = "half the squared error over the variance of the original's outputs, which is about one minus a cosine"
_CHECKED_WORDS = 1 << 22  # logits of a batch that are kept


class Judge:
    """With a `score`, a loss is how far that falls. Otherwise the kind of output says what is measured."""

    def __init__(self, original: nn.Module, batches: list[Batch], score: Callable[[Any], float] | None) -> None:
        self._batches, self._score = batches, score
        self.measure = "the fall of the score"
        if score is not None:
            self._best = float(score(original))
            if not math.isfinite(self._best):
                raise ValueError(f"score gives {self._best} for the original model. It must give a finite number.")
            return
        with torch.no_grad(), zeros_at_padding():
            output = batches[0].run(original)
        logits = output.get("logits") if isinstance(output, dict) else None
        self.measure = _ERROR
        if logits is not None and logits.size(-1) > 1:
            words = getattr(getattr(original, "config", None), "vocab_size", None)
            self.measure = _PERPLEXITY if logits.size(-1) == words else _ACCURACY
        self._expected = [self._rows(original, batch) for batch in batches]
        if any(x.isnan().any() for x in self._expected):
            raise ValueError("the model gives NaN for some of data. Leave those batches out.")

    def loss(self, model: nn.Module) -> float:
        if self._score is not None:
            found = self._best - float(self._score(model))
        else:
            found = self._estimate(torch.cat([self._rows(model, x) for x in self._batches]), torch.cat(self._expected))
        return math.inf if math.isnan(found) else found

    def _estimate(self, ours: torch.Tensor, theirs: torch.Tensor) -> float:
        if self.measure == _PERPLEXITY:
            return float(F.kl_div(ours.log_softmax(1), theirs.softmax(1), reduction="batchmean"))
        if self.measure == _ACCURACY:
            chances = theirs.softmax(1)
            return float((chances.amax(1) - chances.gather(1, ours.argmax(1, keepdim=True))[:, 0]).mean())
        # For small errors this is one minus a cosine. What all outputs share is left out: it tells no two apart.
        ours, theirs = ours - theirs.mean(0), theirs - theirs.mean(0)
        return float((ours - theirs).square().sum() / (2 * theirs.square().sum()).clamp(min=1e-30))

    def _rows(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """One for each prediction or example. A Hugging Face encoder's states are averaged, as embeddings are."""
        with torch.no_grad(), zeros_at_padding():
            output, masks = batch.run(model), batch.masks(model)
        x = main_output(output)
        if (
            isinstance(output, dict)
            and x is output.get("last_hidden_state")
            and masks
            and x.shape[:2] == masks[0].shape
        ):
            x = (x * masks[0][..., None]).sum(1) / masks[0].sum(1, keepdim=True).clamp(min=1)
        if self.measure == _ERROR and x.dim() > 3:  # a feature map
            x = x.movedim(1, -1)
        rows = real_rows(x[:, None] if x.dim() == 1 else x, masks).float()
        return rows[:: max(rows.numel() // _CHECKED_WORDS, 1)].clone()
