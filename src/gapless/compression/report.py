"""What `compress` found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Form(NamedTuple):
    """Of one layer."""

    sparsity: float = 0.0
    block: tuple[int, int] = (1, 1)
    is_int8: bool = False

    def __str__(self) -> str:
        blocks = " in {}x{} blocks".format(*self.block) * (self.block != (1, 1))
        return (f"{self.sparsity:.0%} sparse{blocks}" if self.sparsity else "dense") + ", int8" * self.is_int8


class Trial(NamedTuple):
    what: str
    loss: float
    speed_up: float  # over the original, frozen


@dataclass
class CompressReport:
    """Pass one to `compress`, then print it.

    Attributes:
        measure: what a loss is the loss of.
        loss: of the model that was returned.
        speed_up: of that model over the frozen original, on the held-out batches.
        size: the bytes that its weights take.
        original_size: the same for the original.
        layers: each weight's `(sparsity, block, is_int8)`, by name.
        trials: `(what, loss, speed_up)` for each model that was judged.
    """

    measure: str = ""
    loss: float = 0.0
    speed_up: float = 1.0
    size: int = 0
    original_size: int = 0
    layers: dict[str, Form] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)

    def __str__(self) -> str:
        forms = sorted(Counter(self.layers.values()).items())
        lines = [f"tried {what}: loss {loss:.4f}, {speed_up:.2f}x" for what, loss, speed_up in self.trials]
        if all(form == Form() for form, _ in forms):
            lines.append("Nothing faster was within max_loss, so this is the original model, frozen.")
        else:
            lines.append("Layers: " + "; ".join(f"{count} {form}" for form, count in forms) + ".")
        lines.append(f"Loss: {self.loss:.4f} ({self.measure}).")
        lines.append(f"Speed: {self.speed_up:.2f}x the frozen original.")
        return "\n".join([*lines, f"Size: {self.size / 1e6:,.1f} MB, from {self.original_size / 1e6:,.1f} MB."])
