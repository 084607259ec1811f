"""`gapless.generate`: any number of prompts, with no batches to make."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from ..kernels.devices import warn_once
from ..progress import progress_bar
from .generating import PackedGenerate, joint_call
from .transformers import find

if TYPE_CHECKING:
    from ..generation.admission import Job
    from .decoding import GenerateRun

_ONLY_FOR_BATCHES = ("streamer", "return_dict_in_generate", "attention_mask", "input_ids", "inputs")


def generate(
    model: Any, prompts: Iterable[Iterable[int]], *, token_budget: int = 8192, progress: bool = True, **options: Any
) -> list[list[int]]:
    """Continues each prompt as `model.generate` would continue it alone. New prompts start as others end.

    Args:
        model: a Hugging Face model that can generate. A frozen one is fastest.
        prompts: lists of token ids, with no padding. For an encoder-decoder, they are the encoder's.
        token_budget: the most tokens that the running prompts may come to hold, which bounds the cache's memory. A
            start that they share counts once. A prompt that needs more runs alone.
        progress: whether to show a bar, if standard error is a terminal.
        **options: those of `model.generate`, such as `max_new_tokens`, `num_beams` or `do_sample`.

    Returns:
        Each prompt's new tokens, in the order of the prompts, with the token that ended them. With
        `num_return_sequences`, a prompt's lists follow each other.
    """
    from .decoding import GenerateRun  # it imports LLVM

    parts: list[Any] = list(find(model)) if isinstance(model, torch.nn.Module) else []
    if len(parts) != 1 or not hasattr(model, "generate"):
        raise TypeError(f"generate needs a Hugging Face model that can generate, not a {type(model).__name__}.")
    for name in _ONLY_FOR_BATCHES:
        if options.get(name) is not None and options[name] is not False:
            raise TypeError(f"gapless.generate takes and returns lists of ids. For {name}, call model.generate.")
    if token_budget < 1:
        raise ValueError(f"token_budget must be at least 1, not {token_budget}.")
    items = [_checked(parts[0], number, prompt) for number, prompt in enumerate(prompts)]
    hook = parts[0].generate if isinstance(parts[0].generate, PackedGenerate) else PackedGenerate(parts[0])
    is_plain = model is parts[0] and "generate" not in vars(model)
    run = _Run(GenerateRun(hook, defers=True), hook if is_plain else model.generate, items, options)
    with progress_bar(progress) as bar, torch.no_grad():
        bar.start("Generating", len(items))
        for done in run.counts(token_budget):
            bar.reach(done)
    return [tokens for number in range(len(items)) for tokens in run.results[number]]


def _checked(model: Any, number: int, prompt: Any) -> list[int]:
    try:
        ids = list(map(operator.index, prompt.tolist() if isinstance(prompt, torch.Tensor) else prompt))
    except TypeError:
        raise TypeError(
            f'prompt {number} must be a list of token ids, not {prompt!r:.60}. Pass tokenizer(texts)["input_ids"].'
        ) from None
    if not ids:
        raise ValueError(f"prompt {number} is empty. Give it at least one token, such as the tokenizer's BOS.")
    words = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if words and not 0 <= min(ids) <= max(ids) < words:
        wrong = max(ids) if max(ids) >= words else min(ids)
        raise IndexError(f"prompt {number} has the id {wrong}, but the vocabulary has {words}. Use its own tokenizer.")
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if context and 0 < context < len(ids):
        raise ValueError(
            f"prompt {number} has {len(ids):,} tokens, but the model's context is {context:,}. Pass truncation=True to "
            "the tokenizer."
        )
    return ids


class _Run:
    """`start` is the model's `generate`, which gives a search where `call` covers it, and otherwise its result."""

    def __init__(self, call: GenerateRun, start: Any, prompts: list[list[int]], options: dict[str, Any]) -> None:
        self._call, self._start, self._prompts, self._options = call, start, prompts, options
        self._model = call.hook.model
        self.results: dict[int, list[list[int]]] = {}

    def counts(self, budget: int) -> Iterator[int]:
        """Of the prompts that are done."""
        from ..generation.admission import finished

        for job in finished(lambda searches: self._call.engine.step(searches), self._jobs(), budget):  # type: ignore[union-attr]
            if job.search is not None:
                self.results[job.number] = job.search.new_tokens()
            yield len(self.results)

    def _jobs(self) -> Iterator[Job]:
        """In an order that puts prompts with one start next to each other."""
        from ..generation.admission import Job

        for number in sorted(range(len(self._prompts)), key=self._prompts.__getitem__):
            prompt, found = self._prompts[number], self._started(number)
            if isinstance(found, torch.Tensor):
                warn_once(f"gapless.generate runs prompts one at a time: {self._call.reason or 'it has no such mode'}.")
                self.results[number] = self._new_tokens(prompt, found)
                yield Job(number, None, [], 0)
            elif self._model.config.is_encoder_decoder:
                yield Job(number, found, [], len(prompt) + found.most_new_tokens)
            else:
                yield Job(number, found, prompt, found.most_new_tokens)

    def _started(self, number: int) -> Any:
        ids = torch.tensor([self._prompts[number]], device=self._model.device)
        options = self._options | {"attention_mask": torch.ones_like(ids), "return_dict_in_generate": False}
        if allowed := self._options.get("prefix_allowed_tokens_fn"):
            options["prefix_allowed_tokens_fn"] = lambda _, so_far: allowed(number, so_far)
        before = joint_call.set(self._call)
        try:
            return self._start(input_ids=ids, **options)
        except Exception as error:
            error.add_note(f"This came from prompt {number}, which has {ids.size(1):,} tokens.")
            raise
        finally:
            joint_call.reset(before)

    def _new_tokens(self, prompt: list[int], rows: torch.Tensor) -> list[list[int]]:
        """Of the stock result, whose rows are padded behind their first end token."""
        given = self._options.get("generation_config")
        choices = (
            self._options.get("eos_token_id"),
            given and given.eos_token_id,
            self._model.generation_config.eos_token_id,
        )
        ends = torch.tensor(next((x for x in choices if x is not None), []), dtype=rows.dtype, device=rows.device)
        rows = rows[:, 1 if self._model.config.is_encoder_decoder else len(prompt) :]
        is_end = torch.isin(rows, ends).int()
        return [
            row[keeps].tolist() for row, keeps in zip(rows, (is_end.cumsum(1) == is_end) & (rows >= 0), strict=True)
        ]
