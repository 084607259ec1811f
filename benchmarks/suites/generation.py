"""Greedy and beam search, beside the engines that people move to. `llama-server` is looked for on the PATH."""

import copy
import functools
import random
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

import gapless as gl
from gapless.generation.engine import Engine

from .. import generators, machine
from ..generators import Generate, Prompts
from ..harness import OURS, Case, Contender, Context, Target, speedup

CHAT, TRANSLATOR = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
STOCK, ACCELERATED = "stock transformers", "gapless.accelerate"
BATCHING, CTRANSLATE2, LLAMA_CPP = "generate_batch", "CTranslate2", "llama.cpp"
READING = "reading the weights once a token"


@functools.cache
def load(name: str, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
    import transformers

    kind = transformers.AutoModelForSeq2SeqLM if name == TRANSLATOR else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=dtype), transformers.AutoTokenizer.from_pretrained(name)


def chats(texts: list[str], system: str | None = None) -> Prompts:
    start = [{"role": "system", "content": system}] if system else []
    chats = [[*start, {"role": "user", "content": text}] for text in texts]
    return load(CHAT)[1].apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def read_reviews(context: Context, count: int) -> list[str]:
    lines = (context.data / "text" / "imdb" / "reviews.tsv").read_text("utf-8").split("\n")
    return [line.partition("\t")[2] for line in lines[1 : 1 + count]]


def _sentences(context: Context, count: int) -> list[str]:
    lines = (context.data / "text" / "iwslt15-en-vi" / "tst2013.en").read_text("utf-8").splitlines()
    return random.Random(0).sample(lines, count)


def _case(
    prompts: Prompts, most: int, makers: dict[str, Callable[[], Generate]], targets: list[Target], **how: Any
) -> Case:
    """Ours must give exactly the first one's tokens. For the others, the table shows how far theirs are."""

    def as_tensor(found: Prompts) -> list[torch.Tensor]:
        return [torch.tensor([row + [0] * (most - len(row)) for row in found])]

    def contender(name: str) -> Contender:
        return Contender(partial(makers[name](), prompts, most), as_tensor, not name.startswith(OURS))

    note = f"{len(prompts)} prompts of {sum(map(len, prompts)):,} tokens, and up to {most} new ones each."
    contenders = {name: partial(contender, name) for name in makers}
    return Case(note, contenders, targets, budget=0, tolerance=0, counts_memory=False, **how)


def _in_torch(model: Any, **options: Any) -> dict[str, Callable[[], Generate]]:
    return {
        STOCK: lambda: generators.padded_batch(copy.deepcopy(model).float(), **options),
        ACCELERATED: lambda: generators.padded_batch(gl.accelerate(copy.deepcopy(model)), **options),
        OURS: lambda: generators.padded_batch(gl.freeze(model), **options),
    }


def _cache_over_tokens(model: Any, prompts: Prompts, most: int) -> float:
    """The slots that are allocated, over the most that the running sequences list."""
    held, step = [], Engine.step

    def counting(engine: Engine, searches: list[Any]) -> None:
        tokens = sum(len(x.slots) + len(x.pending) for search in searches for x in search.running)
        step(engine, searches)
        held.append((engine.cache.slots, tokens))

    with mock.patch.object(Engine, "step", counting):
        generators.padded_batch(gl.freeze(model))(prompts, most)
    return max(slots for slots, _ in held) / max(tokens for _, tokens in held)


def reviews(context: Context) -> Case:
    (model, tokenizer), prompts = load(CHAT), chats([f"Summarise this review:\n{x}" for x in read_reviews(context, 8)])
    peers = {
        BATCHING: lambda: generators.continuous_batching(copy.deepcopy(model)),
        CTRANSLATE2: partial(generators.ctranslate2, CHAT, False, 2),
        LLAMA_CPP: partial(generators.llama_cpp, model, tokenizer, 8, "-fa", "on"),
    }
    targets = [
        speedup(STOCK, 4.5),
        speedup(peers, 1.2, "speed over the fastest peer"),
        Target("accelerate's speed over stock", lambda found: found[STOCK].seconds / found[ACCELERATED].seconds, 3),
        Target("the cache over the real tokens", lambda _: _cache_over_tokens(model, prompts, 48), 1.15, at_most=True),
    ]
    return _case(prompts, 48, _in_torch(model) | peers, targets)


def one_prompt(context: Context, dtype: torch.dtype) -> Case:
    """Stock and CTranslate2 have the weights in fp32, which is faster for them on a CPU with no bf16 unit."""
    (model, tokenizer), prompts, most = load(CHAT, dtype), chats(["Tell me a long story."]), 64
    peers = {
        CTRANSLATE2: partial(generators.ctranslate2, CHAT, False, 1),
        LLAMA_CPP: partial(generators.llama_cpp, model, tokenizer, 1, "-fa", "on"),
    }

    targets = [speedup(READING, 0.75, "share of the bandwidth"), speedup(peers, 1, "speed over the fastest peer")]
    case = _case(prompts, most, _in_torch(model) | peers, targets, rounds=5)
    steps = len(generators.padded_batch(gl.freeze(model))(prompts, most)[0])
    case.contenders[READING] = lambda: Contender(machine.reading(sum(x.nbytes for x in model.parameters()), steps))
    return case


def translation(context: Context, beams: int) -> Case:
    model, tokenizer = load(TRANSLATOR)
    prompts = tokenizer([f"translate English to German: {x}" for x in _sentences(context, 32)])["input_ids"]
    peers = {CTRANSLATE2: partial(generators.ctranslate2, TRANSLATOR, True, 32, beam_size=beams)}
    return _case(prompts, 128, _in_torch(model, num_beams=beams) | peers, [speedup(CTRANSLATE2, 1.3)])


def shared_start(context: Context) -> Case:
    model, tokenizer = load(CHAT)
    system = tokenizer.decode(tokenizer(" ".join(read_reviews(context, 3)))["input_ids"][:492])
    prompts, makers = chats(_sentences(context, 64), system), _in_torch(model)
    del makers[ACCELERATED]
    shared = next(n for n, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1)
    makers[CTRANSLATE2] = partial(generators.ctranslate2, CHAT, False, 16, shared)
    case = _case(prompts, 16, makers, [speedup(STOCK, 10)], rounds=2)
    case.note += f" They share their first {shared}."
    return case


def many_prompts(context: Context) -> Case:
    fast, prompts = gl.freeze(load(CHAT)[0]), chats(_sentences(context, 640))

    def contender(count: int) -> Contender:
        run = partial(gl.generate, fast, max_new_tokens=16, token_budget=2048, progress=False)
        run(prompts[:8])
        return Contender(partial(run, prompts[:count]))

    few = "a tenth of the prompts"
    targets = [
        Target("time over that of a tenth", lambda found: found[OURS].seconds / found[few].seconds, 11, at_most=True),
        Target("peak memory likewise", lambda found: found[OURS].peak_bytes / found[few].peak_bytes, 1.1, at_most=True),
    ]
    contenders = {few: partial(contender, 64), OURS: partial(contender, 640)}
    return Case("gapless.generate on 640 sentences, with a budget of 2,048 tokens.", contenders, targets, 2, 0)


CASES = {
    "SmolLM2, 8 reviews": reviews,
    "SmolLM2, one prompt, fp32": partial(one_prompt, dtype=torch.float32),
    "SmolLM2, one prompt, bf16": partial(one_prompt, dtype=torch.bfloat16),
    "T5-small, greedy": partial(translation, beams=1),
    "T5-small, 4 beams": partial(translation, beams=4),
    "SmolLM2, 64 prompts with one start": shared_start,
    "SmolLM2, ten times the prompts": many_prompts,
}
