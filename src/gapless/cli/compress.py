"""`gapless compress`: takes a Hugging Face model and a file of texts to the fastest model that is good enough."""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from .. import compression
from .batches import add_text_arguments, sorted_batches, tokens_of
from .models import add_model_arguments, add_out_arguments, check_out, open_model
from .tables import read_examples, read_labelled

_LEAST_JUDGED, _MOST_JUDGED = 100, 2000  # labelled examples


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_text_arguments(parser, "examples of the model's usual input; a few thousand work well", required=True)
    parser.add_argument("--labels", metavar="COLUMN", help="a column of class names or numbers, to judge accuracy by")
    parser.add_argument("--max-loss", type=float, default=0.01, help="such as the fall in accuracy (default: 0.01)")
    parser.add_argument("--minutes", type=float, default=10, help="how long to search (default: 10)")
    add_out_arguments(parser)
    parser.add_argument("--stock", type=Path, metavar="FOLDER", help="also write a copy that needs no gapless")


def compress(console: Console, arguments: argparse.Namespace) -> int:
    for folder in filter(None, (arguments.out, arguments.stock)):
        check_out(folder, arguments.force)
    if arguments.labels:
        examples = read_labelled(arguments.text, arguments.column, arguments.labels)
    else:
        examples = [(text, "") for text in read_examples(arguments.text, arguments.column)]
    examples = list(dict(examples).items())  # a repeated text could be both fitted and judged on
    model, tokenizer = open_model(arguments.model, arguments.allow_pickle)
    items = tokens_of(model, tokenizer, [text for text, _ in examples], arguments.model)
    score = None
    if arguments.labels:
        items, score = _hold_out(model, items, _classes(model, [label for _, label in examples]))
    batches = [inputs for _, inputs in sorted_batches(model, items)]
    fast = compression.compress(model, batches, arguments.max_loss, arguments.minutes, score)
    compression.save(fast, arguments.out, tokenizer=tokenizer)
    console.print(f"Wrote {arguments.out}. Open it with gapless.load({str(arguments.out)!r}).", soft_wrap=True)
    if arguments.stock:
        compression.save(fast, arguments.stock, tokenizer=tokenizer, stock=True)
        console.print(f"Wrote {arguments.stock}, for from_pretrained.", soft_wrap=True)
    return 0


def _classes(model: Any, labels: list[str]) -> list[int]:
    """By the names in the model's config, or else by their numbers."""
    if not type(model).__name__.endswith("ForSequenceClassification") or model.config.num_labels < 2:
        raise ValueError(f"--labels needs a classifier of texts, not a {type(model).__name__}. Leave it out.")
    names = {name.casefold(): number for number, name in model.config.id2label.items()}
    numbers = {form: n for n in model.config.id2label for form in (str(n), f"{n}.0")}
    known = names if all(label.casefold() in names for label in labels) else numbers | names
    for label in labels:
        if label.casefold() not in known:
            choices = ", ".join(f"{number} or {name!r}" for number, name in list(model.config.id2label.items())[:10])
            raise ValueError(f"the label {label!r:.40} is none of the model's: {choices}.")
    return [known[label.casefold()] for label in labels]


def _hold_out(model: Any, items: list[torch.Tensor], classes: list[int]) -> tuple[list[torch.Tensor], Any]:
    """The items that are left, and the accuracy on the others."""
    if len(items) < 2 * _LEAST_JUDGED:
        raise ValueError(f"--labels needs at least {2 * _LEAST_JUDGED} different texts, and there are {len(items)}.")
    order = random.Random(0).sample(range(len(items)), len(items))
    count = min(max(len(items) // 4, _LEAST_JUDGED), _MOST_JUDGED)
    batches, truth = sorted_batches(model, [items[n] for n in order[:count]]), torch.tensor(classes)[order[:count]]

    def accuracy(model: Any) -> float:
        return sum(int((model(**inputs).logits.argmax(1) == truth[rows]).sum()) for rows, inputs in batches) / count

    return [items[n] for n in order[count:]], accuracy
