"""Writes reach a view's base, a view sees writes to its base, and copies are made where torch makes them."""

import contextlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import gapless as gl
from tests.oracle import assert_matches_items, randn

# Each gives `v`. x and y are (B, T, 4).
PROGRAMS = """
v = x[:, 0]; v.zero_()
v = x[:, 1:]; v.add_(y[:, :-1])
v = x[:, ::2]; v.copy_(y[:, ::2] * v.clone())
v = x.narrow(1, 1, 2); v.mul_(3)
v = torch.narrow(input=x, dim=1, start=1, length=2); v.mul_(3)
x = x @ y.mT; v = x.diagonal(0, 1, 2); v.fill_(7)
v = x[:, 1:][:, -1][:, 2:]; v += y[:, 0, :2]
v = x[:, -1]; x.mul_(2)
v = x[:, 1:].mT; x[:, 2] = y[:, 0]
v = x[:, 1:]; w = x[:, :-1]; w.add_(1); v.mul_(2)
v = x[:, 1:]; x.data.zero_()
v = x[:, 0]; v.data.add_(1)
v = x.mT.flatten(1); v.add_(1)
v = x.flatten(1); v.add_(1)
v = x.contiguous(); v.add_(1)
v = x.mT.contiguous(); v.add_(1)
v = x[:, :, 1:].contiguous(); x.add_(1)
v = x[:, 1:].reshape(x.size(0), -1, 2, 2); v.add_(1)
x = x.mT * 2; v = x.contiguous(); v.add_(1)
x = x.mT.flip(1); v = x.mT.contiguous(); v.add_(1)
x = torch.einsum("btc,btc->bct", x, y); v = x.contiguous(); v.add_(1)
x = x[:, None].expand(-1, 2, -1, -1) * 2; v = x.contiguous(); v.add_(1)
x = F.adaptive_avg_pool1d(x.mT.contiguous(), 2); v = x.view(x.size(0), -1); v.add_(1)
x = x[:, 0]; v = torch.broadcast_tensors(x[:, None], y)[0]; x.add_(1)
x = F.max_pool2d(x.unflatten(2, (2, 2)).movedim(3, 1), (2, 1), 1); v = x.contiguous(); v.add_(1)
v = x[:, 1:].to(x.dtype); v.add_(1)
v = x[:, 0].type_as(y); v.add_(1)
x = torch.eye(2)[(x.mT > 0).long()]; v = x.mT.mT.contiguous(); v.add_(1)
v = x[:, [0, 1]]; v.add_(1)
v = x[:, 1:].clone(); v.add_(1)
"""


@pytest.mark.filterwarnings("ignore:.*no packed rule for diagonal")
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("source", PROGRAMS.strip().splitlines())
def test_a_write_reaches_what_it_reaches_for_each_item_alone(source, mode):
    def fn(x, y):
        names = {"torch": torch, "F": F, "x": x, "y": y}
        exec(source, names)
        return names["x"] * 1, names["v"] * 1

    with mode():
        assert_matches_items(fn, randn([3, 5, 4], 4), randn([3, 5, 4], 4))


def test_every_way_of_reading_a_view_sees_a_later_write():
    for read in (gl.RaggedTensor.values, gl.RaggedTensor.padded, torch.Tensor.tolist, repr):
        x = gl.pack([torch.ones(2), torch.ones(3)])
        view = x[:, 1:]
        x.mul_(2)
        assert str(read(view)) == str(read(gl.pack([torch.ones(1) * 2, torch.ones(2) * 2])))


def test_a_view_of_a_leaf_is_not_changed_in_place():
    x = gl.pack(randn([3, 2], 4)).requires_grad_()
    before = x.detach().clone()
    with pytest.raises(RuntimeError, match="leaf"):
        x[:, 1:].add_(1)
    assert_close(x.values(), before.values())


def test_a_view_that_repeats_elements_is_not_written():
    with pytest.raises(ValueError, match="several elements are one"):
        gl.pack(randn([3, 4], 2)).unfold(1, 2, 1).add_(1)


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_following_the_order_in_memory_draws_no_random_numbers(rate):
    x, states = gl.pack(randn([3, 4], 2, 8)).transpose(1, 2), []
    for operand in (x, x.contiguous()):
        torch.manual_seed(1)
        F.scaled_dot_product_attention(operand, operand, operand, None, rate)
        F.dropout(operand, rate), F.rrelu(operand, training=True), torch.rand_like(operand)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


@pytest.mark.parametrize("index", [0, slice(1, None)])
def test_a_graph_that_saved_a_view_of_its_result_is_freed(index):
    layer, x = torch.nn.Linear(4, 4), gl.pack([torch.ones(3, 4), torch.ones(2, 4)])
    x[:, index] = layer(x[:, index]).sin()
    held = weakref.ref(x)
    del x
    assert held() is None
