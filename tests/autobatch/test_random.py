"""Items get the loop's random numbers: always in order, and from their own seeds when they interleave."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gapless as gl
from tests.mapped import BOTH_WAYS, MAY_WAIT, assert_like_the_loop, loop, sequences

pytestmark = MAY_WAIT
LENGTHS = pytest.mark.parametrize("lengths", [[3, 7, 2, 5, 4], [4, 4, 4]], ids=["ragged", "equal"])


class Attention(nn.Module):
    def forward(self, x):
        heads = x.unflatten(1, (2, 4)).transpose(0, 1)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3, is_causal=True)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Transposed(nn.Module):
    def forward(self, x):
        return F.dropout(x.T * 2), F.dropout((x @ x[1:].T).T)


LAYERS = {
    "dropout": lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.Linear(8, 8), nn.Dropout(inplace=True)),
    "transposed": Transposed,
    "attention": Attention,
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.2),
    "recurrent": lambda: Recurrent(8, 8, 2, dropout=0.5),
}


@LENGTHS
@pytest.mark.parametrize("name", LAYERS)
def test_dropout_has_the_loops_masks(name, lengths):
    layer = LAYERS[name]().double()
    report = assert_like_the_loop(layer, sequences(lengths, 8), parameters=layer.parameters())
    assert name == "recurrent" or not report.alone


def test_an_empty_first_item_does_not_turn_dropout_off():
    layer = LAYERS["dropout"]().double()
    assert_like_the_loop(layer, sequences([0, 3, 2], 8), parameters=layer.parameters())


def sample(x):
    y = F.dropout(x) + torch.randn(8)
    word = torch.multinomial(y[0].softmax(0), 1).item()
    return (
        F.dropout(y),
        word,
        torch.bernoulli(y.sigmoid()),
        F.rrelu(y, training=True),
        random.random(),
        np.random.rand(),
    )


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def test_the_generators_end_as_the_loop_leaves_them():
    items, found = sequences([3, 2, 4], 8), []
    for mapper in (gl.map, loop):
        seed_all(1)
        found.append((mapper(sample, items), torch.rand(1)))
    assert_close(*found)


@BOTH_WAYS
@pytest.mark.parametrize("seeds", [[0, 0, 0], [2, 1, 0]])
def test_a_seed_set_in_an_item_holds_across_its_waits(seeds, interleave):
    def run(x, seed):
        seed_all(seed)
        (x * 2).sum().item()
        return sample(x)

    items, found = sequences([3, 2, 4], 8), []
    for mapper in (partial(gl.map, interleave=interleave), loop):
        seed_all(0)
        found.append((mapper(run, items, seeds), torch.rand(1), random.random()))
    assert_close(*found)


def test_interleaved_items_with_no_seed_get_numbers_of_their_own_that_repeat():
    def run(x):
        (x * 2).sum().item()
        return torch.rand(()).item(), random.random(), np.random.rand(), tuple(F.dropout(x).tolist())

    def two_maps():
        seed_all(0)
        return [numbers for _ in range(2) for numbers in gl.map(run, torch.ones(4, 64), interleave=True)]

    found = two_maps()
    assert found == two_maps() and all(len(set(column)) == 8 for column in zip(*found, strict=True))


def test_a_map_that_draws_nothing_leaves_the_generators_alone():
    found = []
    for mapper in (partial(gl.map, interleave=True), loop):
        seed_all(0)
        mapper(lambda x: x.sum().item(), torch.ones(3, 2))
        found.append((torch.rand(()).item(), random.random(), np.random.rand()))
    assert found[0] == found[1]


@LENGTHS
@pytest.mark.parametrize("name", LAYERS)
def test_a_replay_has_the_masks_that_the_batch_drew(name, lengths):
    """Gradients of zero take the batch's own graph, and gradients of None a replay."""
    layer, items = LAYERS[name]().double(), sequences(lengths, 8)
    outputs = gl.map(layer, items, interleave=True)
    losses = [sum(y.sin().sum() for y in out) for out in outputs]
    leaves = [items[1], items[2], *layer.parameters()]
    expected = torch.autograd.grad(torch.stack(losses)[1:3].sum(), leaves, retain_graph=True)
    assert_close(torch.autograd.grad(losses[1] + losses[2], leaves), expected)


@BOTH_WAYS
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_around_it_draws_again_what_it_drew(use_reentrant, interleave):
    layer, x, found = LAYERS["transformer"]().double(), sequences([3], 5, 8)[0], []

    def run(x):
        return torch.stack(gl.map(layer, [x[0, :2], x[1], x[2, :4]], interleave=interleave)[1:2]).sin().sum()

    for call in (partial(checkpoint, run, use_reentrant=use_reentrant), run):
        torch.manual_seed(0)
        call(x).backward()
        found.append(x.grad)
        x.grad = None
    assert_close(*found)
