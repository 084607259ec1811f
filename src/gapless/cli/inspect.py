"""`gapless inspect`: shows what a Hugging Face model wastes on a batch of text, and what is left when it doesn't."""

import argparse
import random
import sys
from pathlib import Path

import torch
from rich.console import Console

from ..adapters.example import ExampleInput
from ..measure import waste
from ..measure.findings import shown
from .batches import add_text_arguments, padded, tokens_of
from .models import add_model_arguments, first_line, open_model, random_images
from .tables import read_examples
from .text import manual_paragraphs

_SORTED_BATCHES = 50  # how many batches' worth of examples are sorted together


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_text_arguments(parser, "the examples to draw from (default: Python's manual)")
    parser.add_argument("--batch", type=_positive, default=16, help="how many examples to draw (default: 16)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a report with pictures")
    parser.add_argument("--force", action="store_true", help="overwrite that file")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")


def inspect(console: Console, arguments: argparse.Namespace) -> int:
    out = arguments.html
    if out and (out.is_dir() or (out.exists() and not arguments.force)):
        raise ValueError(f"{out} already exists. Choose another{', or pass --force' * out.is_file()}.")
    if out and not out.parent.is_dir():
        raise ValueError(f"there is no folder {out.parent} to write the report in.")
    if arguments.column and not arguments.text:
        raise ValueError("--column picks from a file. Name one with --text.")
    lines = read_examples(arguments.text, arguments.column) if arguments.text else manual_paragraphs()
    model, tokenizer = open_model(arguments.model, arguments.allow_pickle, arguments.trust_remote_code)
    by_length: list[ExampleInput] = []
    texts = random.Random(0).sample(lines, min(arguments.batch, len(lines)))
    if model.main_input_name == "input_ids":
        inputs = padded(model, tokens_of(model, tokenizer, texts, arguments.model))
        pool = random.Random(0).sample(lines, min(_SORTED_BATCHES * arguments.batch, len(lines)))
        batches = _sorted_batches(tokens_of(model, tokenizer, pool, arguments.model), arguments.batch)
        by_length = [ExampleInput((), padded(model, items)) for items in batches]
    elif model.main_input_name == "pixel_values" and not arguments.text:
        inputs, texts = {"pixel_values": random_images(model, arguments.batch)}, []
    else:
        raise ValueError(
            f"{arguments.model} takes {model.main_input_name}, not text. Call gapless.inspect from Python."
        )
    try:
        found = waste.measure(
            model, ExampleInput((), inputs), by_length, lambda step: print(f"{step}...", file=sys.stderr)
        )
    except (RuntimeError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(f"{arguments.model} fails on this batch: {first_line(error)}") from None
    found.name, found._texts = arguments.model, texts
    print(found.to_json() if arguments.json else found)
    if out:
        with out.open("w" if arguments.force else "x", encoding="utf-8") as file:
            file.write(found.to_html())
        if not arguments.json:
            console.print(shown(f"Wrote {out}."), soft_wrap=True)
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _sorted_batches(items: list[torch.Tensor], size: int) -> list[list[torch.Tensor]]:
    """A short, a middling and a long batch; none if there are too few items for sorting to matter."""
    if len(items) < 3 * size:
        return []
    items = sorted(items, key=len)
    return [items[len(items) * sixths // 6 - size // 2 :][:size] for sixths in (1, 3, 5)]
