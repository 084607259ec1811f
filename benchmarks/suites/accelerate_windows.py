"""ModernBERT's local layers on long documents. Their cost should follow the length, and not its square."""

import copy
from functools import partial
from typing import Any

import torch

import gapless as gl

from ..harness import OURS, Case, Contender, Context, Results, Target

SHORT = "gapless, a tenth of the length"


def local_layers(context: Context, shares: tuple[float, ...]) -> Case:
    import transformers

    config = transformers.ModernBertConfig(num_hidden_layers=2, layer_types=["sliding_attention"] * 2)
    stock = transformers.ModernBertModel(config).eval()
    fast, ids = gl.accelerate(copy.deepcopy(stock)), torch.randint(1000, 20000, (len(shares), 8000))

    def contender(model: Any, length: int) -> Contender:
        mask = (torch.arange(length) < length * torch.tensor(shares)[:, None]).long()
        run = torch.inference_mode()(lambda: [model(ids[:, :length], attention_mask=mask)[0][:, 0]])
        return Contender(run, list if length == 8000 else None)

    def growth(results: Results) -> float:
        return results[OURS].seconds / results[SHORT].seconds

    contenders = {
        "stock": partial(contender, stock, 8000),
        SHORT: partial(contender, fast, 800),
        OURS: partial(contender, fast, 8000),
    }
    targets = [Target("time at ten times the length", growth, 13, at_most=True)]
    return Case("Two local layers of ModernBERT-base, with random weights, on 8,000 tokens.", contenders, targets)


CASES = {"one document": partial(local_layers, shares=(1,)), "a padded pair": partial(local_layers, shares=(1, 0.5))}
