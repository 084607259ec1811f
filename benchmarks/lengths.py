"""Real lengths, in words, from shuffled batches of real text."""

import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The median and the longest, in words. Both corpora are close to log-normal, with this spread.
_SENTENCES, _REVIEWS, _SPREAD = (17, 102), (190, 1288), 0.65


def occupancy(*batches: list[int]) -> float:
    return sum(map(sum, batches)) / sum(len(batch) * max(batch) for batch in batches)


def real_or_drawn(batch: Callable[[Path | None], Any], data: Path) -> tuple[Any, str]:
    """A batch's lengths, and a sentence that says where they came from."""
    try:
        return batch(data), "Real lengths."
    except FileNotFoundError:
        return batch(None), "No real data: lengths are drawn from a log-normal fit to it."


def sentence_pairs(data: Path | None, wanted: float = 0.2, batch: int = 256) -> tuple[list[int], list[int]]:
    """The first shuffled batch of IWSLT'15 pairs in which both sides are within half a point of `wanted`."""
    sides = [_drawn(*_SENTENCES)] * 2
    if data:
        files = (
            [data / "text" / "iwslt15-en-vi" / f"tst{year}.{side}" for year in (2012, 2013)] for side in ("en", "vi")
        )
        sides = [[n for file in side for n in _words(file)] for side in files]
    pairs, rng = list(zip(*sides, strict=True)), random.Random(0)
    for _ in range(10_000):
        source, target = map(list, zip(*rng.sample(pairs, batch), strict=True))
        if max(abs(occupancy(side) - wanted) for side in (source, target)) < 0.005:
            return source, target
    raise ValueError(f"no batch of {batch} sentences has an occupancy of {wanted:.0%}.")


def reviews(data: Path | None, batch: int = 32) -> list[int]:
    """Of 101 shuffled batches of whole IMDB reviews, the one with the median occupancy."""
    lengths, rng = _review_lengths(data) if data else _drawn(*_REVIEWS), random.Random(0)
    return sorted((rng.sample(lengths, batch) for _ in range(101)), key=occupancy)[50]


def documents(data: Path, longest: int = 8192) -> list[int]:
    """Runs of 1, 4, 16, ... reviews joined into one document each, the last cut to `longest`."""
    lengths, found = _review_lengths(data), [0]
    while found[-1] < longest:
        count = 4 ** (len(found) - 1)
        found.append(min(sum(lengths[count : 2 * count]), longest))
    return found[1:]


def _drawn(median: int, longest: int) -> list[int]:
    rng = random.Random(0)
    return [n for _ in range(3000) if (n := math.ceil(rng.lognormvariate(math.log(median), _SPREAD))) <= longest]


def _review_lengths(data: Path) -> list[int]:
    return [count - 1 for count in _words(data / "text" / "imdb" / "reviews.tsv")[1:]]  # less the label


def _words(path: Path) -> list[int]:
    return [len(line.split()) for line in path.read_text(encoding="utf-8").rstrip("\n").split("\n")]
