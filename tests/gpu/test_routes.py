"""Where torch's own route is timed to be faster than a kernel, it is taken, and gives the same answer."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gapless as gl
from gapless.kernels.attention import attention
from gapless.kernels.places import places
from tests.kernels.test_attention import assert_same, by_torch, operands
from tests.oracle import offsets_of, randn
from tests.pruned import with_zeros

pytest.importorskip("triton")

from gapless.jit import gpu

COSTLY = {"attention_forward", "ragged_matmul", "window_convolve", "sparse_panel", "attention_backward_keys"}


@pytest.fixture(params=["ours", "torch's"])
def race(request, device, monkeypatch, tmp_path):
    """Makes one side slow. Gives that side's name, and the costly kernels that have run since the last timing."""
    launched, start = [], gpu.GpuKernel.start

    def record(kernel, *arguments):
        launched.extend({kernel.name} & COSTLY)
        start(kernel, *arguments)

    def time(run):
        launched.clear()
        run()
        is_ours = bool(launched)
        launched.clear()
        return float(is_ours == (request.param == "ours"))

    monkeypatch.setenv("GAPLESS_CACHE", str(tmp_path))
    monkeypatch.setattr("gapless.kernels.first_run.Guarded.is_sound", lambda *_: True)
    monkeypatch.setattr(gpu.GpuKernel, "start", record)
    for name, value in {"_LEAST_TUNED": 1, "_choices": {}, "can_time": lambda _: True, "_milliseconds": time}.items():
        monkeypatch.setattr(gpu, name, value)
    return request.param, launched


def test_products_take_the_faster_route(device, race):
    (slow, launched), items = race, randn([5, 20], 8)
    linear, conv = with_zeros(nn.Linear(8, 8).double()).to(device), nn.Conv1d(8, 4, 3).double().to(device)
    x, sparse = gl.pack(items).to(device).detach(), gl.sparse.SparseLinear.from_dense(linear)
    for ours, theirs in ((lambda x: x @ x.mT,) * 2, (lambda x: conv(x.mT),) * 2, (sparse, linear)):
        with torch.no_grad():
            ours(x)
            launched.clear()
            assert_close(ours(x)[1], theirs(x[1]))
        assert bool(launched) == (slow != "ours")


@pytest.mark.parametrize("keys, window", [([9, 3], (2, 1)), ([4, 6], (None, None))])
def test_attention_takes_the_faster_route(device, race, keys, window):
    (slow, launched), inputs = race, operands([9, 3], keys, 2, 1, 4, 5, torch.float64)
    bias = torch.randn(2, 2, 10, 10, dtype=torch.float64, requires_grad=True)
    spoiled = bias.index_fill(2, torch.tensor([9]), torch.nan).to(device)
    out = attention(*(x.to(device) for x in inputs), offsets_of([9, 3]), offsets_of(keys), window=window, bias=spoiled)
    assert bool(launched) == (slow != "ours")
    assert_same(out.cpu(), by_torch(*inputs, [9, 3], keys, window, bias), [*inputs, bias])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_timing_changes_neither_dropout_nor_a_checkpoints_gradient(device, race, use_reentrant):
    def attend(x):
        return attention(x, x, x, *[offsets_of([6, 3])] * 2, dropout=0.5)

    x, grads = torch.randn(9, 1, 4, dtype=torch.float64, device=device, requires_grad=True), []
    for run in (lambda: checkpoint(attend, x, use_reentrant=use_reentrant), lambda: attend(x)):
        torch.manual_seed(1)
        run().sin().sum().backward()
        grads.append(x.grad)
        x.grad = None
    assert_close(*grads)


def test_places_are_those_of_each_item_alone(device):
    random = np.random.default_rng(0)
    for items, axes in ((0, 2), (1, 1), (8, 2), (37, 3)):
        sizes, strides = random.integers(0, 6, (2, items, axes))
        starts = random.integers(0, 2**40, items)
        expected = [starts[n] + strides[n] @ cell for n in range(items) for cell in np.ndindex(*sizes[n])]
        assert places(torch.empty(0, device=device), sizes, starts, strides).tolist() == expected
