"""Prunes the SST-2 DistilBERT step by step while fine-tuning it, and plots accuracy and speed against sparsity.

    python examples/prune_sentiment.py sst/ plot.png

The folder holds `train.txt` and `dev.txt` of the Stanford Sentiment Treebank: one parse tree a line.
Needs `transformers` and `matplotlib`.
"""

import argparse
import copy
import re
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from rich.progress import track
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import gapless as gl

HEAD = ["pre_classifier", "classifier"]


def read_sentences(path: Path) -> list[tuple[str, int]]:
    """SST-2 drops the neutral sentences, and calls labels 3 and 4 positive."""
    sentences = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), start=1):
        if tree := re.fullmatch(r"\(([0-4]) .*\)", line.strip()):
            words = " ".join(re.findall(r"\([0-4] ([^()]+)\)", line)).replace("-LRB-", "(").replace("-RRB-", ")")
            sentences += [(words, int(tree[1] > "2"))] * (tree[1] != "2")
        elif line.strip():
            raise SystemExit(f"{path}, line {number}: expected a parse tree such as (3 (2 Quite) (3 good)).")
    if not sentences:
        raise SystemExit(f"{path} holds no positive or negative sentence.")
    return sentences


@torch.no_grad()
def evaluate(models: list[torch.nn.Module], batches: list) -> list[tuple[float, float]]:
    """Each model's accuracy and seconds. They take turns, batch by batch, and none sees padding."""
    right, seconds, total = [0] * len(models), [0.0] * len(models), sum(len(labels) for _, labels in batches)
    for model in models:
        model.eval()(input_ids=batches[0][0])  # compiles the kernels
    for ids, labels in batches:
        for n, model in enumerate(models):
            start = time.perf_counter()
            logits = model(input_ids=ids).logits
            seconds[n] += time.perf_counter() - start
            right[n] += int((logits.argmax(1) == labels).sum())
    return [(count / total, taken) for count, taken in zip(right, seconds, strict=True)]


def endless(loader: DataLoader) -> Iterator:
    while True:
        yield from loader


def plot(rows: list[tuple[float, float, float]], path: Path) -> None:
    sparsity, accuracy, speed = torch.tensor(rows).T
    figure = Figure(figsize=(8, 3), layout="constrained")
    curves = {"accuracy, %": 100 * accuracy, "speed over dense": speed}
    for axes, (label, curve) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        axes.plot(100 * sparsity, curve, marker="o")
        axes.set(xlabel="sparsity, %", ylabel=label)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("treebank", type=Path)
    parser.add_argument("plot", type=Path, help="the image to write")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--sparsities", type=float, nargs="+", default=[0.5, 0.7, 0.8, 0.9, 0.95])
    parser.add_argument("--steps", type=int, default=150, help="of fine-tuning at each sparsity")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    training, held_out = (
        [
            (tokenizer(text, truncation=True).input_ids, label)
            for text, label in read_sentences(arguments.treebank / name)
        ]
        for name in ("train.txt", "dev.txt")
    )
    batches = endless(DataLoader(training, batch_size=32, shuffle=True, collate_fn=gl.collate))
    tests = list(DataLoader(held_out, batch_size=32, collate_fn=gl.collate))
    dense = AutoModelForSequenceClassification.from_pretrained(arguments.model)
    model = copy.deepcopy(dense)
    model.get_input_embeddings().requires_grad_(False)
    optimiser = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])

    rows = [(0.0, evaluate([dense], tests)[0][0], 1.0)]
    print(f"dense: accuracy {rows[0][1]:.1%} on {len(held_out)} sentences")
    for sparsity in sorted(arguments.sparsities):
        # What is already pruned stays so. The second half of the steps recovers from the last cut.
        pruning = gl.sparse.GradualPruning(
            model, sparsity, optimiser, max(arguments.steps // 2, 1), every=5, exclude=HEAD
        )
        model.train()
        for step in track(range(arguments.steps), f"{sparsity:.0%}", transient=True):
            optimiser.param_groups[0]["lr"] = 2e-5 / (1.05 - sparsity) * min(1, 2 - 2 * step / arguments.steps)
            ids, labels = next(batches)
            optimiser.zero_grad()
            F.cross_entropy(model(input_ids=ids).logits, labels).backward()
            optimiser.step()
            pruning.step()
        (_, before), (accuracy, after) = evaluate([dense, model], tests)
        rows.append((sparsity, accuracy, before / after))
        print(f"{sparsity:.0%} sparse: accuracy {accuracy:.1%}, {before / after:.2f}x the dense speed", flush=True)
    plot(rows, arguments.plot)


if __name__ == "__main__":
    main()
