"""`gapless demo`: one model, trained on padded and on ragged batches side by side."""

import copy
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torch import nn

from ..jit import current_target, loaded_kernels
from ..measure import peak_bytes, seconds
from ..measure.findings import shown
from ..ragged import pack
from .text import manual_paragraphs, read_lines

_STEPS, _BATCH, _SECONDS = 8, 32, 25  # a slow machine stops early, to stay under a minute
_WORDS, _LONGEST, _WIDTH = 2000, 256, 256
_START, _UNKNOWN, _IGNORED = 0, 1, -100
_TOLERANCE = 1e-2  # far above the rounding that two training runs pile up, far below any real fault


class LanguageModel(nn.Module):
    """Plain `torch.nn`, with nothing in it that knows of gapless."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(_WORDS, _WIDTH), nn.Embedding(_LONGEST, _WIDTH)
        # No dropout: the two runs could not be compared if their masks differed.
        layer = nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, dropout=0.0, activation="gelu", batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(_WIDTH, _WORDS)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.words(ids) + self.places(torch.arange(ids.size(1)))
        mask = nn.Transformer.generate_square_subsequent_mask(ids.size(1))  # it hides right padding too
        return self.head(self.encoder(x, mask, is_causal=True))


@dataclass
class Run:
    """One way of batching, with its own copy of the model."""

    model: LanguageModel
    ragged: bool
    seconds: float = 0.0
    peak: int = 0
    losses: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.optimiser = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)

    def step(self, examples: list[torch.Tensor]) -> torch.Tensor:
        """Trains on one batch, and returns the logits."""
        inputs, targets = [e[:-1] for e in examples], [e[1:] for e in examples]
        if self.ragged:
            ids, labels = pack(inputs), pack(targets)
        else:
            ids, labels = (nn.utils.rnn.pad_sequence(x, True, fill) for x, fill in ((inputs, 0), (targets, _IGNORED)))  # type: ignore[assignment]
        logits = self.model(ids)
        loss = F.cross_entropy(logits.view(-1, _WORDS), labels.view(-1), ignore_index=_IGNORED)
        self.optimiser.zero_grad(set_to_none=False)
        loss.backward()
        self.optimiser.step()
        self.losses.append(loss.item())
        return logits.detach()


def demo(console: Console, path: Path | None) -> int:
    lines = read_lines(path) if path else manual_paragraphs()
    current_target()  # a bad GAPLESS_CPU fails here, before any work
    examples, rng = _encode(lines), random.Random(0)
    batches = [rng.sample(examples, min(_BATCH, len(examples))) for _ in range(_STEPS)]
    console.print(
        shown(f"Training a 2-layer Transformer on {len(lines):,} examples from {path or 'the Python manual'}."),
        soft_wrap=True,
    )
    torch.manual_seed(0)
    model = LanguageModel()
    padded, ragged = runs = Run(model, ragged=False), Run(copy.deepcopy(model), ragged=True)
    difference, real, cells, start = 0.0, 0, 0, time.perf_counter()
    with Progress(console=console, transient=True) as progress:
        task = progress.add_task("compiling and warming up", total=_STEPS + 2)
        for run in runs:
            run.step(batches[0][:2])
        progress.update(task, advance=1, description="training")
        for done, batch in enumerate(batches, start=1):  # noqa: B007
            logits = []
            for run in runs:
                taken, result = seconds(lambda run=run, batch=batch: run.step(batch))  # type: ignore[misc]
                run.seconds += taken
                logits.append(result)
            gap = (logits[1] - logits[0]).abs().max().item()  # a dense operand is cut to each item's length
            difference = gap if not gap <= difference else difference
            real, cells = real + logits[1].numel(), cells + logits[0].numel()
            progress.advance(task)
            if time.perf_counter() - start > _SECONDS:
                break
        progress.update(task, description="measuring memory")
        typical = sorted(batches[:done], key=lambda batch: max(map(len, batch)))[done // 2]
        for run in runs:
            run.peak = peak_bytes(lambda run=run: run.step(typical))[0]  # type: ignore[misc]

    table = Table("", "padded", "ragged", "ratio", box=None, pad_edge=False)
    table.add_row("occupancy", f"{real / cells:.0%}", "100%", f"{cells / real:.1f}x")
    table.add_row(
        f"time for {done} steps", *(f"{r.seconds:.2f} s" for r in runs), f"{padded.seconds / ragged.seconds:.1f}x"
    )
    table.add_row(
        "peak memory of a step", *(f"{r.peak / 2**20:.0f} MiB" for r in runs), f"{padded.peak / ragged.peak:.1f}x"
    )
    table.add_row("loss, first to last", *(f"{r.losses[1]:.3f} to {r.losses[done]:.3f}" for r in runs), "")
    console.print(table)
    console.print(f"Largest difference between the two runs' logits: {difference:.1e}")
    for kernel in loaded_kernels():
        console.print(
            f"Kernel: {kernel.name}, generated for {kernel.target.name}, ran {kernel.launches} times", soft_wrap=True
        )
    if not difference < _TOLERANCE:
        raise ValueError(
            "the padded and the ragged run disagree. Please report this with the output of `gapless doctor`."
        )
    return 0


def _encode(lines: list[str]) -> list[torch.Tensor]:
    """Word ids behind a start token, cut to the model's longest length. Of a long file, an even sample."""
    examples = [line.lower().split()[:_LONGEST] for line in lines[:: -(-len(lines) // 20_000)]]
    common = Counter(word for words in examples for word in words).most_common(_WORDS - 2)
    ids = {word: number for number, (word, _) in enumerate(common, start=2)}
    return [torch.tensor([_START, *(ids.get(word, _UNKNOWN) for word in words)]) for words in examples]
