"""What `map` did, for a user who wants to know why it was not faster."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class MapReport:
    """Pass one to `map`, which adds to it.

    calls: those recorded. A module that is recorded whole counts once.
    groups: the batches that they ran in.
    alone: how many calls of each op were not batched, by `(op, reason)`.
    recording, scheduling, running: seconds. Recording includes the function's own Python.
    """

    calls: int = 0
    groups: int = 0
    alone: Counter[tuple[str, str]] = field(default_factory=Counter)
    recording: float = 0.0
    scheduling: float = 0.0
    running: float = 0.0

    def __str__(self) -> str:
        times = ", ".join(
            f"{name} {getattr(self, name) * 1e3:.1f} ms" for name in ("recording", "scheduling", "running")
        )
        lines = [f"{self.calls:,} calls ran in {self.groups:,} groups; {times}"]
        return "\n".join(
            lines + [f"{count:>8,} x {op} ran alone: {why}" for (op, why), count in self.alone.most_common()]
        )
