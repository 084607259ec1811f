"""`compress`: tries plans for the layers until the time is up, and keeps the fastest model that is good enough."""

from __future__ import annotations

import contextlib
import math
import random
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..adapters.apply import restore
from ..adapters.freezing import frozen_copy
from ..adapters.pipelines import zeros_at_padding
from ..calls import Batch, batches_of
from ..frozen.weights import FrozenWeight, Sparse
from ..measure import interleave
from ..progress import Bar, progress_bar
from ..ragged.trees import mapped
from ..sparse import distillation, refit
from ..sparse.convert import plain_copy
from ..sparse.masks import Structure
from ..sparse.products import naming, survey
from ..sparse.pruning import take_fit
from ..sparse.sites import weights_of
from .choices import Choices, Plan
from .losses import Judge
from .report import CompressReport, Form, Trial

_LEAST_EXAMPLES, _MOST_JUDGED = 64, 1500
_FIT_SHARE = 1 / 80  # of the time, that one pass over the batches of a refit may take. A refit makes about twelve
_FIRST_TIME = 0.55  # of the first pruned plan's products, over the unpruned plan's
_AIM, _AIM_TO_DISTIL = 0.85, 1.5  # the loss that a plan is chosen for, over what is allowed
_LONGEST_JUMP = 5  # in the error, from one plan to the next
_MOST_REFITS = 4
_LONG = 8  # refits' worth of time, with which distillation can save a plan that loses too much


class OutOfTime(Exception):
    """A refit won't end before the deadline."""


class Candidate(NamedTuple):
    plan: Plan
    frozen: nn.Module
    trial: Trial


class Miss(NamedTuple):
    plan: Plan
    model: nn.Module
    loss: float


def compress(
    model: nn.Module,
    data: Iterable[Any],
    max_loss: float = 0.01,
    minutes: float = 10,
    score: Callable[[Any], float] | None = None,
    *,
    progress: bool = True,
    report: CompressReport | None = None,
) -> Any:
    """The fastest frozen copy of a model that loses at most `max_loss`. The model stays as it is.

    It chooses each layer's sparsity, pattern and precision by their time on this CPU and by their error, refits the
    layers, and distils with the time that is left. If nothing passes, the result is `freeze(model)`.

    Args:
        model: a module on the CPU.
        data: batches of its usual inputs, each of a form that `example=` takes. They need no labels. A quarter are
            held out to judge on. A few thousand sentences, sorted by length into batches of 32, work well.
        max_loss: how far `score` may fall. With no score, the loss is estimated from the original's outputs: for a
            Hugging Face classifier it is in accuracy, for a language model in log-perplexity, and otherwise about one
            minus the cosine of the outputs.
        minutes: about how long to search. An int8 model is always tried.
        score: takes a frozen model and gives a number that is higher for a better one, such as an accuracy from 0 to 1.
            It should use examples that are not in `data`.
        progress: whether to show the steps and the result on standard error.
        report: is filled with the loss, the speed, the size, and what was tried.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compress needs a torch.nn.Module, not a {type(model).__name__}. For a pipeline, pass .model.")
    if not (0 <= max_loss < math.inf and 0 < minutes < math.inf):
        raise ValueError(f"max_loss must be 0 or more, and minutes more than 0, not {max_loss} and {minutes}.")
    if not all(x.is_cpu and not isinstance(x, FrozenWeight) for x in model.parameters()):
        raise ValueError('compress needs a model on the CPU that is not frozen. Pass the original, after .to("cpu").')
    batches = batches_of(data, distillation.MOST_BATCHES)
    with progress_bar(progress) as bar, torch.random.fork_rng([]), torch.inference_mode(False), torch.no_grad():
        search = _Search(model, batches, max_loss, 60 * minutes, score, bar)
        best = search.run()
        found = CompressReport(search.judge.measure, *best.trial[1:], _size(best.frozen), _size(model))
        found.layers, found.trials = best.plan, search.trials
        bar.say(str(found).split("\n", len(found.trials))[-1])
    if report is not None:
        vars(report).update(vars(found))
    return best.frozen


def _size(model: nn.Module) -> int:
    """A sparse weight in floating point also has an index for each value."""
    total = 0
    for x in model.parameters():
        matrix = x.matrix if isinstance(x, FrozenWeight) else None
        total += x.nbytes if matrix is None else matrix.data.nbytes
        total += matrix.pattern.code.nbytes if isinstance(matrix, Sparse) else 0
    return total


def _split(batches: list[Batch], max_loss: float, has_score: bool) -> tuple[list[Batch], list[Batch]]:
    """Those to fit on, and those to judge and time on. A loss of 1% can't be seen in under 100 examples."""
    batches = random.Random(0).sample(batches, len(batches))
    total = sum(batch.examples for batch in batches)
    needed = 1 if has_score else max(math.ceil(1 / max(max_loss, 0.002)), _LEAST_EXAMPLES // 2)
    wanted = max(min(total // 4, _LEAST_EXAMPLES if has_score else _MOST_JUDGED), needed)
    count, held = 0, 0
    while count < len(batches) - 1 and held < wanted:
        held, count = held + batches[count].examples, count + 1
    if held < needed or total < max(2 * needed, _LEAST_EXAMPLES):
        raise ValueError(
            f"data has {total} examples in {len(batches)} batches. To fit on some and judge on others, compress needs "
            f"at least {max(2 * needed, _LEAST_EXAMPLES)} in several batches, and a few thousand work best."
        )
    return batches[count:], batches[:count]


class _Search:
    def __init__(
        self, model: nn.Module, batches: list[Batch], max_loss: float, seconds: float, score: Any, bar: Bar
    ) -> None:
        self._deadline, self._max_loss, self._bar = time.monotonic() + seconds, max_loss, bar
        self._training, self._held_out = _split(batches, max_loss, score is not None)
        bar.start("Checking the data")
        self._original = frozen_copy(model, (), {})
        self._dense = restore(plain_copy(model), parts=("ragged", "sparse")).eval().requires_grad_()
        if any(x.dtype.itemsize == 2 for x in model.parameters()):
            self._dense, self._training = self._dense.float(), list(map(_in_fp32, self._training))
        self._dtypes = {name: x.dtype for name, x in (*model.named_parameters(), *model.named_buffers())}
        self._fitting = self._some(self._training[: refit.MOST_BATCHES], seconds * _FIT_SHARE)
        self._sites = {weight.names[0]: weight.sites[0] for weight in weights_of(self._dense)}
        weights = {name: site.parameters()[0] for name, site in self._sites.items()}
        if not weights:
            raise ValueError(f"{type(model).__name__} has no Linear, Conv2d or attention layer to compress.")
        seen = survey(self._dense, weights, self._fitting)
        self.judge, self.trials = Judge(self._original, self._held_out, score), list[Trial]()
        bar.start("Timing the layers")
        self._choices = Choices(self._dense, self._sites, seen, self._fitting)
        self._best = Candidate(dict.fromkeys(seen, Form()), self._original, Trial("the original", 0.0, 1.0))
        self._missed: Miss | None = None  # of those that lost too much, the one with the least error

    def run(self) -> Candidate:
        choices, plan = self._choices, self._choices.unpruned()
        self._try(plan, self._dense, "")
        following = (
            self._aimed(_AIM) if self._missed else choices.most_accurate(_FIRST_TIME * choices.cost(plan).seconds)
        )
        tried, duration = [plan], 0.0
        with contextlib.suppress(OutOfTime):
            while following not in tried and self._is_promising(following) and self._left() > duration:
                start = time.monotonic()
                tried.append(following)
                self._try(following, self._pruned(following), "refitted")
                duration = time.monotonic() - start
                if len(tried) > _MOST_REFITS:
                    break
                following = self._aimed(_AIM)
            if self._left() > _LONG * duration and _prunes(self._best.plan):
                plan = self._aimed(_AIM_TO_DISTIL)
                self._distil(plan, self._pruned(plan))
            elif self._missed and self._missed.loss < _AIM_TO_DISTIL * self._max_loss:
                self._distil(self._missed.plan, self._missed.model)
        return self._best

    def _aimed(self, share: float) -> Plan:
        """A plan that should lose this share of what is allowed, going by those nearest to the limit."""
        goal = share * self._max_loss
        low = self._choices.cost(self._best.plan).error, max(self._best.trial.loss, goal / _LONGEST_JUMP)
        if self._missed is None:
            return self._choices.fastest(low[0] * goal / low[1] if goal else 0)
        high = self._choices.cost(self._missed.plan).error, min(self._missed.loss, 10 * self._max_loss + 1e-9)
        if goal >= high[1]:
            return self._missed.plan
        return self._choices.fastest(float(np.interp(goal, (0, low[1], high[1]), (0, low[0], high[0]))))

    def _is_promising(self, plan: Plan) -> bool:
        return self._choices.cost(plan).seconds < 0.97 * self._choices.cost(self._best.plan).seconds

    def _left(self) -> float:
        return self._deadline - time.monotonic()

    def _some(self, batches: list[Batch], seconds: float) -> list[Batch]:
        """As many as the model runs in this time, and enough examples for a fit."""
        start, examples = time.monotonic(), 0
        for number, batch in enumerate(batches):
            with naming(number):
                batch.run(self._dense)
            examples += batch.examples
            if time.monotonic() - start > seconds and examples >= 2 * _LEAST_EXAMPLES:
                return batches[: number + 1]
        return batches

    def _pruned(self, plan: Plan) -> nn.Module:
        """Layers that stay dense are refitted too, which repairs some of the others' errors."""
        if not _prunes(plan):
            return self._dense
        wishes = {
            name: refit.Wish(site, plan[name].sparsity, Structure(plan[name].block), site.pattern_mask())
            for name, site in self._sites.items()
            if name in plan
        }

        def tick() -> None:
            self._bar.advance()
            if self._left() < 0:
                raise OutOfTime

        self._bar.start("Refitting the layers", len(wishes))
        fit, model = refit.Refit(self._dense, wishes, self._fitting, tick), plain_copy(self._dense)
        take_fit(model, [weight for weight in weights_of(model) if plan.get(weight.names[0], Form()).sparsity], fit)
        return model

    def _distil(self, plan: Plan, model: nn.Module) -> None:
        seconds = self._left() - 1.5 * self._judging_seconds
        if seconds > self._judging_seconds and _prunes(plan) and self._is_promising(plan):
            self._bar.start("Distilling", 1)
            teacher = frozen_copy(self._dense, None, {})  # in int8, whose error is far below the student's
            distillation.train(model, teacher, self._training, seconds, self._bar.reach)
            self._try(plan, model, "distilled")

    def _try(self, plan: Plan, model: nn.Module, how: str) -> None:
        self._bar.start("Judging")
        start, weights = time.monotonic(), {name: self._sites[name].parameters()[0].numel() for name in plan}
        frozen = frozen_copy(self._in_stock_dtypes(model), [name for name, form in plan.items() if form.is_int8], {})
        loss = self.judge.loss(frozen)
        runs = {"original": lambda: self._run(self._original), "ours": lambda: self._run(frozen)}
        for run in runs.values():
            run()
        slow, fast = map(min, interleave(runs, 3).values())
        sparsity = sum(plan[name].sparsity * count for name, count in weights.items()) / sum(weights.values())
        trial = Trial(f"{sparsity:.0%} sparse, {how}" if sparsity else f"dense, {_rounding(plan)}", loss, slow / fast)
        self.trials.append(trial)
        self._bar.say(f"{trial.what}: loss {loss:.4f}, {trial.speed_up:.2f}x")
        if loss <= self._max_loss and trial.speed_up > self._best.trial.speed_up:
            self._best = Candidate(plan, frozen, trial)
        error = self._choices.cost(plan).error
        if loss > self._max_loss and (self._missed is None or error < self._choices.cost(self._missed.plan).error):
            self._missed = Miss(plan, model, loss)
        self._judging_seconds = time.monotonic() - start

    def _run(self, model: nn.Module) -> None:
        with zeros_at_padding():
            for batch in self._held_out[:3]:
                batch.run(model)

    def _in_stock_dtypes(self, model: nn.Module) -> nn.Module:
        """Halves are fitted in fp32."""
        if all(dtype.itemsize != 2 for dtype in self._dtypes.values()):
            return model
        model = plain_copy(model)
        for name, x in (*model.named_parameters(), *model.named_buffers()):
            x.data = x.data.to(self._dtypes.get(name, x.dtype))
        return model


def _prunes(plan: Plan) -> bool:
    return any(form.sparsity for form in plan.values())


def _rounding(plan: Plan) -> str:
    return f"{sum(form.is_int8 for form in plan.values())} layers in int8"


def _in_fp32(batch: Batch) -> Batch:
    def widened(x: Any) -> Any:
        return x.float() if isinstance(x, torch.Tensor) and x.is_floating_point() else x

    return Batch(*mapped(widened, tuple(batch)))
