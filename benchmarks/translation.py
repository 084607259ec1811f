"""The example's Transformer, fed one pair at a time through `map`, padded, and packed by hand."""

import itertools
import random
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import gapless as gl
from examples.translate import Translator, read_pairs

from .harness import OURS, Case, Contender, Context, Results, Target, speedup
from .lengths import occupancy

SOURCE_WORDS, TARGET_WORDS = 17_191, 7_709
SORTED, PACKED = "padded, sorted by length", "packed by hand"
IN_ORDER = "gapless, with the loop's dropout masks"
Pairs = list[tuple[torch.Tensor, torch.Tensor]]


def real_lengths(context: Context) -> list[tuple[int, int]]:
    """Shuffled. A target's length counts its end."""
    folder = context.data / "text" / "iwslt15-en-vi"
    folder.stat()
    lengths = [(len(source), len(target) + 1) for source, target in read_pairs(folder)]
    return random.Random(0).sample(lengths, len(lengths))


def _batch(lengths: list[tuple[int, int]], tokens: int) -> Pairs:
    """The first pairs, up to this many target tokens."""
    count = sum(total <= tokens for total in itertools.accumulate(target for _, target in lengths))
    return [
        (torch.randint(3, SOURCE_WORDS, (s,)), torch.randint(3, TARGET_WORDS, (t + 1,))) for s, t in lengths[:count]
    ]


def _mapped(model: Translator, pairs: Pairs, interleave: bool = True) -> torch.Tensor:
    return torch.stack(gl.map(model, *zip(*pairs, strict=True), interleave=interleave)).sum()


def _padded(model: Translator, pairs: Pairs) -> torch.Tensor:
    """The output layer sees the real positions only. A causal mask hides the target's padding too."""
    source, target = (pad_sequence(list(side), batch_first=True) for side in zip(*pairs, strict=True))
    mask, real = (source != 0)[:, None, None], target[:, 1:] != 0
    x, _ = model.decode(target[:, :-1], model.encode(source, mask), mask=mask)
    return F.cross_entropy(model.out(x[real]), target[:, 1:][real], reduction="sum")


def _packed(model: Translator, pairs: Pairs) -> torch.Tensor:
    source, target = (gl.pack(side) for side in zip(*pairs, strict=True))
    x, _ = model.decode(target[:, :-1], model.encode(source))
    return F.cross_entropy(model.out(x.values()), target[:, 1:].values(), reduction="sum")


def training(context: Context, size: str, tokens: int) -> Case:
    model, lengths = Translator(size, SOURCE_WORDS, TARGET_WORDS), real_lengths(context)
    for parameter in model.parameters():  # so that the memory counted is that of activations
        parameter.grad = torch.zeros_like(parameter)
    ordered = sorted(lengths, key=lambda pair: pair[::-1])
    totals = list(itertools.accumulate(target for _, target in ordered))
    middle = sum(total < (totals[-1] - tokens) / 2 for total in totals)
    shuffled, alike = _batch(lengths, tokens), _batch(ordered[middle:], tokens)
    real, real_alike = (sum(len(target) - 1 for _, target in pairs) for pairs in (shuffled, alike))

    def contender(loss: Any, pairs: Pairs) -> Contender:
        @torch.no_grad()
        def without_dropout(_: object) -> list[torch.Tensor]:
            return [loss(model.eval(), pairs[:20])]

        return Contender(lambda: loss(model.train(), pairs).backward(), without_dropout if pairs is shuffled else None)

    def over_sorted(results: Results) -> float:
        return results[SORTED].seconds / real_alike / (results[OURS].seconds / real)

    ways = {
        "padded": (_padded, shuffled),
        SORTED: (_padded, alike),
        PACKED: (_packed, shuffled),
        OURS: (_mapped, shuffled),
        IN_ORDER: (partial(_mapped, interleave=False), shuffled),
    }
    targets = [
        speedup("padded", 2),
        Target("memory over padded", lambda r: r[OURS].peak_bytes / r["padded"].peak_bytes, 0.5, True),
        Target("tokens a second over sorted", over_sorted, 1),
        speedup(PACKED, 0.95),
        Target("target tokens a second", lambda results: real / results[OURS].seconds, 0),
    ]
    filled = occupancy(*([len(x) for x in side] for side in zip(*shuffled, strict=True)))
    note = f"{len(shuffled)} pairs, {real} target tokens, occupancy {filled:.0%}. Losses are compared without dropout."
    return Case(
        note,
        {name: partial(contender, *way) for name, way in ways.items()},
        targets,
        3 if tokens < 3000 else 2,
        0,
        1e-5,
    )
