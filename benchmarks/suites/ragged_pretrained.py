"""Pretrained Hugging Face models: BERT-base on real sentences, and ResNet-50 on images of many sizes."""

import copy
import html
import random
from functools import partial
from typing import Any

import torch

import gapless as gl

from ..harness import OURS, Case, Contender, Context, speedup

BERT, RESNET, BATCH = "google-bert/bert-base-uncased", "microsoft/resnet-50", 32


def bert(context: Context, training: bool, by_length: bool) -> Case:
    """Three batches, spread evenly over one shuffled or sorted epoch."""
    import transformers

    lines = (context.data / "text" / "iwslt15-en-vi" / "tst2013.en").read_text(encoding="utf-8").splitlines()
    tokenizer, sentences = transformers.AutoTokenizer.from_pretrained(BERT), list(map(html.unescape, lines))
    random.Random(0).shuffle(sentences)
    if by_length:
        sentences.sort(key=lambda sentence: len(tokenizer.tokenize(sentence)))
    texts = (sentences[start : start + BATCH] for start in (len(sentences) * n // 6 for n in (1, 3, 5)))
    batches = [tokenizer(text, padding=True, return_tensors="pt").to(context.device) for text in texts]
    occupancy = torch.cat([batch.attention_mask.flatten() for batch in batches]).double().mean().item()
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(BERT).to(context.device)
    labels = torch.arange(BATCH, device=context.device) % 2

    def contender(prepare: Any) -> Contender:
        model = prepare(copy.deepcopy(stock))
        infer = torch.no_grad()(lambda: [model.eval()(**batch).logits for batch in batches])
        if not training:
            return Contender(infer, list)
        optimiser = torch.optim.AdamW(model.parameters(), lr=0, fused=True)

        def train() -> None:
            for batch in batches:
                model.train()(**batch, labels=labels).loss.backward()
                optimiser.step()
                optimiser.zero_grad()

        return Contender(train, lambda _: infer())  # dropout makes training's own outputs random

    contenders = {"padded": partial(contender, lambda model: model), OURS: partial(contender, gl.accelerate)}
    note = f"3 batches of {BATCH} sentences, occupancy {occupancy:.1%}."
    goal = (1.25 if training else 1) if by_length else 0.9 / occupancy
    return Case(note, contenders, [speedup("padded", goal)], rounds=3 if training else 5)


def resnet(context: Context) -> Case:
    import transformers

    model, rng = transformers.AutoModel.from_pretrained(RESNET).to(context.device), random.Random(0)
    model = model.eval().requires_grad_(False).to(memory_format=torch.channels_last)  # the fastest for dense
    images = [torch.randn(3, rng.randint(64, 512), rng.randint(64, 512), device=context.device) for _ in range(16)]

    def dense(x: torch.Tensor) -> torch.Tensor:
        return model(x.contiguous(memory_format=torch.channels_last)).pooler_output

    contenders = {
        "loop": partial(Contender, lambda: [torch.cat([dense(image[None]) for image in images])], list),
        "padded": partial(Contender, lambda: dense(gl.pack(images, (1, 2)).padded())),  # a different answer
        OURS: partial(Contender, lambda: [model(gl.pack(images, (1, 2))).pooler_output], list),
    }
    note = f"16 images of 64 to 512 pixels a side, occupancy {gl.pack(images).occupancy:.1%}."
    return Case(note, contenders, [speedup("padded", 1), speedup("loop", 1)], rounds=5)


CASES = {
    "BERT-base inference, shuffled": partial(bert, training=False, by_length=False),
    "BERT-base inference, sorted": partial(bert, training=False, by_length=True),
    "ResNet-50 inference": resnet,
}
