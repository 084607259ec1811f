"""The plain loop as the oracle for `gl.map`."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten

import gapless as gl

BOTH_WAYS = pytest.mark.parametrize("interleave", [False, True], ids=["in order", "interleaved"])
MAY_WAIT = pytest.mark.filterwarnings("ignore:gapless.map ran .* items one by one")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def loop(fn, *iterables):
    return [fn(*arguments) for arguments in zip(*iterables, strict=False)]


def assert_like_the_loop(fn, *iterables, parameters=(), interleave=False, **tolerances):
    """Containers, values, and the gradients of the items and the parameters. Returns the report."""
    report, found = gl.MapReport(), []
    leaves = [x for x in (*tree_flatten(iterables)[0], *parameters) if isinstance(x, torch.Tensor) and x.requires_grad]
    for mapper in (partial(gl.map, interleave=interleave, report=report), loop):
        with torch.random.fork_rng():
            results = mapper(fn, *iterables)
        outputs, structure = tree_flatten(results)
        tensors, generator = [x for x in outputs if isinstance(x, torch.Tensor)], torch.Generator().manual_seed(1)
        assert all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors)
        total = sum((x * torch.randn(x.shape, generator=generator).to(x)).sum() for x in tensors if x.requires_grad)
        tracked = isinstance(total, torch.Tensor)
        grads = torch.autograd.grad(total, leaves, allow_unused=True, materialize_grads=True) if tracked else ()
        found.append((structure, [x.requires_grad for x in tensors], outputs, grads))
    assert found[0][:2] == found[1][:2]
    assert_close(found[0][2:], found[1][2:], **tolerances)
    return report


def sequences(lengths, *shape, dtype=torch.float64):
    return [torch.randn(length, *shape, dtype=dtype, requires_grad=True) for length in lengths]
