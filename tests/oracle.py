"""The contract as a check: a ragged batch gives what each item gives alone, gradients included."""

import subprocess
import sys

import torch
from hypothesis import strategies as st
from torch.testing import assert_close

import gapless as gl


def lengths(shortest=0, longest=9):
    return st.lists(st.integers(shortest, longest), min_size=1, max_size=5)


def randn(sizes, *static, dtype=torch.float64):
    """One item for each size, which is a length or a shape."""
    return [torch.randn(*(size if isinstance(size, tuple) else (size,)), *static, dtype=dtype) for size in sizes]


def offsets_of(sizes):
    return torch.tensor([0, *sizes]).cumsum(0)


def tensors_in(result):
    return [result] if isinstance(result, torch.Tensor) else [part for part in result if part is not None]


def assert_matches_items(fn, *operands, batch_dim=0, parameters=(), alone=None, ragged_dims=None, **tolerances):
    """Each operand is a list of items, to be packed, or a dense tensor with a row for each item."""

    def leaf(x):
        return x.detach().clone().requires_grad_(x.is_floating_point())

    operands = [[leaf(x) for x in operand] if isinstance(operand, list) else leaf(operand) for operand in operands]
    inputs = [x for operand in operands for x in (operand if isinstance(operand, list) else [operand])]
    inputs = [x for x in (*inputs, *parameters) if x.requires_grad]
    together = tensors_in(fn(*(gl.pack(x, ragged_dims) if isinstance(x, list) else x.clone() for x in operands)))
    singles = [
        tensors_in((alone or fn)(*(operand[item][None].clone() for operand in operands)))
        for item in range(len(operands[0]))
    ]
    ours, theirs = [], []
    for result, *expected in zip(together, *singles, strict=True):
        ours += result.unbind(batch_dim)
        theirs += [single.squeeze(batch_dim) for single in expected]
    assert_close(ours, theirs, equal_nan=True, **tolerances)
    tracked = [n for n, result in enumerate(theirs) if result.requires_grad]
    if tracked:
        seeds = [torch.randn_like(theirs[n]) for n in tracked]
        grads = [
            torch.autograd.grad([results[n] for n in tracked], inputs, seeds, materialize_grads=True)
            for results in (ours, theirs)
        ]
        assert_close(*grads, equal_nan=True, **tolerances)


def run_python(code, timeout=300, **options):
    """Runs code in a new interpreter and returns what it printed."""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
