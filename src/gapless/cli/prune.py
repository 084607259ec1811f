"""`gapless prune`: prunes a Hugging Face model, measures its speed, and saves it."""

import argparse
import copy
import itertools
import random
import re
import statistics
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from .. import sparse
from ..measure import interleave
from ..sparse.pretrained import WEIGHTS_FILE, writing
from ..sparse.sites import weights_of
from .batches import Inputs, add_text_arguments, sorted_batches, tokens_of
from .models import add_model_arguments, add_out_arguments, check_out, first_line, open_model, random_images
from .tables import read_examples

_TEXT = (
    "The river had risen overnight, so the ferry stayed in port and we spent a slow, happy day reading by the stove. "
)
_TOKENS = 128
_FITTED_TOKENS = 16_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--sparsity", type=float, required=True, help="the share of each layer to remove, such as 0.9")
    parser.add_argument("--block", type=_block, default=(1, 1), help="remove blocks of OUTPUTSxINPUTS, such as 4x1")
    parser.add_argument("--exclude", action="append", default=[], metavar="NAME", help="a module to leave dense")
    add_text_arguments(parser, "examples of the model's usual input, on which the layers are refitted")
    add_out_arguments(parser)


def prune(console: Console, arguments: argparse.Namespace) -> int:
    name, out = arguments.model, arguments.out
    if not 0 <= arguments.sparsity <= 1:
        raise ValueError(f"--sparsity is a share from 0 to 1, such as 0.9, not {arguments.sparsity}.")
    check_out(out, arguments.force)
    if arguments.column and not arguments.text:
        raise ValueError("--column picks from a file. Name one with --text.")
    texts = read_examples(arguments.text, arguments.column) if arguments.text else []
    dense, processor = open_model(name, arguments.allow_pickle)
    model = copy.deepcopy(dense)
    heads = [child for child in model.children() if model.base_model not in (model, child)]
    data = _fitting_batches(model, processor, texts, name) if texts else None
    sparse.prune(model, arguments.sparsity, arguments.block, exclude=[*heads, *arguments.exclude], data=data)
    console.print(_layers(model))
    console.print(_comparison(dense, model, processor), soft_wrap=True)
    with writing(out, model, processor) as draft:
        sparse.save(model, draft / WEIGHTS_FILE)
    size, before = (out / WEIGHTS_FILE).stat().st_size, sum(parameter.nbytes for parameter in dense.parameters())
    console.print(f"Wrote {out}: {size / 1e6:,.1f} MB of weights, from {before / 1e6:,.1f} MB.", soft_wrap=True)
    console.print(f"Open it with gapless.sparse.from_pretrained({str(out)!r}).", soft_wrap=True)
    if not texts:
        console.print("Warning: heavy pruning ruins accuracy. Pass --text to refit the layers.")
    console.print("Evaluate it before you use it, or let `gapless compress` choose the sparsity.")
    return 0


def _fitting_batches(model: Any, tokenizer: Any, texts: list[str], name: str) -> list[Inputs]:
    items = tokens_of(model, tokenizer, random.Random(0).sample(texts, min(len(texts), _FITTED_TOKENS // 8)), name)
    totals = itertools.accumulate(map(len, items), initial=0)
    items = [item for item, before in zip(items, totals, strict=False) if before < _FITTED_TOKENS]
    return [inputs for _, inputs in sorted_batches(model, items)]


def _block(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9]\d*)[x,]([1-9]\d*)", text.strip().lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a block shape such as 4x1")
    return int(found[1]), int(found[2])


def _layers(model: Any) -> Table:
    table = Table("layer", "shape", "sparsity", box=None)
    table.columns[0].overflow = "fold"
    for weight in weights_of(model):
        site = weight.sites[0]
        sparsity = f"{1 - site.slot.pattern.density:.1%}" if site.slot else "left dense"
        table.add_row(weight.names[0].removesuffix(".weight"), "x".join(map(str, site.frame.shape)), sparsity)
    return table


def _sample(model: Any, processor: Any) -> tuple[dict[str, torch.Tensor], str]:
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": random_images(model, 1)}, "one random image"
    if model.main_input_name != "input_ids":
        raise ValueError(f"it takes {model.main_input_name}, not text or an image")
    count = min(_TOKENS, getattr(config, "max_position_embeddings", 2 * _TOKENS) - 2)
    if hasattr(processor, "encode"):
        ids, kind = (
            processor.encode(_TEXT * 8, truncation=True, max_length=count, return_tensors="pt"),
            "tokens of text",
        )
    else:
        ids, kind = torch.randint(config.vocab_size, (1, count), generator=generator), "random tokens"
    return {"input_ids": ids} | (
        {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
    ), f"{ids.size(1)} {kind}"


@torch.no_grad()
def _comparison(dense: Any, model: Any, processor: Any) -> str:
    try:
        inputs, what = _sample(dense, processor)
        dense(**inputs)
    except (ValueError, TypeError, RuntimeError, AttributeError) as error:
        return f"The speed was not measured: {first_line(error).rstrip('.')}."
    model(**inputs)
    times = interleave({"dense": lambda: dense(**inputs), "sparse": lambda: model(**inputs)}, rounds=5, budget=1.0)
    slow, fast = (statistics.median(found) * 1e3 for found in times.values())
    return f"Speed-up on {what}: {slow / fast:.2f}x ({slow:.1f} ms before, {fast:.1f} ms after)."
