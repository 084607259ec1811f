"""Decoding, where each step waits for a value; what recording costs; and how time and memory grow."""

from functools import partial

import torch
from torch import nn

import gapless as gl
from examples.translate import Translator

from ..harness import OURS, Case, Contender, Context, Target, speedup
from ..translation import SOURCE_WORDS, TARGET_WORDS, real_lengths


def greedy(context: Context) -> Case:
    model, (lengths, limits) = (
        Translator("base", SOURCE_WORDS, TARGET_WORDS).eval(),
        zip(*real_lengths(context)[:64], strict=True),
    )
    sentences = [torch.randint(3, SOURCE_WORDS, (length,)) for length in lengths]

    def contender(mapper: object) -> Contender:
        run = torch.no_grad()(lambda: list(mapper(model.translate, sentences, [1] * 64, limits)))
        return Contender(run, lambda found: [torch.tensor(words).double() for words in found])

    note = f"BASE with random weights, on 64 sentences, each for its real translation's length: {sum(limits)} tokens."
    contenders = {"loop": partial(contender, map), OURS: partial(contender, partial(gl.map, interleave=True))}
    return Case(note, contenders, [speedup("loop", 5)], 2, 0, 0, counts_memory=False)


def recording(context: Context, name: str) -> Case:
    step, report = {"op": torch.tanh, "module": nn.Sequential(nn.Linear(8, 8), nn.Tanh())}[name], gl.MapReport()

    def chain(x: torch.Tensor) -> torch.Tensor:
        for _ in range(100):
            x = step(x)
        return x

    targets = [
        Target(f"µs of {part} a call", lambda _, part=part: getattr(report, part) / report.calls * 1e6, goal, True)
        for part, goal in (("recording", 10), ("scheduling", 10))
    ]
    run = partial(gl.map, chain, list(torch.randn(100, 8)))
    run()
    return Case("100 items of 100 calls.", {OURS: partial(Contender, partial(run, report=report))}, targets, 30, 0)


def growth(context: Context, items: int, steps: int, grown: str) -> Case:
    cell = nn.GRUCell(16, 16)

    def final_state(x: torch.Tensor) -> torch.Tensor:
        state = torch.zeros(16)
        for row in x.tanh():
            state = cell(row, state)
        return state.sum()

    saved: dict[tuple[int, int], int] = {}

    def contender(count: int, length: int) -> Contender:
        xs, storages = [torch.randn(length, 16, requires_grad=True) for _ in range(count)], {}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: storages.setdefault(id(x), x), lambda x: x):
            gl.map(final_state, xs)
        sizes = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in storages.values()}
        saved[count, length] = sum(sizes.values())
        return Contender(lambda: torch.autograd.grad(torch.stack(gl.map(final_state, xs)).sum(), xs))

    tenth = (items // 10, steps) if grown == "items" else (items, steps // 10)
    targets = [
        Target("time over a tenth's", lambda results: results[OURS].seconds / results["a tenth"].seconds, 12, True),
        Target("memory saved for backward, over a tenth's", lambda _: saved[items, steps] / saved[tenth], 12, True),
    ]
    contenders = {"a tenth": partial(contender, *tenth), OURS: partial(contender, items, steps)}
    note = f"{items} items of {steps} steps of a GRU cell, with backward."
    return Case(note, contenders, targets, 2, 0, counts_memory=False)


CASES = {
    "greedy decoding": greedy,
    **{f"recording one {name}": partial(recording, name=name) for name in ("op", "module")},
    "ten times the items": partial(growth, items=2000, steps=20, grown="items"),
    "a chain of 10,000 steps": partial(growth, items=2, steps=10_000, grown="steps"),
}
