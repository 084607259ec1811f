"""What `accelerate` did."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn


class Entry(NamedTuple):
    part: str
    module: str  # its name in the model; for the model itself, its class
    what: str


@dataclass
class Tally:
    """The calls of one Hugging Face model."""

    packed: int = 0
    stock: Counter[str] = field(default_factory=Counter)  # by reason
    tokens: int = 0  # of the packed calls, padding included
    tokens_saved: int = 0


@dataclass
class AccelerateReport:
    """Pass one to `accelerate`, then print it. It goes on counting the calls of the Hugging Face models.

    Attributes:
        changed: `(part, module, what)` for each module that now runs on gapless, also from an earlier call.
        skipped: `(part, module, reason)` for each one that was expected to and does not.
        error: with an `example`, the largest change in an output, relative to that output's norm.
    """

    changed: list[Entry] = field(default_factory=list)
    skipped: list[Entry] = field(default_factory=list)
    error: float | None = None
    _tallies: list[Tally] = field(default_factory=list, repr=False)

    @property
    def packed_calls(self) -> int:
        """How many calls ran on their real tokens alone."""
        return sum(tally.packed for tally in self._tallies)

    @property
    def stock_calls(self) -> dict[str, int]:
        """How many calls ran as stock, for each reason."""
        return dict(sum((tally.stock for tally in self._tallies), Counter[str]()))

    @property
    def tokens_saved(self) -> int:
        """The padded positions that were never computed."""
        return sum(tally.tokens_saved for tally in self._tallies)

    def __str__(self) -> str:
        """Modules whose names differ only in their numbers share a line."""
        lines = []
        for verb, entries in (("changed", self.changed), ("skipped", self.skipped)):
            alike: dict[Entry, list[str]] = {}
            for entry in entries:
                alike.setdefault(entry._replace(module=without_numbers(entry.module)), []).append(entry.module)
            for (part, pattern, what), names in alike.items():
                lines.append(f"{verb} ({part}) {f'{len(names)} x {pattern}' if names[1:] else names[0]}: {what}")
        if self.error is not None:
            lines.append(f"outputs differ by {self.error:.1e} of their norm")
        if self.packed_calls:
            tokens = sum(tally.tokens for tally in self._tallies)
            lines.append(f"{_calls(self.packed_calls)} ran packed, saving {self.tokens_saved:,} of {tokens:,} tokens")
        lines += [f"{_calls(count)} ran as stock: {reason}" for reason, count in self.stock_calls.items()]
        return "\n".join(lines)


def _calls(count: int) -> str:
    return "1 call" if count == 1 else f"{count:,} calls"


def without_numbers(name: str) -> str:
    """A module's name with * for each number, so that the layers of a stack have one name."""
    return re.sub(r"\b\d+\b", "*", name)


class Log:
    """What an adapter writes to. `warnings` are for a caller who asked for no report."""

    def __init__(self, model: nn.Module, padding: str = "exact") -> None:
        self.padding = padding  # what the caller asked for
        self.report, self.part, self.warnings = AccelerateReport(), "", list[str]()
        self._names = {id(module): name for name, module in model.named_modules()}

    def changed(self, module: nn.Module, what: str) -> None:
        self.report.changed.append(self._entry(module, what))

    def counts(self, tally: Tally) -> None:
        self.report._tallies.append(tally)

    def skipped(self, module: nn.Module, reason: str, warning: str | None = None) -> None:
        """`warning` names what was left, if the user would expect it to have changed."""
        self.report.skipped.append(self._entry(module, reason))
        self.warnings += [f"gapless left {warning} as it was: {reason}."] * bool(warning)

    def _entry(self, module: nn.Module, what: str) -> Entry:
        return Entry(self.part, self._names.get(id(module)) or type(module).__name__, what)
