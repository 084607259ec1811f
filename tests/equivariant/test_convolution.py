import copy
import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gapless import equivariant as eq
from gapless.kernels.contraction import contract, cpu
from gapless.measure import peak_bytes
from tests.backends import on_every_backend
from tests.products import (
    assert_near,
    assert_same_function,
    derivatives,
    e3nn_convolution,
    o3,
    quick_e3nn,
    random_inputs,
    to_ir_mul,
)


def channelwise(x="16x0e+19x1o", y="0e+1o", keep="0e+1o+2e", shared=False, layout="mul_ir"):
    options = {"shared_weights": shared, "internal_weights": False}
    ours = eq.ChannelwiseTensorProduct(x, y, keep, layout=layout, **options)
    with quick_e3nn():
        return ours, o3.TensorProduct(x, y, str(ours.irreps_out), [path[:5] for path in ours.instructions], **options)


def graph(tp, nodes, edges):
    x, *rest = random_inputs(tp, edges)
    return [torch.randn(nodes, x.size(1), dtype=x.dtype), *rest], *torch.randint(max(nodes, 1), (2, edges))


def fused(tp, senders, receivers):
    return lambda x, y, weight=None: eq.Convolution(tp)(x, y, weight, senders, receivers)


@given(st.integers(1, 30), st.integers(1, 200), st.sampled_from([torch.int32, torch.int64]))
def test_any_graph_matches_e3nn_to_second_order(backend, nodes, edges, index):
    edges = min(edges, 2 * nodes) if backend == "interpreted" else edges  # there, a node's every edge takes 50 ms
    ours, theirs = PAIR
    inputs, senders, receivers = graph(ours, nodes, edges)
    conv = fused(ours, senders.to(index), receivers.to(index))
    assert_same_function(conv, e3nn_convolution(theirs, senders, receivers), inputs, order=2)


PAIR = channelwise()


@pytest.mark.parametrize("count, copies", [(1, 0), (3, 0), (3, 99)], ids=["alone", "two passes", "copies"])
def test_threads_repeat_bit_for_bit(threads, monkeypatch, count, copies):
    threads(count)
    monkeypatch.setattr(cpu, "_COPIES", copies)
    inputs, *edges = graph(PAIR[0], 40, 900)
    conv = fused(PAIR[0], *edges)
    assert_close(derivatives(conv, inputs, 2), derivatives(conv, inputs, 2), rtol=0, atol=0)
    assert_same_function(conv, e3nn_convolution(PAIR[1], *edges), inputs, order=2)


@on_every_backend
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("name", ["FullyConnectedTensorProduct", "channelwise"])
def test_other_weights_and_modes(name, shared):
    with quick_e3nn():
        theirs = channelwise(y="2x0e+1o", shared=shared)[1]
        if name != "channelwise":
            theirs = getattr(o3, name)("16x0e+3x1o", "3x0e+1o", "5x0e+16x1o", shared_weights=shared)
    inputs, *edges = graph(theirs, 9, 70)
    assert_same_function(fused(theirs, *edges), e3nn_convolution(theirs, *edges), inputs)


@pytest.mark.parametrize(
    "x, y, keep, shared",
    [
        ("1x0e+2x1o", "0e+1o", "0e+1o", False),
        ("203x2e", "2e", "2e+4e", False),  # several passes over the channels, the last with a part of a vector
        ("64x1o+7x3o", "1o", "2e", True),
    ],
)
def test_any_count_of_channels(threads, monkeypatch, x, y, keep, shared):
    ours, theirs = channelwise(x, y, keep, shared)
    inputs, *edges = graph(ours, 4, 70)
    threads(3)
    monkeypatch.setattr(cpu, "_MOVED", 99)
    for copies in (0, 99):
        monkeypatch.setattr(cpu, "_COPIES", copies)
        assert_same_function(fused(ours, *edges), e3nn_convolution(theirs, *edges), inputs, order=2)


def test_channels_with_no_weights_and_parts_of_x_that_no_path_reads(monkeypatch):
    monkeypatch.setattr(cpu, "_MOVED", 99)
    with quick_e3nn():
        theirs = o3.TensorProduct("5x0e+9x1o+4x2e", "1o", "9x1e+3x0e+9x0e", [(1, 0, n, "uvu", False) for n in (0, 2)])
    inputs, *edges = graph(theirs, 5, 60)
    assert_same_function(fused(theirs, *edges), e3nn_convolution(theirs, *edges), inputs, order=2)


@on_every_backend
def test_no_weights():
    with quick_e3nn():
        theirs = o3.FullTensorProduct("2x1o", "3x1o")
    inputs, *edges = graph(theirs, 5, 20)
    assert_same_function(fused(theirs, *edges), e3nn_convolution(theirs, *edges), inputs)


@on_every_backend
def test_the_other_layout():
    ours, theirs = channelwise("16x0e+16x1o+3x1e", layout="ir_mul")
    inputs, *edges = graph(ours, 12, 40)

    def run(x, y, weight):
        return to_ir_mul(ours.irreps_out, fused(ours, *edges)(to_ir_mul(ours.irreps_in1, x), y, weight), back=True)

    assert_same_function(run, e3nn_convolution(theirs, *edges), inputs, order=2)


@on_every_backend
@pytest.mark.parametrize("nodes", [0, 4])
def test_no_edges(nodes):
    inputs, *edges = graph(PAIR[0], nodes, 0)
    out, *grads = derivatives(fused(PAIR[0], *edges), inputs, 1)
    assert_close([out, *grads], [out.new_zeros(nodes, PAIR[0].irreps_out.dim), *map(torch.zeros_like, inputs)])


def test_nothing_is_stored_for_each_edge():
    tp = eq.ChannelwiseTensorProduct("16x2e", "2e", shared_weights=False)
    inputs, *edges = graph(tp, 20, 4000)
    leaves = [x.requires_grad_() for x in inputs]
    peak, _ = peak_bytes(lambda: torch.autograd.grad(fused(tp, *edges)(*leaves).sum(), leaves))
    assert peak < 1.2 * sum(x.nbytes for x in leaves) < 4000 * tp.irreps_out.dim * 8 / 3


def test_copies_transforms_and_strided_edges():
    inputs, *edges = graph(PAIR[0], 6, 20)
    conv, expected = eq.Convolution(PAIR[0]), e3nn_convolution(PAIR[1], *edges)(*inputs)
    for twin in (copy.deepcopy(conv), pickle.loads(pickle.dumps(conv))):
        assert_near(twin(*inputs, *torch.stack(edges, 1).T), expected)
    assert_near(torch.func.jvp(lambda x: conv(x, *inputs[1:], *edges), (inputs[0],), (inputs[0],))[1], expected)


@pytest.mark.slow
def test_one_compiled_graph_serves_all_sizes():
    conv = eq.Convolution(PAIR[0])
    compiled = torch.compile(conv, fullgraph=True, dynamic=True)
    for n, sizes in enumerate([(5, 12), (7, 33)]):
        inputs, *edges = graph(PAIR[0], *sizes)
        leaves, edges = [x.requires_grad_() for x in inputs], [index.clone() for index in edges]
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            assert_close(*(torch.autograd.grad(f(*leaves, *edges).square().sum(), leaves) for f in (compiled, conv)))


@on_every_backend
def test_bad_operands():
    (x, y, w), s, r = graph(PAIR[0], 4, 6)
    for inputs, error, message in [
        ((x, y, w, s.index_fill(0, torch.tensor(2), 4), r), IndexError, r"senders\[2\] is 4, but x has 4 rows"),
        ((x, y, w, s, r - 9), IndexError, r"receivers\[0\] is -"),
        ((x, y, w, s, r[1:]), ValueError, r"\(6,\) and \(5,\)"),
        ((x, y, w, s.double(), r), TypeError, "senders must be int32 or int64"),
        ((x, y, w, s.tolist(), r), ValueError, "senders must be a tensor"),
        ((x, y[1:], w, s, r), ValueError, "y needs a row for each of the 6 edges"),
        ((x, y, w[1:], s, r), ValueError, "weight needs a row"),
        ((x[None], y, w, s, r), ValueError, r"x must have shape \(nodes"),
        ((x.float(), y, w, s, r), TypeError, "x is torch.float32"),
    ]:
        with pytest.raises(error, match=message):
            eq.Convolution(PAIR[0])(*inputs)


def test_the_operator_refuses_a_description_that_leaves_its_operands():
    text, inputs = PAIR[0]._compiled_main_left_right._text, random_inputs(PAIR[0], 2)
    moved = json.loads(text)
    moved[3][0][0][0][0][0] = 10**6  # the first block's offset
    for wrong in (json.dumps(moved), text[:-9], text.replace("[1,", "[2,", 1)):
        with pytest.raises(ValueError, match="not the text of a contraction"):
            contract(wrong, inputs)
    with pytest.raises(ValueError, match="operand 1 must have shape"):
        torch.ops.gapless.contract(text, None, None, [inputs[0], inputs[1][:1], inputs[2]])


@pytest.mark.parametrize("layout", ["mul_ir", "ir_mul"])
def test_a_node_with_very_many_edges_keeps_its_digits(layout):
    paths, edges = [(0, 0, 0, "uvu", False)], 10_001
    tp = eq.TensorProduct("16x1o", "32x0e", "16x1o + 3x0e", paths, layout=layout)
    x, y, ends = torch.rand(3, 48), torch.full((edges, 32), 0.1), torch.ones(edges, dtype=torch.int64)
    ends[0] = 2
    one = tp(x, y[:3]).double()
    expected = torch.stack([0 * one[0], (edges - 1) * one[1], one[2]]).float()
    torch.testing.assert_close(eq.Convolution(tp)(x, y, None, ends, ends), expected, rtol=1e-5, atol=0)
