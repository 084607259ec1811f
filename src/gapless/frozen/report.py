"""What a frozen model has captured, and what it runs eagerly."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Captured(NamedTuple):
    module: str  # its name in the model; for the model itself, its class
    kernels: int  # launches in each call
    torch_ops: dict[str, int]  # the ops with no kernel that run between them or after them


@dataclass
class FreezeReport:
    """Pass one to `freeze`, then print it. A model captures as it is called, so the report goes on growing.

    Attributes:
        programs: `(module, kernels, torch_ops)` for each capture.
        program_calls: how many calls ran a program.
        eager_calls: how many calls ran a module's own Python code, by `(module, reason)`. The modules inside such a
            one are captured on their own.
    """

    programs: list[Captured] = field(default_factory=list)
    program_calls: int = 0
    eager_calls: Counter[tuple[str, str]] = field(default_factory=Counter)

    def __str__(self) -> str:
        """Modules whose names differ only in their numbers share a line."""
        lines = []
        for module, kernels, ops in self.programs:
            others = ", ".join(f"{count} x {name}" for name, count in ops.items())
            lines.append(f"captured {module}: {kernels} kernels" + (f", and torch runs {others}" if ops else ""))
        lines += [f"ran {module} eagerly: {reason}" for module, reason in self.eager_calls]
        return "\n".join(dict.fromkeys(re.sub(r"(?<=\.)\d+\b(?=[.: ])", "*", line) for line in lines)) or "no call yet"
