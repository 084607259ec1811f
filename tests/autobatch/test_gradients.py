"""A result that is left out of the loss has no part in the gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gapless as gl
from gapless.autobatch.replay import Replay
from tests.mapped import BOTH_WAYS, MAY_WAIT, Square, assert_like_the_loop, loop, sequences

pytestmark = MAY_WAIT
LENGTHS = [3, 6, 2, 5, 4]


def assert_same_gradients(fn, items, parameters, loss, interleave=False):
    """Which gradients are None counts too."""
    found, leaves = [], [*items, *parameters]
    for mapper in (partial(gl.map, interleave=interleave), loop):
        for x in leaves:
            x.grad = None
        torch.manual_seed(0)
        loss(mapper(fn, items)).backward()
        found.append([None if x.grad is None else x.grad.to_dense() for x in leaves])
    assert_close(*found)
    return found[0]


def finite_sum(losses):
    return sum(loss for loss in losses if loss is not None and loss.isfinite())


def with_a_nan(lengths=LENGTHS, width=4):
    items = sequences(lengths, width)
    items[1].data[0, 0] = torch.nan
    return items


BODIES = {
    "layers": lambda layer, x: layer(layer(x).tanh()).square().mean(),
    "a wait": lambda layer, x: layer(y := layer(x)).sum() * len(y.tolist()),
    "dropped inside": lambda layer, x: None if (loss := layer(layer(x)).sum()).isnan() else loss,
    "a custom function": lambda layer, x: layer(Square.apply(layer(x))).sum(),
    "a checkpoint": lambda layer, x: layer(checkpoint(layer, x, use_reentrant=True)).sum(),
}


@BOTH_WAYS
@pytest.mark.parametrize("name", BODIES)
def test_an_item_with_a_nan_can_be_left_out(name, interleave):
    layer = nn.Linear(4, 4).double()
    grads = assert_same_gradients(
        partial(BODIES[name], layer), with_a_nan(), layer.parameters(), finite_sum, interleave
    )
    assert grads[1] is None and grads[-2].isfinite().all()


def test_it_can_be_left_out_of_sparse_layers_and_embeddings():
    layer, table = gl.sparse.prune(nn.Linear(4, 99), 0.8).double(), nn.Embedding(9, 4, sparse=True).double()

    def run(x):
        return layer(x * table(torch.arange(len(x)))).tanh().sum()

    assert_same_gradients(run, with_a_nan(), [*layer.parameters(), table.weight], finite_sum)


def test_a_finite_result_with_an_infinite_slope_can_be_left_out():
    weight, items = nn.Parameter(torch.ones(4).double()), sequences(LENGTHS, 4)
    items[0].data.zero_()
    assert_same_gradients(lambda x: (x * weight).square().sqrt().sum(), items, [weight], lambda found: sum(found[1:]))


def test_parameters_that_the_kept_items_do_not_use_get_none():
    odd, even, last = layers = nn.ModuleList(nn.Linear(4, 4).double() for _ in range(3))
    calls = []
    even.weight.register_hook(lambda grad: calls.append(grad) or grad * 2)

    def run(x):
        return last(odd(x) if len(x) % 2 else even(x)).sum()

    grads = assert_same_gradients(run, sequences(LENGTHS, 4), layers.parameters(), lambda found: found[0] + found[3])
    assert grads[7] is None and not calls


def test_an_operand_of_an_unused_output_gets_none():
    layer = nn.Linear(4, 4).double()

    def run(x):
        grids = torch.meshgrid(x[-1] * 2, layer(x[0]), indexing="ij")
        return grids[0 if len(x) == LENGTHS[1] else 1].sum()

    grads = assert_same_gradients(run, with_a_nan(), layer.parameters(), sum)
    assert grads[-2].isfinite().all()


@pytest.mark.parametrize("lengths", [LENGTHS, [3, 3, 3]], ids=["ragged", "equal"])
def test_attention_does_with_a_nan_what_it_does_alone(lengths):
    layer = nn.MultiheadAttention(4, 2).double().requires_grad_(False)
    items = [x.detach() for x in with_a_nan(lengths)]
    assert_like_the_loop(lambda x: layer(x, x, x.nan_to_num(), need_weights=False)[0], items, equal_nan=True)


def test_attention_over_no_keys_keeps_a_nan():
    def run(x):
        keys = x.new_ones(0 if len(x) == LENGTHS[1] else 2, 4)
        return F.scaled_dot_product_attention(x, keys, keys, dropout_p=0.5).detach()

    assert_like_the_loop(run, [x.detach() for x in with_a_nan()], equal_nan=True)


def test_what_came_before_an_unused_item_gets_none():
    layer, found = nn.Linear(4, 4).double(), []
    for mapper in (gl.map, loop):
        torch.manual_seed(0)
        leaves = with_a_nan()
        losses = mapper(lambda x: layer(x).sum(), list(map(Square.apply, leaves)))
        found.append(torch.autograd.grad(finite_sum(losses), leaves, allow_unused=True))
    assert_close(*found)


def test_an_item_can_be_left_out_of_a_second_backward_pass():
    layer, items, found = nn.Linear(4, 4).double(), with_a_nan(), []
    for mapper in (gl.map, loop):
        forces = torch.autograd.grad(mapper(lambda x: layer(x).tanh().sum(), items), items, create_graph=True)
        found.append(torch.autograd.grad(finite_sum([x.square().sum() for x in forces]), layer.weight))
    assert_close(*found)


def test_results_that_no_item_uses_cost_no_replay(monkeypatch):
    layer, head = layers = nn.ModuleList(nn.Linear(4, 4).double() for _ in range(2))
    monkeypatch.delattr(Replay, "run")

    def run(x):
        y = layer(x)
        return y[0].sum(), y[-1], head(y).softmax(0) / 0

    assert_same_gradients(run, sequences(LENGTHS, 4), layers.parameters(), lambda found: sum(x[0] for x in found))


def test_a_backward_pass_for_each_item():
    layer, items = nn.Linear(4, 4).double(), sequences(LENGTHS, 4)
    losses = gl.map(lambda x: layer(x).square().sum(), items)
    for x, loss in zip(items, losses, strict=True):
        expected = torch.autograd.grad(layer(x).square().sum(), layer.weight)
        assert_close(torch.autograd.grad(loss, layer.weight, retain_graph=True), expected)
    losses[0].backward()
    with pytest.raises(RuntimeError, match=r"share one autograd graph.*retain_graph=True"):
        losses[1].backward()


def test_a_replay_needs_the_inputs_as_they_were():
    weight, offsets = nn.Parameter(torch.ones(3)), list(torch.zeros(3, 3))
    losses = gl.map(lambda offset: (weight + offset).exp().sum(), offsets)
    offsets[0].add_(1)
    with pytest.raises(RuntimeError, match="has since been changed in place"):
        losses[0].backward()


def test_a_replay_reaches_an_input_that_has_since_been_detached():
    leaves, found = sequences(LENGTHS, 4), []
    for mapper in (gl.map, loop):
        items = [x * 2 for x in leaves]
        losses = mapper(lambda x: (x + 1).sin().sum(), items)
        items[0].detach_()
        found.append(torch.autograd.grad(losses[0], leaves[0]))
    assert_close(*found)


def test_a_replay_passes_over_a_view_that_was_taken_without_gradients():
    weight = nn.Parameter(torch.randn(4, 4).double())

    def run(x):
        with torch.set_grad_enabled(len(x) != LENGTHS[1]):
            row = weight[1]
        y = (x * weight[0]).sum()
        y.item()
        return (row * x).sum() + y

    assert_same_gradients(run, sequences(LENGTHS, 4), [weight], lambda found: found[1], interleave=True)


def through_data(x):
    y = x * 2
    z = y * y
    y.data.add_(1)
    return z


def through_numpy(x):
    y = x.exp()
    y.detach().numpy()[0] = 0
    return y


def by_new_data(x):
    y = x * 1
    z = y.sin()
    y.data = y.data * 2
    return z


@BOTH_WAYS
@pytest.mark.parametrize("fn", [through_data, through_numpy, by_new_data])
def test_a_hidden_change_to_what_backward_needs_raises(fn, interleave):
    found = gl.map(fn, items := sequences(LENGTHS, 4), interleave=interleave)
    assert_close(found, loop(fn, items))
    with pytest.raises(RuntimeError, match=r"changed through \.data or NumPy"):
        sum(y.sum() for y in found).backward()


@BOTH_WAYS
def test_other_uses_of_data_and_numpy_keep_the_gradients(interleave):
    def run(x):
        y = x * 2
        y.data.sign_()
        z = (y * x).exp()
        return z.sum() * z.detach().numpy().max()

    assert_same_gradients(run, sequences(LENGTHS, 4), [], sum, interleave)


def test_a_hidden_change_of_strides_raises():
    with pytest.raises(RuntimeError, match="t_ under no_grad"):
        gl.map(lambda x: torch.no_grad()(torch.Tensor.t_)(x * 2), sequences([4, 4], 4))


@pytest.mark.parametrize("watch", [torch.Tensor.retain_grad, lambda x: x.register_hook(torch.neg)])
def test_watching_a_result_that_was_used_inside_raises(watch):
    found = gl.map(lambda x: (y := x * 2, y.sin().sum()), sequences(LENGTHS, 4))
    watch(found[0][0])
    with pytest.raises(RuntimeError, match="had already used it"):
        sum(loss for _, loss in found).backward()
