"""What `inspect` found, and the cells and sentences that every form of the report shares."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..adapters.report import AccelerateReport

HEADINGS = ("layer", "multiplications", "padding", "zero weights", "zero coefficients", "before", "after")
_HIDDEN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Layer(NamedTuple):
    """A module's own arithmetic. The three shares don't overlap, and the times are in seconds."""

    name: str
    kind: str
    multiplications: int
    padding: float
    zero_weights: float
    zero_coefficients: float
    before: float
    after: float


class Picture(NamedTuple):
    """Of a pruned weight's pattern."""

    name: str
    shape: tuple[int, int]
    sparsity: float
    corner: np.ndarray[Any, Any]  # True where a weight is left


class SortedBatches(NamedTuple):
    """Batches of items of similar length, and their seconds."""

    occupancy: float
    before: float
    after: float


@dataclass
class Findings:
    """The facts of an `Inspection`."""

    name: str
    layers: list[Layer]
    before: float
    after: float
    error: float | None
    lengths: list[int]
    report: AccelerateReport
    _pictures: list[Picture] = field(repr=False)
    _sorted: SortedBatches | None = field(default=None, repr=False)
    _texts: list[str] = field(default_factory=list, repr=False)  # of the items, if they are known

    @property
    def total(self) -> Layer:
        """The whole model, with the time of all that is in no layer."""
        return summed("total", self.layers)._replace(before=self.before, after=self.after)


def cells(layer: Layer) -> tuple[str, ...]:
    shares = (f"{share:.0%}" if share else "-" for share in layer[3:6])
    times = (f"{seconds * 1e3:,.{1 + (seconds < 1e-3)}f} ms" for seconds in layer[6:])
    return shown(layer.name), f"{layer.multiplications / 1e6:,.1f} M", *shares, *times


def summary(found: Findings) -> list[str]:
    wasted, speed, lengths = sum(found.total[3:6]), found.before / found.after, found.lengths
    lines = [f"{wasted:.0%} of the multiplications are by zeros. Accelerated: {speed:.2f}x the speed."]
    if any(lengths):
        lines.append(
            f"The batch has {len(lengths)} items, and an occupancy of {sum(lengths) / len(lengths) / max(lengths):.0%}."
        )
    if found._sorted is not None:
        occupancy, before, after = found._sorted
        lines.append(f"Batches sorted by length have an occupancy of {occupancy:.0%}: {before / after:.2f}x the speed.")
    lines += [shown(f"The call keeps its padding: {reason}.") for reason in stock_reasons(found)]
    if found.error is not None:
        lines.append(f"The outputs differ by {found.error:.1e} of their norm.")
    return lines + [
        shown(f"{entry.module} keeps its padding: {entry.what}.")
        for entry in found.report.skipped
        if entry.part == "ragged"
    ]


def stock_reasons(found: Findings) -> list[str]:
    """Why the call did not run packed, if it didn't."""
    return [] if found.report.packed_calls else list(found.report.stock_calls)


def shown(text: str) -> str:
    """With the characters spelled out that a terminal would obey, or that would reorder the text around them."""
    return _HIDDEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def summed(name: str, layers: list[Layer]) -> Layer:
    count = sum(layer.multiplications for layer in layers)
    padding, weights, coefficients = (
        sum(x.multiplications * getattr(x, share) for x in layers) / max(count, 1) for share in Layer._fields[3:6]
    )
    return Layer(
        name, "", count, padding, weights, coefficients, sum(x.before for x in layers), sum(x.after for x in layers)
    )
