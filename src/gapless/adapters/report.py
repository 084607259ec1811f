"""What `accelerate` did."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn


class Entry(NamedTuple):
    part: str
    module: str  # its name in the model; for the model itself, its class
    what: str


@dataclass
class AccelerateReport:
    """Pass one to `accelerate`, then print it.

    Attributes:
        changed: `(part, module, what)` for each module that now runs on gapless, also from an earlier call.
        skipped: `(part, module, reason)` for each one that does not.
        error: with an `example`, the largest change in an output, relative to that output's norm.
    """

    changed: list[Entry] = field(default_factory=list)
    skipped: list[Entry] = field(default_factory=list)
    error: float | None = None

    def __str__(self) -> str:
        """Modules whose names differ only in their numbers share a line."""
        lines = []
        for verb, entries in (("changed", self.changed), ("skipped", self.skipped)):
            alike: dict[Entry, list[str]] = {}
            for entry in entries:
                alike.setdefault(entry._replace(module=without_numbers(entry.module)), []).append(entry.module)
            for (part, pattern, what), names in alike.items():
                lines.append(f"{verb} ({part}) {f'{len(names)} x {pattern}' if names[1:] else names[0]}: {what}")
        return "\n".join(lines + ([] if self.error is None else [f"outputs differ by {self.error:.1e} of their norm"]))


def without_numbers(name: str) -> str:
    """A module's name with * for each number, so that the layers of a stack have one name."""
    return re.sub(r"\b\d+\b", "*", name)


class Log:
    """What an adapter writes to. `warnings` are for a caller who asked for no report."""

    def __init__(self, model: nn.Module) -> None:
        self.report, self.part, self.warnings = AccelerateReport(), "", list[str]()
        self._names = {id(module): name for name, module in model.named_modules()}

    def changed(self, module: nn.Module, what: str) -> None:
        self.report.changed.append(self._entry(module, what))

    def skipped(self, module: nn.Module, reason: str, warning: str | None = None) -> None:
        """`warning` names what was left, if the user would expect it to have changed."""
        self.report.skipped.append(self._entry(module, reason))
        self.warnings += [f"gapless left {warning} as it was: {reason}."] * bool(warning)

    def _entry(self, module: nn.Module, what: str) -> Entry:
        return Entry(self.part, self._names.get(id(module)) or type(module).__name__, what)
