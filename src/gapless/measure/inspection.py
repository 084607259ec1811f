"""What `inspect` found, as a table and as JSON."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..adapters.report import AccelerateReport, without_numbers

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
class Inspection:
    """The result of `inspect`. Print it for a table.

    Attributes:
        name: the model's.
        layers: each has `name`, `kind`, `multiplications`; the shares of those that go to `padding`, `zero_weights`
            and `zero_coefficients`; and its seconds `before` and `after`.
        before: seconds for the stock model.
        after: seconds for the accelerated one.
        error: the largest change in an output, over its norm. None for ragged inputs, whose padded twins have no mask.
        lengths: of the batch's items.
        report: what `accelerate` changed and skipped.
    """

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
        return _summed("total", self.layers)._replace(before=self.before, after=self.after)

    def to_json(self) -> str:
        entries = {name: [entry._asdict() for entry in getattr(self.report, name)] for name in ("changed", "skipped")}
        error = self.error if self.error is None or np.isfinite(self.error) else str(self.error)
        found: dict[str, Any] = {
            "model": self.name,
            "total": self.total._asdict(),
            "error": error,
            "lengths": self.lengths,
        }
        found |= {"sorted": self._sorted and self._sorted._asdict(), "stock_reasons": _stock_reasons(self)}
        return json.dumps(found | {"layers": [layer._asdict() for layer in self.layers]} | entries, indent=1)

    def to_html(self) -> str:
        """One page that needs no other file, with pictures of the batch and of the weights."""
        from .page import page

        return page(self)

    def __str__(self) -> str:
        """Layers whose names differ only in their numbers share a row."""
        alike: dict[str, list[Layer]] = {}
        for layer in self.layers:
            alike.setdefault(without_numbers(layer.name), []).append(layer)
        layers = [_summed(f"{len(each)} x {name}", each) if each[1:] else each[0] for name, each in alike.items()]
        rows = [HEADINGS, *map(cells, [*layers, self.total])]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
        return "\n".join([*lines, "", *summary(self)])


def cells(layer: Layer) -> tuple[str, ...]:
    shares = (f"{share:.0%}" if share else "-" for share in layer[3:6])
    times = (f"{seconds * 1e3:,.{1 + (seconds < 1e-3)}f} ms" for seconds in layer[6:])
    return shown(layer.name), f"{layer.multiplications / 1e6:,.1f} M", *shares, *times


def summary(found: Inspection) -> list[str]:
    wasted, speed, lengths = sum(found.total[3:6]), found.before / found.after, found.lengths
    lines = [f"{wasted:.0%} of the multiplications are by zeros. Accelerated: {speed:.2f}x the speed."]
    if any(lengths):
        lines.append(
            f"The batch has {len(lengths)} items, and an occupancy of {sum(lengths) / len(lengths) / max(lengths):.0%}."
        )
    if found._sorted is not None:
        occupancy, before, after = found._sorted
        lines.append(f"Batches sorted by length have an occupancy of {occupancy:.0%}: {before / after:.2f}x the speed.")
    lines += [shown(f"The call keeps its padding: {reason}.") for reason in _stock_reasons(found)]
    if found.error is not None:
        lines.append(f"The outputs differ by {found.error:.1e} of their norm.")
    return lines + [
        shown(f"{entry.module} keeps its padding: {entry.what}.")
        for entry in found.report.skipped
        if entry.part == "ragged"
    ]


def _stock_reasons(found: Inspection) -> list[str]:
    """Why the call did not run packed, if it didn't."""
    return [] if found.report.packed_calls else list(found.report.stock_calls)


def shown(text: str) -> str:
    """With the characters spelled out that a terminal would obey, or that would reorder the text around them."""
    return _HIDDEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _summed(name: str, layers: list[Layer]) -> Layer:
    count = sum(layer.multiplications for layer in layers)
    padding, weights, coefficients = (
        sum(x.multiplications * getattr(x, share) for x in layers) / max(count, 1) for share in Layer._fields[3:6]
    )
    return Layer(
        name, "", count, padding, weights, coefficients, sum(x.before for x in layers), sum(x.after for x in layers)
    )
