"""Pruned and int8 models, beside the int8 runtimes. They are fitted on training text, and judged on other text.

Making the models takes an hour. If `GAPLESS_BENCH_MODELS` names a folder, they are kept there for later runs.
"""

import copy
import functools
import os
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import gapless as gl
from examples.prune_sentiment import HEAD, read_sentences
from gapless.cli.batches import padded, sorted_batches, tokens_of

from .. import generators, peers
from ..harness import OURS, Case, Contender, Context, Results, Target, speedup
from ..peers import Inputs, Run
from ..runtimes import Classifier
from . import freeze_text, generation

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RUNTIMES = ["ONNX Runtime, int8", "OpenVINO, int8", "CTranslate2, int8"]
FROZEN, ROUNDED = "gapless.freeze", "gapless.freeze, int8"
ONE_SHOT, DISTILLED = "gapless, 80% sparse, int8", "gapless, 90% sparse, distilled, int8"


def _kept(name: str, make: Callable[[], Any]) -> Any:
    folder = os.environ.get("GAPLESS_BENCH_MODELS")
    if folder and Path(folder, name).exists():
        return gl.load(Path(folder, name))
    model = make()
    if folder:
        gl.save(model, Path(folder, name))
    return model


def _batches(model: Any, texts: list[str]) -> list[tuple[list[int], Inputs]]:
    import transformers

    name = model.name_or_path
    return sorted_batches(model, tokens_of(model, transformers.AutoTokenizer.from_pretrained(name), texts, name))


def _inputs(model: Any, texts: list[str]) -> list[Inputs]:
    return [inputs for _, inputs in _batches(model, texts)]


@functools.cache
def _sst(context: Context, part: str) -> tuple[list[str], torch.Tensor]:
    texts, labels = zip(*read_sentences(context.data / "text" / "sst" / f"{part}.txt"), strict=True)
    return list(texts), torch.tensor(labels)


def _classifier(**options: Any) -> Any:
    import transformers

    return transformers.AutoModelForSequenceClassification.from_pretrained(CLASSIFIER, **options)


def _runtimes(wrap: Callable[..., Any], calibration: list[Inputs], ctranslate2: Callable[[], Run]) -> dict[str, Any]:
    """ONNX Runtime's offline optimiser finds attention only where it is spelled out."""
    mask, axes = torch.ones(2, 9, dtype=torch.int64).tril(6), {0: "batch", 1: "length"}
    example, spelled = {"input_ids": mask * 999, "attention_mask": mask}, wrap(attn_implementation="eager")
    makers = (
        lambda: peers.Onnx(spelled, example, axes).onnx_runtime(spelled.model.config, int8=True),
        lambda: peers.Onnx(wrap(), example, axes).openvino(calibration),
        ctranslate2,
    )
    return dict(zip(RUNTIMES, makers, strict=True))


def _in_torch(wrapper: type, make: Callable[[], Any]) -> Callable[[], Run]:
    return lambda: torch.inference_mode()(partial(lambda model, inputs: model(**inputs), wrapper(make())))


def _case(note: str, makers: dict[str, Any], inputs: list[Inputs], quality: Any, targets: list[Target]) -> Case:
    def contender(name: str) -> Contender:
        run = makers[name]()
        return Contender(lambda: torch.cat([run(batch) for batch in inputs]), lambda x: [x], True, quality)

    return Case(note, {name: partial(contender, name) for name in makers}, targets, 3, 15, counts_memory=False)


def _quality(name: str, goal: float, what: str) -> Target:
    return Target(what, lambda results: results[name].quality + 0, goal)


def _pruned(context: Context, sparsity: float) -> Any:
    model = _classifier()
    data = _inputs(model, random.Random(0).sample(_sst(context, "train")[0], 512))
    return gl.sparse.prune(model, sparsity, data=data, exclude=HEAD)


def _distilled(context: Context) -> Any:
    teacher, texts = gl.freeze(_classifier(), int8=True), _sst(context, "train")[0]
    halves = [{name: x[part::2] for name, x in batch.items()} for batch in _inputs(teacher, texts) for part in (0, 1)]
    return gl.sparse.distill(_pruned(context, 0.9), teacher, halves, 30)


def _dev_set(context: Context, model: Any) -> tuple[list[Inputs], Callable[[torch.Tensor], float]]:
    """Its batches, and the accuracy of their logits."""
    texts, labels = _sst(context, "dev")
    numbers, inputs = zip(*_batches(model, texts), strict=True)
    truth = labels[[number for some in numbers for number in some]]
    return list(inputs), lambda logits: float((logits.argmax(1) == truth).float().mean())


def classifier(context: Context) -> Case:
    dense = _classifier()
    (inputs, accuracy), training = _dev_set(context, dense), _inputs(dense, _sst(context, "train")[0])

    def ctranslate2() -> Run:
        first = peers.ctranslate2_means(CLASSIFIER, "int8", most=1)
        return torch.no_grad()(lambda batch: dense.classifier(dense.pre_classifier(first(batch)).relu()))

    ours = {
        ROUNDED: lambda: gl.freeze(dense, int8=True),
        OURS: partial(_kept, "compressed", lambda: gl.compress(dense, training)),
        ONE_SHOT: partial(_kept, "one-shot", lambda: gl.freeze(_pruned(context, 0.8), int8=True)),
        DISTILLED: partial(_kept, "distilled", lambda: gl.freeze(_distilled(context), int8=True)),
    }
    makers = {FROZEN: _in_torch(Classifier, lambda: gl.freeze(dense))}
    makers |= _runtimes(lambda **options: Classifier(_classifier(**options)), training[::32], ctranslate2)
    makers |= {name: _in_torch(Classifier, make) for name, make in ours.items()}
    targets = [
        speedup(RUNTIMES, 2, "compress over the fastest runtime"),
        Target("compress's loss", lambda results: results[FROZEN].quality - results[OURS].quality, 0.01, at_most=True),
        _quality(DISTILLED, 0.895, "accuracy after distillation"),
    ]
    return _case("DistilBERT on SST-2's 872 dev sentences. gapless is gl.compress.", makers, inputs, accuracy, targets)


def one_shot(context: Context, sparsity: float, goal: float) -> Case:
    start = time.perf_counter()
    model = _pruned(context, sparsity)
    minutes, (inputs, accuracy) = (time.perf_counter() - start) / 60, _dev_set(context, model)
    targets = [_quality(OURS, goal, "accuracy"), Target("minutes to prune", lambda _: minutes, 3, at_most=True)]
    makers = {OURS: _in_torch(Classifier, lambda: gl.freeze(model, int8=True))}
    return _case("Refitted on 512 sentences, and then int8.", makers, inputs, accuracy, targets)


def _neighbours_kept(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The share of each sentence's ten nearest."""
    cosines = [(F.normalize(x) @ F.normalize(x).T).fill_diagonal_(-1) for x in (found, expected)]
    ours, theirs = (x.topk(10).indices for x in cosines)
    return float((ours[:, :, None] == theirs[:, None]).any(2).float().mean())


def _embedded(model: Any, inputs: list[Inputs]) -> torch.Tensor:
    with torch.inference_mode():
        return torch.cat([freeze_text.Means(model)(**batch) for batch in inputs])


def encoder(context: Context, model: str, compresses: bool) -> Case:
    """Every text that a model is fitted, calibrated or scored on is from the talks' other file."""
    name, count, _ = freeze_text.MODELS[model]
    dense, inputs = freeze_text.load(name).model, freeze_text.batches(context, name, "sorted sentences", count)
    others = sorted(set((context.data / "text" / "iwslt15-en-vi" / "tst2012.en").read_text("utf-8").splitlines()))
    random.Random(0).shuffle(others)
    scored, training, frozen = _inputs(dense, others[:512]), _inputs(dense, others[512:]), gl.freeze(dense)
    expected = _embedded(frozen, inputs)

    def compressed() -> Any:
        truth = _embedded(frozen, scored)
        return gl.compress(dense, training, 0.045, score=lambda x: _neighbours_kept(_embedded(x, scored), truth))

    makers = {FROZEN: _in_torch(freeze_text.Means, lambda: frozen)}
    makers |= _runtimes(partial(freeze_text.load, name), training[::4], partial(peers.ctranslate2_means, name, "int8"))
    makers[ROUNDED if compresses else OURS] = _in_torch(freeze_text.Means, lambda: gl.freeze(dense, int8=True))
    if compresses:
        makers[OURS] = _in_torch(freeze_text.Means, partial(_kept, model, compressed))
        targets = [speedup(RUNTIMES, 1.5, "speed over the fastest runtime"), _quality(OURS, 0.95, "neighbours kept")]
        return _case(f"{count} sentences.", makers, inputs, partial(_neighbours_kept, expected=expected), targets)
    targets = [speedup(RUNTIMES, 1.3, "speed over the fastest runtime"), _quality(OURS, 0.995, "mean cosine")]
    return _case(
        f"{count} sentences.", makers, inputs, lambda x: float(F.cosine_similarity(x, expected).mean()), targets
    )


def language_model(context: Context) -> Case:
    """The quality is the perplexity of four reviews. The layers are refitted on others."""
    (dense, tokenizer), prompts = generation.load(generation.CHAT), generation.chats(["Tell me a long story."])
    items = [torch.tensor(tokenizer.encode(text)[:256]) for text in generation.read_reviews(context, 44)]

    def pruned() -> Any:
        data = [
            padded(dense, items[at : at + 10]) | {"logits_to_keep": 1, "use_cache": False} for at in range(4, 44, 10)
        ]
        return gl.freeze(gl.sparse.prune(copy.deepcopy(dense), 0.5, data=data), int8=True)

    def contender(make: Callable[[], Any]) -> Contender:
        model = make()
        losses = [F.cross_entropy(model(x[None]).logits[0, :-1], x[1:], reduction="none") for x in items[:4]]
        generate = generators.padded_batch(model, eos_token_id=None)
        return Contender(partial(generate, prompts, 64), quality=lambda _: float(torch.cat(losses).mean().exp()))

    def llama_cpp() -> Contender:
        return Contender(partial(generators.llama_cpp(dense, tokenizer, 1, "-fa", "on", int8=True), prompts, 64))

    def tokens_a_second(results: Results) -> float:
        return 64 / results[OURS].seconds

    contenders = {
        FROZEN: partial(contender, lambda: gl.freeze(dense)),
        "llama.cpp, Q8_0": llama_cpp,
        "gapless, 50% sparse, int8": partial(contender, partial(_kept, "SmolLM2", pruned)),
        OURS: partial(contender, lambda: gl.freeze(dense, int8=True)),
    }
    targets = [speedup("llama.cpp, Q8_0", 1), Target("tokens a second", tokens_a_second, 0)]
    return Case("One prompt, and 64 new tokens.", contenders, targets, 7, 0, counts_memory=False)


CASES = {
    "DistilBERT, every way": classifier,
    "DistilBERT, 80% in one shot": partial(one_shot, sparsity=0.8, goal=0.895),
    "DistilBERT, 90% in one shot": partial(one_shot, sparsity=0.9, goal=0.865),
    "MiniLM-L6, compressed": partial(encoder, model="MiniLM-L6", compresses=True),
    "MiniLM-L6, dense int8": partial(encoder, model="MiniLM-L6", compresses=False),
    "BERT-base, dense int8": partial(encoder, model="BERT-base", compresses=False),
    "SmolLM2": language_model,
}
