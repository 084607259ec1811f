"""Runs a random function of one example with `gl.map` and with the plain loop, each from the same start."""

import functools
import itertools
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
from tests.mapped import Square, loop

ARGUMENTS = ("number", "x", "h", "ids", "k", "tree")
# What torch says when a backward pass meets a saved tensor that has changed.
CHANGED = ("modified by an inplace operation", "has been modified inplace", "has been detached in-place")
SQUARE = Square.apply  # bound before any `map` has begun
SCRIPTED = torch.jit.CompilationUnit("def function(x):\n    return x.sin()\n").function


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
def noisy_layers():
    torch.manual_seed(0)
    net, n = nn.Module(), WIDTH
    net.attention, net.layer = nn.MultiheadAttention(n, 2, 0.3), nn.TransformerEncoderLayer(n, 2, 3, 0.2, "gelu", 0.1)
    net.lstm, net.mlp = nn.LSTM(n, n, 2, dropout=0.4), nn.Sequential(nn.Linear(n, n), nn.Dropout(), nn.Tanh())
    return net.double()


def hooked_layers(net):
    """Layers with hooks, and the containers that those write to."""
    seen, fired = {"output": torch.zeros(WIDTH, dtype=torch.float64)}, []
    hooked, watched, doubled = (nn.Sequential(net.linear) for _ in range(3))
    hooked.register_forward_hook(lambda module, inputs, output: seen.update(output=output))
    doubled.register_forward_hook(lambda module, inputs, output: output * 2)
    watched.register_full_backward_hook(lambda module, inputs, outputs: fired.append(-outputs[0].numel()))
    return {"hooked": hooked, "watched": watched, "doubled": doubled, "seen": seen, "fired": fired}


def through_one_buffer(vectors):
    buffer = torch.zeros(WIDTH, dtype=torch.float64)
    for vector in vectors:
        yield buffer.copy_(vector.detach())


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
        self.leaves += noisy_layers().parameters()
        self.interleave, self.reuses_a_buffer = draw.random() < 0.5, draw.random() < 0.1
        items, names = self._start(loop)
        scopes = [names | dict(zip(ARGUMENTS, item, strict=True)) for item in items]
        self.source = Writer(draw, scopes, ["ids", "h", "x"], [], not self.interleave).function()
        self.code = compile(self.source, "<function>", "exec")
        # The items whose results are in the loss, and the share of their results that is.
        self.kept, self.share = list(range(count)), draw.choice([1, 1, 0.5])
        self.has_nan = count > 1 and draw.random() < 0.25
        if self.has_nan or (count > 1 and draw.random() < 0.25):
            left_out = self.kept.pop(draw.randrange(count))
        if self.has_nan:
            for x in self.items[left_out][1:3]:
                x.detach().view(-1)[:1] = torch.nan

    def _randn(self, *shape):
        return torch.randn(shape, dtype=torch.float64, generator=self.generator)

    def _start(self, each):
        """Fresh items and globals, and the parameters as they were, since the function may write to any of them."""
        for parameter, weights in zip(self.parameters, self._weights, strict=True):
            parameter.requires_grad_().data = weights.clone()
        items = [tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in item) for item in self.items]
        names = {"torch": torch, "F": F, "Net": Net, "Square": Square, "net": self.net, "each": each}
        names |= {"square": SQUARE, "scripted": SCRIPTED}
        names |= {"random": random, "noisy": noisy_layers(), **hooked_layers(self.net)}
        names |= {"stats": {"count": 1, "total": torch.ones(WIDTH).double()}, "log": [], "counter": itertools.count()}
        torch.manual_seed(7)
        random.seed(7)
        return items, names | {"state": torch.ones(WIDTH, dtype=torch.float64), "kept": {}}

    def run(self, each):
        """All that can be seen afterwards: results, the items, and side effects. Then the tensors of the loss."""
        items, names = self._start(each)
        exec(self.code, names)
        columns = list(zip(*items, strict=True))
        if self.reuses_a_buffer:
            columns[2] = through_one_buffer(columns[2])
        results, self.fired = each(names["fn"], *columns), names["fired"]
        effects = [names["state"], sorted(names["kept"].items()), names["stats"], names["log"]]
        seen = [results, [item[1:3] for item in items], effects]
        if not self.interleave:
            seen += [torch.rand(()), random.random()]
        in_loss = seen if len(self.kept) == len(items) else [results[n] for n in self.kept]
        return *tree_flatten(seen), tree_flatten(in_loss)[0]

    def gradients(self, outputs, seed):
        """With what the backward hooks saw."""
        generator, draw = torch.Generator().manual_seed(seed), random.Random(seed)
        tracked = [x for x in outputs if is_tracked(x) and draw.random() < self.share]
        weights = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in tracked]
        return torch.autograd.grad(tracked, self.leaves, weights, allow_unused=True), sorted(self.fired)


def is_tracked(x):
    return isinstance(x, torch.Tensor) and x.requires_grad


def is_stopped(error):
    """By gapless, or by torch in a backward pass, which `fn` may make too."""
    return is_refusal(error) or any(words in str(error) for words in CHANGED)


def compare_errors(case, mapper, expected):
    if "function that returns multiple views" in str(expected):  # in gl.map, the rows of `for row in x` are plain views
        return Counter(["invalid"])
    try:
        case.run(mapper)
    except Exception as error:
        if (type(error), str(error)) == (type(expected), str(expected)):
            return Counter(["the loop's error"])
        if is_refusal(error):
            return Counter(["functions refused"])
        raise AssertionError(f"the loop raises {expected!r}") from error
    raise AssertionError(f"only the loop raises {expected!r}")


def compare(case, seed):
    report = gl.MapReport()
    mapper = functools.partial(gl.map, interleave=case.interleave, report=report)
    try:
        expected, structure, in_loss = case.run(loop)
        tracked = list(map(is_tracked, expected))
    except (*INVALID, KeyError) as error:
        return compare_errors(case, mapper, error)
    values = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in expected]
    try:
        expected_grads, expected_hooks = case.gradients(in_loss, seed)
    except RuntimeError:  # it changed a tensor that backward needs
        expected_grads = None
    try:
        found, found_structure, in_loss = case.run(mapper)
    except Exception as error:
        if is_stopped(error):
            return Counter(["functions refused"])
        raise
    assert found_structure == structure
    for number, (ours, theirs) in enumerate(zip(found, values, strict=True)):
        if isinstance(theirs, torch.Tensor):
            assert type(ours) in (torch.Tensor, nn.Parameter), f"output {number} is a {type(ours)}"
            assert ours.requires_grad == tracked[number], f"output {number} has requires_grad={ours.requires_grad}"
            assert_same(ours.detach(), theirs, f"output {number}")
        elif isinstance(theirs, float):
            assert_same(*torch.tensor([ours, theirs], dtype=torch.float64), f"output {number}")
        else:
            assert ours == theirs, f"output {number} is {ours}, but {theirs} alone"
    tally = Counter({"functions": 1, "interleaved": case.interleave, "with a NaN item": case.has_nan})
    if case.interleave:
        tally += Counter({"calls": report.calls, "groups": report.groups})
    if expected_grads is None:
        return tally
    try:
        grads, hooks = case.gradients(in_loss, seed)
    except RuntimeError as error:
        if not is_stopped(error):
            raise
        return tally + Counter(["backward passes refused"])
    assert hooks == expected_hooks, f"the backward hooks saw {hooks}, but {expected_hooks} alone"
    for number, (ours, theirs) in enumerate(zip(grads, expected_grads, strict=True)):
        assert (ours is None) == (theirs is None), f"the gradient of leaf {number} is {ours}, but {theirs} alone"
        if theirs is not None:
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
            how = f"interleave={case.interleave}, kept {case.kept}, NaN {case.has_nan}, buffer {case.reuses_a_buffer}"
            error.add_note(f"GAPLESS_FIRST_SEED={seed} GAPLESS_CASES=1, (length, k) = {items}, {how}:\n{case.source}")
            raise
