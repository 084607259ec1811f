"""Forward and backward of a shift-reduce parser that branches on its own scores: width 256, fp64, real sentences."""

import random
from functools import partial
from typing import Any

import torch
from torch import nn

import gapless as gl

from ..harness import OURS, Case, Contender, Context, speedup

WIDTH = 256


class Parser(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.words, self.compose = nn.Embedding(words, WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.score = nn.Sequential(nn.Linear(3 * WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2), nn.LogSoftmax(0))

    def parse(self, sentence: list[int]) -> torch.Tensor:
        """The log-probability of the moves that it chose, plus the root's mean."""
        stack, scores = [], []
        waiting = [self.words(torch.tensor(word)) for word in reversed(sentence)]
        while waiting or len(stack) > 1:
            shifts = len(stack) < 2
            if waiting and not shifts:
                moves = self.score(torch.cat([stack[-2], stack[-1], waiting[-1]]))
                shifts = moves.argmax().item() == 0
                scores.append(moves[0 if shifts else 1])
            if shifts:
                stack.append(waiting.pop())
            else:
                stack[-2:] = [self.compose(torch.cat(stack[-2:])).tanh()]
        return torch.stack([stack[0].mean(), *scores]).sum()


def parser(context: Context) -> Case:
    lines = (context.data / "text" / "iwslt15-en-vi" / "tst2013.en").read_text(encoding="utf-8").splitlines()
    numbers: dict[str, int] = {}
    sentences = [[numbers.setdefault(word, len(numbers)) for word in line.split()] for line in lines]
    model, chosen = Parser(len(numbers)).double(), random.Random(0).sample(sentences, 64)

    def contender(mapper: Any, sparse: bool) -> Contender:
        def run() -> list[torch.Tensor]:
            model.zero_grad()
            model.words.sparse = sparse
            (total := torch.stack(list(mapper(model.parse, chosen))).sum()).backward()
            return [total, *(x.grad for x in model.parameters())]

        return Contender(run, lambda found: [x.to_dense() for x in found])

    contenders = {
        "loop": partial(contender, map, sparse=True),  # a dense gradient for each word would be many times slower
        OURS: partial(contender, partial(gl.map, interleave=True), sparse=False),
    }
    return Case("64 sentences.", contenders, [speedup("loop", 4)], 5, 0, 1e-6, counts_memory=False)


CASES = {"a shift-reduce parser": parser}
