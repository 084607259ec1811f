"""From a file of texts to batches for a Hugging Face model."""

import argparse
from pathlib import Path
from typing import Any

import torch

_LONGEST = 512  # tokens, for a model that names no limit
_BATCH_TOKENS, _BATCH_ITEMS = 1024, 32
Inputs = dict[str, torch.Tensor]


def add_text_arguments(parser: argparse.ArgumentParser, purpose: str, required: bool = False) -> None:
    parser.add_argument(
        "--text", type=Path, metavar="FILE", required=required, help=f".txt, .csv, .tsv or .jsonl: {purpose}"
    )
    parser.add_argument("--column", help="the name or number, from 1, of the column or field that holds the text")


def tokens_of(model: Any, tokenizer: Any, texts: list[str], name: str) -> list[torch.Tensor]:
    if model.main_input_name != "input_ids":
        raise ValueError(f"{name} takes {model.main_input_name}, not text. Call gapless from Python.")
    if not hasattr(tokenizer, "encode"):
        raise ValueError(f"{name} has no tokenizer. Save one beside it, or call gapless from Python.")
    config = model.config
    longest = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or _LONGEST)
    return [torch.tensor(tokenizer.encode(text, truncation=True, max_length=longest) or [0]) for text in texts]


def padded(model: Any, items: list[torch.Tensor]) -> Inputs:
    """By hand, since GPT-2's tokenizer and its like have no pad token."""
    config = model.config
    ids = torch.nn.utils.rnn.pad_sequence(items, True, getattr(config, "pad_token_id", None) or 0)
    mask = (torch.arange(ids.size(1)) < torch.tensor([*map(len, items)])[:, None]).long()
    inputs = {"input_ids": ids, "attention_mask": mask}
    return inputs | {f"decoder_{key}": x for key, x in inputs.items() if config.is_encoder_decoder}


def sorted_batches(model: Any, items: list[torch.Tensor]) -> list[tuple[list[int], Inputs]]:
    """Of items with like lengths, each with the items' numbers."""
    groups: list[list[int]] = [[]]
    for number in sorted(range(len(items)), key=lambda n: len(items[n])):
        if groups[-1] and (len(groups[-1]) == _BATCH_ITEMS or len(groups[-1]) * len(items[number]) >= _BATCH_TOKENS):
            groups.append([])
        groups[-1].append(number)
    return [(group, padded(model, [items[n] for n in group])) for group in groups]
