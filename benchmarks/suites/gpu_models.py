"""Hugging Face models on a GPU, stock and accelerated. The weights are random, so that no download is needed."""

import copy
from functools import partial
from typing import Any

import torch

import gapless as gl

from .. import lengths
from ..harness import OURS, Case, Contender, Context, speedup

CONFIGS = {
    "bert": {},
    "t5": {},
    "modernbert": {},
    "llama": {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3},
}
LONGEST = 512


def _model(family: str, head: str) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
    return getattr(transformers, f"AutoModel{head}").from_config(config).eval()


def _reviews(context: Context, longest: int, side: str = "right") -> tuple[dict[str, torch.Tensor], str]:
    sizes, source = lengths.real_or_drawn(lengths.reviews, context.data)
    items = [torch.randint(1000, 20000, (min(size, longest),)) for size in sizes]
    ids = torch.nn.utils.rnn.pad_sequence(items, True, padding_side=side)
    note = f"{source} {len(items)} reviews at {float((ids > 0).float().mean()):.0%} occupancy."
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}, note


def encoder(context: Context, family: str, trains: bool, times_longer: int = 1) -> Case:
    stock = _model(family, "ForTextEncoding" if family == "t5" else "")
    inputs, note = _reviews(context, LONGEST * times_longer)

    def contender(change: Any) -> Contender:
        model = change(copy.deepcopy(stock))

        def run() -> list[torch.Tensor]:
            with torch.set_grad_enabled(trains), torch.autocast(torch.device(context.device).type, torch.bfloat16):
                first = model(**inputs).last_hidden_state[:, 0]
            if trains:
                first.float().sin().sum().backward()
                model.zero_grad()
            return [first]

        return Contender(run, list)

    contenders = {"stock": partial(contender, lambda model: model), OURS: partial(contender, gl.accelerate)}
    return Case(f"{note} bf16 autocast.", contenders, [speedup("stock", 1.3)], budget=2, tolerance=0.1)


def generating(context: Context) -> Case:
    """Random weights tie too often for the tokens to be compared. The tests do that."""
    stock, (inputs, note) = _model("llama", "ForCausalLM"), _reviews(context, LONGEST, "left")
    options = {"max_new_tokens": 32, "min_new_tokens": 32, "pad_token_id": 0}

    def contender(change: Any) -> Contender:
        return Contender(partial(change(copy.deepcopy(stock)).generate, **inputs, **options))

    contenders = {"stock": partial(contender, lambda model: model), OURS: partial(contender, gl.freeze)}
    return Case(f"{note} 32 new tokens, fp32.", contenders, [speedup("stock", 1.5)], budget=2, counts_memory=False)


CASES = {
    "BERT-base, inference": partial(encoder, family="bert", trains=False),
    "BERT-base, forward and backward": partial(encoder, family="bert", trains=True),
    "a small Llama generating": generating,
    "T5-small's encoder, forward and backward": partial(encoder, family="t5", trains=True),
    "ModernBERT-base, inference": partial(encoder, family="modernbert", trains=False, times_longer=4),
}
