"""What `inspect` returns: its findings as a table, as JSON and as a page."""

import json
from typing import Any

import numpy as np

from ..adapters.report import without_numbers
from .findings import HEADINGS, Findings, Layer, cells, stock_reasons, summary, summed
from .page import page


class Inspection(Findings):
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

    def to_json(self) -> str:
        entries = {name: [entry._asdict() for entry in getattr(self.report, name)] for name in ("changed", "skipped")}
        error = self.error if self.error is None or np.isfinite(self.error) else str(self.error)
        found: dict[str, Any] = {
            "model": self.name,
            "total": self.total._asdict(),
            "error": error,
            "lengths": self.lengths,
        }
        found |= {"sorted": self._sorted and self._sorted._asdict(), "stock_reasons": stock_reasons(self)}
        return json.dumps(found | {"layers": [layer._asdict() for layer in self.layers]} | entries, indent=1)

    def to_html(self) -> str:
        """One page that needs no other file, with pictures of the batch and of the weights."""
        return page(self)

    def __str__(self) -> str:
        """Layers whose names differ only in their numbers share a row."""
        alike: dict[str, list[Layer]] = {}
        for layer in self.layers:
            alike.setdefault(without_numbers(layer.name), []).append(layer)
        layers = [summed(f"{len(each)} x {name}", each) if each[1:] else each[0] for name, each in alike.items()]
        rows = [HEADINGS, *map(cells, [*layers, self.total])]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
        return "\n".join([*lines, "", *summary(self)])
