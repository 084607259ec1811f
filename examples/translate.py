"""Trains an English-Vietnamese Transformer that is written for one sentence pair, then translates by beam search.

    python examples/translate.py iwslt15-en-vi/ checkpoint.pt

The folder holds tokenised `NAME.en` and `NAME.vi` files, a sentence a line. The last pairs are held out. A checkpoint
is written after each epoch, and a run resumes from it.
"""

import argparse
import collections
import html
import math
import unicodedata
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.progress import track
from torch import Tensor, nn

import gapless as gl

# layers on each side, width, feed-forward width, heads
SIZES = {"tiny": (1, 64, 128, 2), "base": (3, 512, 2048, 8), "large": (6, 768, 3072, 12)}
SPECIAL = ["<unknown>", "<start>", "<end>"]
UNKNOWN, START, END = range(3)
LONGEST = 512
Memory = tuple[Tensor, Tensor]  # keys and values


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.heads, self.dropout = heads, dropout

    def split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(-3, -2)

    def remember(self, x: Tensor) -> Memory:
        return self.split(self.key(x)), self.split(self.value(x))

    def forward(self, x: Tensor, memory: Memory, mask: Tensor | None = None, causal: bool = False) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(self.split(self.query(x)), memory[0], memory[1], mask, dropout, causal)
        return self.out(mixed.transpose(-3, -2).flatten(-2))


class Layer(nn.Module):
    """An encoder layer, or with `decodes` a decoder layer. Only a padded batch needs the mask of the source."""

    def __init__(self, width: int, hidden: int, heads: int, dropout: float, decodes: bool) -> None:
        super().__init__()
        self.own, self.source = Attention(width, heads, dropout), Attention(width, heads, dropout) if decodes else None
        self.feed = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
        self.norm1, self.norm2, self.norm3 = (
            nn.LayerNorm(width),
            nn.LayerNorm(width) if decodes else None,
            nn.LayerNorm(width),
        )
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, source: Memory | None = None, past: Memory | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Memory]:
        keys, values = self.own.remember(normed := self.norm1(x))
        if past is not None:
            keys, values = torch.cat([past[0], keys], -2), torch.cat([past[1], values], -2)
        if source is None:
            x = x + self.dropout(self.own(normed, (keys, values), mask))
        else:
            x = x + self.dropout(self.own(normed, (keys, values), causal=past is None))
            x = x + self.dropout(self.source(self.norm2(x), source, mask))
        return x + self.dropout(self.feed(self.norm3(x))), (keys, values)


class Translator(nn.Module):
    def __init__(self, size: str, source_words: int, target_words: int, dropout: float = 0.1) -> None:
        super().__init__()
        layers, width, hidden, heads = SIZES[size]
        self.source_words, self.target_words = nn.Embedding(source_words, width), nn.Embedding(target_words, width)
        self.encoder, self.decoder = (
            nn.ModuleList(Layer(width, hidden, heads, dropout, decodes) for _ in range(layers))
            for decodes in (False, True)
        )
        self.norm = nn.LayerNorm(width)
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, target_words))
        angles = torch.arange(LONGEST)[:, None] * 1e-4 ** torch.linspace(0, 1, width // 2)
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], 1), persistent=False)

    def encode(self, source: Tensor, mask: Tensor | None = None) -> list[Memory]:
        x = self.source_words(source) + self.positions[: source.size(-1)]
        for layer in self.encoder:
            x, _ = layer(x, mask=mask)
        x = self.norm(x)
        return [layer.source.remember(x) for layer in self.decoder]

    def decode(
        self, words: Tensor, source: list[Memory], past: list | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, list]:
        """The states of these words, which follow those in `past`; and the new past."""
        start, kept = past[0][0].size(-2) if past else 0, []
        x = self.target_words(words) + (self.positions[start : start + 1] if past else self.positions[: words.size(-1)])
        for n, layer in enumerate(self.decoder):
            x, memory = layer(x, source[n], past[n] if past else None, mask)
            kept.append(memory)
        return x, kept

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """The summed loss of one pair. The target has its start and its end."""
        x, _ = self.decode(target[:-1], self.encode(source))
        return F.cross_entropy(self.out(x), target[1:], reduction="sum")

    def translate(self, sentence: Tensor, beam: int = 4, longest: int | None = None) -> list[int]:
        """Beam search for one sentence, which ranks finished translations by their mean log-probability."""
        source, finished = self.encode(sentence), []
        alive: list[tuple[float, list[int], list | None]] = [(0.0, [START], None)]
        for _ in range(longest or min(2 * len(sentence) + 8, LONGEST)):
            steps = [self.decode(torch.tensor(words[-1:]), source, past) for _, words, past in alive]
            best = [self.out(x).log_softmax(-1).topk(beam) for x, _ in steps]
            options = [
                (score + gain, [*words, word], past)
                for (score, words, _), (_, past), (gains, choices) in zip(alive, steps, best, strict=True)
                for gain, word in zip(gains.tolist()[0], choices.tolist()[0], strict=True)
            ]
            options = sorted(options, key=lambda option: -option[0])[: beam - len(finished)]
            finished += [option for option in options if option[1][-1] == END]
            if not (alive := [option for option in options if option[1][-1] != END]):
                break
        words = max(finished or alive, key=lambda option: option[0] / len(option[1]))[1]
        return [word for word in words[1:] if word != END]


def read_sentences(path: Path) -> list[list[str]]:
    """An accent may be saved with its letter or after it. Both are read as the first, so that a word has one form."""
    text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig")).rstrip()
    return [html.unescape(line).split() for line in text.split("\n")] if text else []


def read_pairs(folder: Path) -> list[tuple[list[str], list[str]]]:
    pairs = []
    for english in sorted(folder.glob("*.en")):
        sides = read_sentences(english), read_sentences(english.with_suffix(".vi"))
        if len(sides[0]) != len(sides[1]):
            raise SystemExit(f"{english} has {len(sides[0])} lines, but its translation has {len(sides[1])}.")
        pairs += zip(*sides, strict=True)
    pairs = [pair for pair in pairs if all(0 < len(side) < LONGEST - 1 for side in pair)]
    if len(pairs) < 2:
        raise SystemExit(f"{folder} needs NAME.en and NAME.vi files with at least two sentence pairs.")
    return pairs


def vocabulary(sentences: list[list[str]], size: int) -> list[str]:
    counts = collections.Counter(word for sentence in sentences for word in sentence)
    return SPECIAL + [word for word, count in counts.most_common(size - len(SPECIAL)) if count > 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--size", choices=SIZES, default="base")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=1000, help="of the targets in one batch")
    parser.add_argument("--rate", type=float, default=3e-4)
    arguments = parser.parse_args()
    torch.manual_seed(0)

    pairs = read_pairs(arguments.folder)
    split = len(pairs) - min(100, math.ceil(len(pairs) / 10))
    english, vietnamese = (
        vocabulary([pair[n] for pair in pairs[:split]], size) for n, size in enumerate((17191, 7709))
    )
    numbers = [{word: n for n, word in enumerate(words)} for words in (english, vietnamese)]
    sources = [torch.tensor([numbers[0].get(word, UNKNOWN) for word in words]) for words, _ in pairs]
    targets = [torch.tensor([START, *(numbers[1].get(word, UNKNOWN) for word in words), END]) for _, words in pairs]
    sampler = gl.TokenBatchSampler([len(target) - 1 for target in targets[:split]], arguments.max_tokens)
    model = Translator(arguments.size, len(english), len(vietnamese))
    optimiser, done = torch.optim.Adam(model.parameters(), arguments.rate, fused=True), 0
    if arguments.checkpoint.exists():
        saved = torch.load(arguments.checkpoint)
        if saved.get("words", [english, vietnamese]) != [english, vietnamese]:
            raise SystemExit(f"{arguments.checkpoint} was trained on other words. Name a new checkpoint.")
        model.load_state_dict(saved["model"])
        optimiser.load_state_dict(saved["optimiser"])
        done = saved["epochs"]

    def mean_loss(batch: list[int]) -> Tensor:
        # The pairs share no state, so dropout may draw its masks for the whole batch at once.
        losses = gl.map(model, [sources[n] for n in batch], [targets[n] for n in batch], interleave=True)
        return torch.stack(losses).sum() / sum(len(targets[n]) - 1 for n in batch)

    for epoch in range(done, arguments.epochs):
        sampler.set_epoch(epoch)
        model.train()
        for batch in track(sampler, f"epoch {epoch + 1}", transient=True):
            optimiser.zero_grad()
            mean_loss(batch).backward()
            optimiser.step()
        model.eval()
        with torch.no_grad():
            print(
                f"epoch {epoch + 1}: held-out perplexity {mean_loss(list(range(split, len(pairs)))).exp():.1f}",
                flush=True,
            )
        draft = arguments.checkpoint.with_suffix(".draft")
        state = {"model": model.state_dict(), "optimiser": optimiser.state_dict()}
        torch.save(state | {"epochs": epoch + 1, "words": [english, vietnamese]}, draft)
        draft.replace(arguments.checkpoint)

    with torch.no_grad():
        translations = gl.map(model.eval().translate, sources[split:][:8], interleave=True)
    for (words, _), translation in zip(pairs[split:], translations, strict=False):
        print(" ".join(words), "->", " ".join(vietnamese[word] for word in translation))


if __name__ == "__main__":
    main()
