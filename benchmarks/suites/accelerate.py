"""Padding and pruned weights together: BERT-base at 90% sparsity, on batches of real sentences."""

import copy
import functools
import random
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

import gapless as gl

from .. import pruned
from ..harness import OURS, Case, Contender, Context, speedup
from ..runtimes import Batch, Exported, Logits
from .sparse_models import twins

BATCH, MOST_OCCUPANCY = 32, 0.35
COMPACT = "gapless, compact layers"
STOCK, RUNTIMES = "stock transformers", ["ONNX Runtime", "OpenVINO"]


@functools.cache
def _models() -> tuple[nn.Module, nn.Module, Exported]:
    dense, compact = twins(pruned.BERT, "AutoModelForSequenceClassification")
    return dense, compact, Exported(dense)


def _batch(context: Context, is_sorted: bool) -> Batch:
    """Of the shuffled batches at 35% occupancy or less, the fullest; or the middle one of the sorted corpus."""
    import transformers

    lines = (context.data / "text" / "iwslt15-en-vi" / "tst2013.en").read_text("utf-8").splitlines()
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(pruned.BERT), random.Random(0)
    items = tokenizer(lines)["input_ids"]
    if is_sorted:
        chosen = sorted(items, key=len)[(len(items) - BATCH) // 2 :][:BATCH]
    else:
        drawn = (rng.sample(items, BATCH) for _ in range(100))
        chosen = max((batch for batch in drawn if _occupancy(batch) <= MOST_OCCUPANCY), key=_occupancy)
    return dict(tokenizer.pad({"input_ids": chosen}, return_tensors="pt"))


def _occupancy(items: list[list[int]]) -> float:
    return sum(map(len, items)) / len(items) / max(map(len, items))


def _note(batch: Batch) -> str:
    mask = batch["attention_mask"]
    return f"{len(mask)} sentences, {int(mask.sum())} tokens, occupancy {mask.float().mean():.1%}."


def _in_torch(model: nn.Module) -> Logits:
    return torch.inference_mode()(lambda batch: model(**batch).logits)


def inference(context: Context, is_sorted: bool) -> Case:
    batch, (dense, compact, exported) = _batch(context, is_sorted), _models()
    makers = {
        STOCK: lambda: _in_torch(dense),
        "ONNX Runtime": partial(exported.onnx_runtime, "fp32"),
        "OpenVINO": partial(exported.openvino, "fp32", []),
        "OpenVINO, bf16": partial(exported.openvino, "bf16", []),
        "ONNX Runtime, int8": partial(exported.onnx_runtime, "int8"),
        "OpenVINO, int8": partial(exported.openvino, "int8", [_batch(context, False)]),
        "gapless, padding only": lambda: _in_torch(gl.accelerate(copy.deepcopy(dense), parts="ragged")),
        "gapless, weights only": lambda: _in_torch(gl.accelerate(copy.deepcopy(dense), parts="sparse")),
        COMPACT: lambda: _in_torch(gl.accelerate(copy.deepcopy(compact))),
        OURS: lambda: _in_torch(gl.accelerate(copy.deepcopy(dense))),
    }

    def contender(name: str) -> Contender:
        return Contender(partial(makers[name](), batch), lambda logits: [logits], name.endswith(("bf16", "int8")))

    targets = [speedup(STOCK, 12)] * (not is_sorted) + [speedup(name, 1) for name in RUNTIMES]
    contenders = {name: partial(contender, name) for name in makers}
    return Case(_note(batch), contenders, targets, 5, 0, 1e-5, counts_memory=False)


def fine_tuning(context: Context) -> Case:
    """Dense layers keep their zeros by masking the gradients. Dropout is off, so that the losses can be compared."""
    batch, (dense, compact, _) = _batch(context, False) | {"labels": torch.arange(BATCH) % 2}, _models()

    def contender(base: nn.Module, prepare: Any) -> Contender:
        model = prepare(copy.deepcopy(base).requires_grad_())
        masks = [(x, x != 0) for x in model.parameters() if x.dim() == 2 and (x == 0).float().mean() > 0.5]
        optimiser = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

        def step() -> list[torch.Tensor]:
            optimiser.zero_grad()
            (loss := model(**batch).loss).backward()
            for parameter, mask in masks:
                parameter.grad.mul_(mask)
            optimiser.step()
            return [loss]

        return Contender(step, list)

    contenders = {
        STOCK: partial(contender, dense, lambda model: model),
        "gapless, zeros with no mask": partial(contender, dense, gl.accelerate),
        "gapless, torch's masks": partial(contender, dense, lambda model: gl.accelerate(_with_masks(model))),
        OURS: partial(contender, compact, gl.accelerate),
    }
    return Case(f"{_note(batch)} Forward, backward and AdamW.", contenders, [speedup(STOCK, 6)], 3, 0, 1e-5)


def _with_masks(model: Any) -> nn.Module:
    """The zeros behind the masks are filled, so that no gradient is masked twice."""
    for layer in model.base_model.modules():
        if isinstance(layer, nn.Linear):
            prune.custom_from_mask(layer, "weight", layer.weight != 0)
            layer.get_parameter("weight_orig").data += layer.weight_mask == 0
    return model


def nothing_to_remove(context: Context) -> Case:
    import transformers

    stock = transformers.AutoModelForSequenceClassification.from_pretrained(pruned.BERT).eval()
    batch = {"input_ids": torch.randint(1000, 20000, (1, 64)), "attention_mask": torch.ones(1, 64, dtype=torch.int64)}
    fast = copy.deepcopy(stock, {id(x): x for x in stock.parameters()})  # on the same weights, so in the same memory
    models = {STOCK: stock, OURS: gl.accelerate(fast)}
    runs = {name: partial(_in_torch(model), batch) for name, model in models.items()}
    contenders = {name: partial(Contender, run, lambda logits: [logits]) for name, run in runs.items()}
    return Case("Unpruned, on one sequence of 64 tokens.", contenders, [speedup(STOCK, 0.98)], 100, 0, 1e-5, False)


CASES = {
    "inference, shuffled": partial(inference, is_sorted=False),
    "inference, sorted by length": partial(inference, is_sorted=True),
    "a fine-tuning step": fine_tuning,
    "nothing to remove": nothing_to_remove,
}
