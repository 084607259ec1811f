"""Text encoders, frozen, beside the runtimes that people export to. Each contender gives mean-pooled embeddings."""

import copy
import functools
import random
from functools import partial
from typing import Any

import torch
from torch import nn

import gapless as gl

from .. import peers
from ..harness import OURS, Case, Contender, Context, speedup
from ..peers import Inputs, Run

# Each with the number of sorted sentences and of reviews that it is timed on.
MODELS = {
    "MiniLM-L6": ("sentence-transformers/all-MiniLM-L6-v2", 512, 32),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", 96, 8),
    "BERT-base": ("google-bert/bert-base-uncased", 96, 8),
}
BATCH, REVIEW_TOKENS, QUERIES = 32, 256, 40
STOCK, ACCELERATED = "stock transformers", "gapless.accelerate"
RUNTIMES = ["ONNX Runtime", "ONNX Runtime, fused", "OpenVINO", "CTranslate2"]


class Means(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        hidden, mask = self.model(input_ids=input_ids, attention_mask=attention_mask)[0], attention_mask[..., None]
        return (hidden * mask).sum(1) / mask.sum(1)


def _in_torch(model: nn.Module) -> Run:
    return torch.inference_mode()(lambda inputs: model(**inputs))


def load(name: str, **options: Any) -> nn.Module:
    import transformers

    return Means(transformers.AutoModel.from_pretrained(name, **options)).eval()


@functools.lru_cache(maxsize=1)
def _makers(name: str) -> dict[str, Any]:
    """The offline optimiser finds attention only where it is spelled out."""
    model, mask = load(name), torch.ones(2, 9, dtype=torch.int64).tril(6)
    example, axes = {"input_ids": mask * 999, "attention_mask": mask}, {0: "batch", 1: "length"}
    exported, spelled = (peers.Onnx(x, example, axes) for x in (model, load(name, attn_implementation="eager")))
    makers = {
        STOCK: lambda: _in_torch(model),
        "ONNX Runtime": exported.onnx_runtime,
        "ONNX Runtime, fused": partial(spelled.onnx_runtime, model.model.config),
        "OpenVINO": exported.openvino,
        "CTranslate2": partial(peers.ctranslate2_means, name),
        ACCELERATED: lambda: _in_torch(gl.accelerate(copy.deepcopy(model))),
        OURS: lambda: _in_torch(gl.freeze(model)),
    }
    return {contender: functools.cache(make) for contender, make in makers.items()}


def batches(context: Context, name: str, kind: str, count: int) -> list[Inputs]:
    import transformers

    tokenizer, folder = transformers.AutoTokenizer.from_pretrained(name), context.data / "text"
    if kind == "reviews":
        texts = (folder / "imdb" / "reviews.tsv").read_text("utf-8").split("\n")[1:200]
    else:
        texts = (folder / "iwslt15-en-vi" / "tst2013.en").read_text("utf-8").splitlines()
    items = tokenizer(texts, truncation=True, max_length=REVIEW_TOKENS)["input_ids"]
    items = random.Random(0).sample([x for x in items if kind != "reviews" or len(x) == REVIEW_TOKENS], count)
    size = 1 if kind == "one sentence" else BATCH
    items = items if size == 1 else sorted(items, key=len)
    return [dict(tokenizer.pad({"input_ids": items[n : n + size]}, return_tensors="pt")) for n in range(0, count, size)]


def _contender(make: Any, inputs: list[Inputs]) -> Contender:
    run = make()
    return Contender(lambda: [run(batch) for batch in inputs], lambda found: [torch.cat(found)])


def _note(inputs: list[Inputs]) -> str:
    masks = [batch["attention_mask"] for batch in inputs]
    tokens, cells = sum(int(mask.sum()) for mask in masks), sum(mask.numel() for mask in masks)
    return f"{sum(map(len, masks))} items in {len(masks)} calls: {tokens} tokens, occupancy {tokens / cells:.0%}."


def encoder(context: Context, model: str, kind: str) -> Case:
    name, sentences, reviews = MODELS[model]
    inputs = batches(context, name, kind, {"sorted sentences": sentences, "reviews": reviews}.get(kind, QUERIES))
    contenders = {contender: partial(_contender, make, inputs) for contender, make in _makers(name).items()}
    targets = [speedup(RUNTIMES, 1.3, "speed over the fastest runtime")]
    if (model, kind) == ("BERT-base", "one sentence"):
        alone = speedup(STOCK, 2, "accelerate's speed over stock")
        targets.append(alone._replace(figure=lambda results: results[STOCK].seconds / results[ACCELERATED].seconds))
    return Case(_note(inputs), contenders, targets, 5, 25, 1e-4, counts_memory=False)


def sparse(context: Context) -> Case:
    name, sentences, _ = MODELS["BERT-base"]
    inputs, dense = batches(context, name, "sorted sentences", sentences), load(name)
    pruned = copy.deepcopy(dense)
    gl.sparse.prune(pruned.model.encoder, 0.9)
    frozen = {"unpruned, frozen": dense, OURS: pruned}
    contenders = {"pruned, not frozen": partial(_contender, partial(_in_torch, pruned), inputs)}
    contenders |= {key: partial(_contender, lambda x=x: _in_torch(gl.freeze(x)), inputs) for key, x in frozen.items()}
    contenders["unpruned, frozen"] = lambda make=contenders["unpruned, frozen"]: make()._replace(outputs=None)
    return Case(_note(inputs), contenders, [speedup("unpruned, frozen", 3.7)], 9, 0, 1e-4, counts_memory=False)


CASES = {
    f"{model}, {kind}": partial(encoder, model=model, kind=kind)
    for model in MODELS
    for kind in ("sorted sentences", "reviews", "one sentence")
} | {"BERT-base 90% sparse, sorted sentences": sparse}
