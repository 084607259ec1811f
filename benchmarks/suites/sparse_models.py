"""Training a pruned layer, whole pruned models, and what a sparse layer costs to store and to make."""

import copy
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import gapless as gl

from .. import pruned
from ..harness import OURS, Case, Contender, Context, Target, speedup

RESNET = "microsoft/resnet-50"


def training(context: Context, tokens: int) -> Case:
    weights = [pruned.bert_weight(shape, 5, 0.9, (1, 1)) for shape in pruned.LAYERS]
    inputs = [torch.randn(tokens, weight.size(1), requires_grad=True) for weight in weights]
    seeds = [torch.randn(tokens, len(weight)) for weight in weights]

    def contender(prepare: Any) -> Contender:
        layers = [prepare(pruned.linear_of(weight).requires_grad_()) for weight in weights]

        def run() -> list[Any]:
            calls = zip(layers, inputs, seeds, strict=True)
            return [torch.autograd.grad(layer(x), (x, *layer.parameters()), seed) for layer, x, seed in calls]

        def outputs(grads: list[Any]) -> list[torch.Tensor]:
            pairs = zip(grads, weights, strict=True)
            kept = [grad[w != 0] if grad.shape == w.shape else grad.flatten() for (_, grad), w in pairs]
            return [of_input for of_input, _ in grads] + kept

        return Contender(run, outputs)

    contenders = {
        "dense": partial(contender, lambda layer: layer),
        OURS: partial(contender, gl.sparse.SparseLinear.from_dense),
    }
    return Case("BERT-base's three shapes, 90% sparse.", contenders, [speedup("dense", 4)], rounds=7, budget=3)


def twins(name: str, auto: str) -> tuple[nn.Module, nn.Module]:
    """A model pruned to 90%, as a stock dense one with zeros, and with compact layers."""
    import transformers

    dense = getattr(transformers, auto).from_pretrained(name).eval().requires_grad_(False)
    compact = copy.deepcopy(dense)
    dense.base_model.load_state_dict(gl.sparse.prune(compact.base_model, 0.9).state_dict())
    return dense, compact


def inference(model: nn.Module, x: torch.Tensor) -> Contender:
    return Contender(torch.inference_mode()(lambda: [model(x).logits]), list)


def bert(context: Context, tokens: int) -> Case:
    dense, sparse = twins(pruned.BERT, "AutoModelForSequenceClassification")
    ids = torch.randint(1000, 20000, (1, tokens))
    contenders = {"dense": partial(inference, dense, ids), OURS: partial(inference, sparse, ids)}
    return Case("One sequence, 90% sparse.", contenders, [speedup("dense", 3.5)], rounds=9, tolerance=1e-5)


def resnet(context: Context, batch: int) -> Case:
    dense, sparse = twins(RESNET, "AutoModelForImageClassification")
    x, last = torch.randn(batch, 3, 224, 224), {"memory_format": torch.channels_last}
    contenders = {
        "dense": partial(inference, dense, x),
        "dense, channels last": partial(inference, copy.deepcopy(dense).to(**last), x.to(**last)),
        OURS: partial(inference, sparse, x),
        "gapless, channels last": partial(inference, sparse, x.to(**last)),
    }
    targets = [speedup(["dense", "dense, channels last"], 2, "speed over the fastest dense")]
    return Case(f"{batch} images of 224 pixels a side, 90% sparse.", contenders, targets, rounds=9, tolerance=1e-4)


def footprint(context: Context, shape: str) -> Case:
    """Counts the parameters, and every array that the layer still holds after inference at several token counts."""
    dense, inputs = pruned.linear_of(pruned.bert_weight(shape, 5, 0.9, (1, 1))), []
    inputs += [torch.randn(tokens, dense.in_features) for tokens in (1, 16, 128, 2048)]

    def served() -> nn.Module:
        layer = gl.sparse.SparseLinear.from_dense(dense)
        for x in inputs:
            layer(x)
        return layer

    served()  # compiles the kernels, which all layers share
    tracemalloc.start()
    layer = served()
    gc.collect()
    resident = (tracemalloc.get_traced_memory()[0] + layer.weight_values.nbytes) / dense.weight.nbytes
    tracemalloc.stop()
    with tempfile.TemporaryDirectory() as folder:
        gl.sparse.save(layer, Path(folder, "file"))
        size = Path(folder, "file").stat().st_size / dense.weight.nbytes
    targets = [
        Target("resident over dense", lambda _: resident, 0.2, True),
        Target("file over dense", lambda _: size, 0.2, True),
    ]
    return Case("A 90% sparse layer.", {OURS: partial(Contender, partial(layer, inputs[2]))}, targets, budget=0)


_CONVERT = """
import sys, time, torch, transformers, gapless
model = transformers.AutoModel.from_pretrained(sys.argv[1])
start = time.perf_counter()
with torch.no_grad():
    gapless.accelerate(model)(torch.ones(1, 128, dtype=torch.long))
print(time.perf_counter() - start)
"""


def conversion(context: Context) -> Case:
    folder = tempfile.TemporaryDirectory()
    twins(pruned.BERT, "AutoModel")[0].save_pretrained(folder.name)
    taken: list[float] = []

    def run() -> None:
        with tempfile.TemporaryDirectory() as cache:
            command, environment = [sys.executable, "-c", _CONVERT, folder.name], os.environ | {"GAPLESS_CACHE": cache}
            taken.append(float(subprocess.run(command, env=environment, capture_output=True, check=True).stdout))

    note = "`accelerate` and a first call, in a new process with an empty cache. The time is the whole process's."
    target = Target("seconds to convert and compile", lambda _: statistics.median(taken), 5, True)
    return Case(note, {OURS: partial(Contender, run)}, [target], rounds=2, budget=0)


CASES = {
    **{f"forward and backward, {tokens} tokens": partial(training, tokens=tokens) for tokens in (128, 384, 2048)},
    **{f"BERT-base, {tokens} tokens": partial(bert, tokens=tokens) for tokens in (128, 384)},
    **{f"ResNet-50, batch {batch}": partial(resnet, batch=batch) for batch in (1, 8)},
    **{f"size of {shape}": partial(footprint, shape=shape) for shape in pruned.LAYERS},
    "converting BERT-base": conversion,
}
