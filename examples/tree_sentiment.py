"""Trains a Tree-LSTM that is written recursively, for one tree, to rate the sentiment of film reviews from 0 to 4.

    python examples/tree_sentiment.py sst/ checkpoint.pt

The folder holds `train.txt` and `dev.txt` of the Stanford Sentiment Treebank: one binary parse tree a line, with
a label on each node. A checkpoint is written after each epoch, and a run resumes from it.
"""

import argparse
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from rich.progress import track
from torch import Tensor, nn

import gapless as gl

LABELS = list(torch.arange(5))


class Tree(NamedTuple):
    label: Tensor
    word: Tensor | None
    children: tuple["Tree", ...]


class Leaf(nn.Module):
    def __init__(self, words: int, width: int, rate: nn.Module) -> None:
        super().__init__()
        self.words, self.gates, self.rate = nn.Embedding(words, width), nn.Linear(width, 3 * width), rate

    def forward(self, word: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        write, read, content = self.gates(self.words(word)).chunk(3, -1)
        memory = write.sigmoid() * content.tanh()
        hidden = read.sigmoid() * memory.tanh()
        return hidden, memory, F.cross_entropy(self.rate(hidden), label, reduction="none")


class Branch(nn.Module):
    def __init__(self, width: int, rate: nn.Module) -> None:
        super().__init__()
        self.gates, self.rate = nn.Linear(2 * width, 5 * width), rate

    def forward(self, left: tuple, right: tuple, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        write, read, keep_left, keep_right, content = self.gates(torch.cat([left[0], right[0]], -1)).chunk(5, -1)
        memory = write.sigmoid() * content.tanh() + keep_left.sigmoid() * left[1] + keep_right.sigmoid() * right[1]
        hidden = read.sigmoid() * memory.tanh()
        return hidden, memory, left[2] + right[2] + F.cross_entropy(self.rate(hidden), label, reduction="none")


class TreeLSTM(nn.Module):
    def __init__(self, words: int, width: int = 256) -> None:
        super().__init__()
        self.rate = nn.Linear(width, len(LABELS))
        self.leaf, self.branch = Leaf(words, width, self.rate), Branch(width, self.rate)
        nn.init.normal_(self.leaf.words.weight, std=0.1)

    def encode(self, tree: Tree) -> tuple[Tensor, Tensor, Tensor]:
        """The root's hidden state and memory, and the summed loss of all the nodes."""
        if tree.word is not None:
            return self.leaf(tree.word, tree.label)
        return self.branch(self.encode(tree.children[0]), self.encode(tree.children[1]), tree.label)

    def is_right(self, tree: Tree) -> Tensor:
        return self.rate(self.encode(tree)[0]).argmax() == tree.label


def read_trees(path: Path, words: dict[str, Tensor], grow: bool) -> list[Tree]:
    """With `grow`, new words join the vocabulary. Otherwise they are its first entry."""
    trees, text = [], unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    for number, line in enumerate(text.lower().split("\n"), start=1):
        stack: list[list] = [[]]
        for label, word, other in re.findall(r"\(([0-4])\s+(?:([^()]*[^()\s])\s*\))?|(\S)", line):
            if word and grow and word not in words:
                words[word] = torch.tensor(len(words))
            if word:
                stack[-1].append(Tree(LABELS[int(label)], words.get(word, words[""]), ()))
            elif label:
                stack.append([LABELS[int(label)]])
            elif other == ")" and len(stack) > 1 and len(stack[-1]) == 3:
                root, *children = stack.pop()
                stack[-1].append(Tree(root, None, tuple(children)))
            else:
                stack = []
                break
        if len(stack) != 1 or len(stack[0]) > 1:
            raise SystemExit(f"{path}, line {number}: expected one binary tree such as (3 (2 Quite) (3 good)).")
        trees += stack[0]
    if not trees:
        raise SystemExit(f"{path} holds no tree.")
    return trees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("treebank", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    torch.manual_seed(0)

    words = {"": torch.tensor(0)}
    training, held_out = (
        read_trees(arguments.treebank / f"{name}.txt", words, name == "train") for name in ("train", "dev")
    )
    model = TreeLSTM(len(words))
    optimiser, done = torch.optim.Adam(model.parameters(), 2e-3, fused=True), 0
    if arguments.checkpoint.exists():
        saved = torch.load(arguments.checkpoint)
        if saved.get("words", list(words)) != list(words):
            raise SystemExit(f"{arguments.checkpoint} was trained on other words. Name a new checkpoint.")
        model.load_state_dict(saved["model"])
        optimiser.load_state_dict(saved["optimiser"])
        done = saved["epochs"]

    for epoch in range(done, arguments.epochs):
        order = torch.randperm(len(training), generator=torch.Generator().manual_seed(epoch))
        for batch in track(order.split(64), f"epoch {epoch + 1}", transient=True):
            roots = gl.map(model.encode, [training[n] for n in batch.tolist()])
            optimiser.zero_grad()
            torch.stack([loss for _, _, loss in roots]).mean().backward()
            optimiser.step()
        with torch.no_grad():
            accuracy = torch.stack(gl.map(model.is_right, held_out)).float().mean()
        print(f"epoch {epoch + 1}: {accuracy:.1%} of {len(held_out)} held-out sentences are rated right", flush=True)
        draft = arguments.checkpoint.with_suffix(".draft")
        state = {"model": model.state_dict(), "optimiser": optimiser.state_dict()}
        torch.save(state | {"epochs": epoch + 1, "words": list(words)}, draft)
        draft.replace(arguments.checkpoint)


if __name__ == "__main__":
    main()
