"""Runs a random function of one example with `gl.map` and with the plain loop, each from the same start."""

import functools
import random
import warnings
from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_flatten

import gapless as gl
from tests.differential.map_source import INVALID, WIDTH, Writer
from tests.differential.ragged_program import assert_same, is_refusal

ARGUMENTS = ("number", "x", "h", "ids", "k", "tree")


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


class Net(nn.Module):
    """Has the layers and parameters of another module."""

    def __init__(self, other):
        super().__init__()
        for name, part in (*other.named_children(), *other.named_parameters(recurse=False)):
            setattr(self, name, part)


def layers():
    torch.manual_seed(0)
    net, n = nn.Module(), WIDTH
    net.W, net.b = nn.Parameter(torch.randn(n, n) / 2), nn.Parameter(torch.randn(n))
    net.linear, net.norm, net.words = nn.Linear(n, n), nn.LayerNorm(n, eps=0.1), nn.Embedding(8, n)
    net.mlp, net.conv = nn.Sequential(nn.Linear(n, 3), nn.Tanh(), nn.Linear(3, n)), nn.Conv1d(n, n, 3, padding=1)
    net.gru, net.cell, net.lstm = nn.GRUCell(n, n), nn.LSTMCell(n, n), nn.LSTM(n, n)
    net.attention, net.layer = nn.MultiheadAttention(n, 2), nn.TransformerEncoderLayer(n, 2, 3, 0.0, "gelu", 0.1)
    return net.double()


@functools.cache
def shared_layers():
    net = layers()
    return net, [parameter.detach().clone() for parameter in net.parameters()]


def random_tree(draw, depth=3):
    return (random_tree(draw, depth - 1), random_tree(draw, depth - 1)) if depth and draw.random() < 0.6 else 3


class Case:
    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.generator, (self.net, self._weights) = torch.Generator().manual_seed(seed), shared_layers()
        shortest, count = draw.choice([0, 1, 1, 1, 2, 3]), draw.choice([1, 2, 2, 3, 3, 3, 4, 5, 7])
        lengths = [draw.randint(shortest, 5) for _ in range(count)]
        lengths = draw.choice([lengths] * 5 + [lengths[:1] * count, draw.choices([1, WIDTH], k=count)])
        tracked = draw.random() < 0.75
        self.items = [
            (n, self._randn(length, WIDTH).requires_grad_(tracked), self._randn(WIDTH).requires_grad_(tracked),
             torch.randint(8, (length,), generator=self.generator), draw.randint(0, 3), random_tree(draw))
            for n, length in enumerate(lengths)
        ]  # fmt: skip
        self.parameters = list(self.net.parameters())
        self.leaves = [x for item in self.items for x in item[1:3] if tracked] + self.parameters
        items, names = self._start(lambda fn, *iterables: list(map(fn, *iterables)))
        scopes = [names | dict(zip(ARGUMENTS, item, strict=True)) for item in items]
        self.source = Writer(draw, scopes, ["ids", "h", "x"], []).function()
        self.code = compile(self.source, "<function>", "exec")

    def _randn(self, *shape):
        return torch.randn(shape, dtype=torch.float64, generator=self.generator)

    def _start(self, each):
        """Fresh items and globals, and the parameters as they were, since the function may write to any of them."""
        for parameter, weights in zip(self.parameters, self._weights, strict=True):
            parameter.requires_grad_().data = weights.clone()
        items = [tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in item) for item in self.items]
        names = {"torch": torch, "F": F, "Net": Net, "Square": Square, "net": self.net, "each": each}
        return items, names | {"state": torch.ones(WIDTH, dtype=torch.float64), "kept": {}}

    def run(self, each):
        """All that can be seen afterwards: results, the items, and side effects."""
        items, names = self._start(each)
        exec(self.code, names)
        results = each(names["fn"], *zip(*items, strict=True))
        return tree_flatten([results, [item[1:3] for item in items], names["state"], sorted(names["kept"].items())])

    def gradients(self, outputs, seed):
        generator, tracked = torch.Generator().manual_seed(seed), [x for x in outputs if is_tracked(x)]
        weights = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in tracked]
        return torch.autograd.grad(tracked, self.leaves, weights, allow_unused=True)


def is_tracked(x):
    return isinstance(x, torch.Tensor) and x.requires_grad


def has_nan(x):
    return isinstance(x, torch.Tensor) and bool(x.isnan().any())


def hides_from_autograd(source):
    """Whether it may change values or strides unseen. torch's gradients then depend on which tensors are views."""
    return ".data" in source or (".t_()" in source and "with torch." in source)


def compare(case, seed):
    try:
        expected, structure = case.run(lambda fn, *iterables: list(map(fn, *iterables)))
        tracked = list(map(is_tracked, expected))
    except INVALID:
        return Counter(["invalid"])
    values = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in expected]
    try:
        expected_grads = case.gradients(expected, seed)
    except RuntimeError:  # it changed a tensor that backward needs
        expected_grads = None
    report = gl.MapReport()
    try:
        found, found_structure = case.run(functools.partial(gl.map, report=report))
    except Exception as error:
        if is_refusal(error):
            return Counter(["functions", "functions refused"])
        raise
    assert found_structure == structure
    if "autograd.grad" in case.source and any(
        has_nan(x) and not has_nan(y) for x, y in zip(found, values, strict=True)
    ):
        assert any(not len(item[1]) for item in case.items), "a gradient has a NaN, and no empty item to explain it"
        return Counter(["functions", "NaNs from another item"])  # a limit that docs/autobatch.md states
    for number, (ours, theirs) in enumerate(zip(found, values, strict=True)):
        if isinstance(theirs, torch.Tensor):
            assert type(ours) in (torch.Tensor, nn.Parameter), f"output {number} is a {type(ours)}"
            assert ours.requires_grad == tracked[number], f"output {number} has requires_grad={ours.requires_grad}"
            assert_same(ours.detach(), theirs, f"output {number}")
        else:
            assert ours == theirs, f"output {number} is {ours}, but {theirs} alone"
    tally = Counter({"functions": 1, "calls": report.calls, "groups": report.groups})
    if expected_grads is None or hides_from_autograd(case.source):
        return tally
    try:
        grads = case.gradients(found, seed)
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return tally + Counter(["backward passes refused"])
    for number, pair in enumerate(zip(grads, expected_grads, strict=True)):
        if any(grad is not None for grad in pair):
            ours, theirs = (torch.zeros_like(case.leaves[number]) if grad is None else grad for grad in pair)
            assert_same(ours.where(theirs.isfinite(), theirs), theirs, f"the gradient of leaf {number}")
    return tally + Counter(["backward passes"])


def check(seed):
    """Returns the case's counts. A failure shows the function."""
    with warnings.catch_warnings(action="ignore"):
        case = Case(seed)
        try:
            return compare(case, seed)
        except Exception as error:
            items = [(len(x), k) for _, x, _, _, k, _ in case.items]
            error.add_note(f"GAPLESS_FIRST_SEED={seed} GAPLESS_CASES=1, (length, k) = {items}:\n{case.source}")
            raise
