"""The dense product and the epilogue that it shares with the sparse one, against torch in fp64."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import gapless as gl
from gapless import jit
from gapless.kernels import linear
from gapless.kernels.epilogue import Epilogue
from gapless.kernels.linear import Weights
from gapless.kernels.spmm import Pattern
from gapless.kernels.spmm.cpu import linear_launch

EPILOGUES = [Epilogue(), Epilogue("gelu"), Epilogue("silu", gate=True, residual=True, last="relu")]


def assert_near(found, expected):
    """Sums of hundreds of terms are rounded in fp32, and then once to the result's dtype."""
    rounding = 16 * torch.finfo(torch.float32).eps + torch.finfo(found.dtype).eps
    assert_close(found.double(), expected, rtol=0, atol=rounding * max(expected.abs().max(), 4))


def check_linear(tokens, inputs, outputs, is_packed, dtype=torch.float32, epilogue=EPILOGUES[0], has_bias=True):
    x, weight = torch.randn(tokens, inputs).to(dtype), (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    bias = torch.randn(outputs).to(dtype) if has_bias else None
    operands = [torch.randn(tokens, outputs).to(dtype) for _ in epilogue.operands]
    weights = Weights.packed(weight[None, :, None]) if is_packed else Weights.in_place(weight)
    sums = F.linear(x.double(), weight.double(), bias.double() if has_bias else None)
    assert_near(linear.multiply(x, weights, bias, epilogue, *operands), epilogue.apply(sums, *operands))
    if is_packed:
        assert torch.equal(weights.unpacked()[0, :, 0], weight)


@given(st.integers(1, 320), st.integers(1, 600), st.sampled_from([1, 61, 128, 190]), st.booleans(), st.booleans())
def test_any_sizes(tokens, inputs, outputs, is_packed, has_bias):
    check_linear(tokens, inputs, outputs, is_packed, has_bias=has_bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves(dtype):
    for tokens, inputs, is_packed in itertools.product((1, 55), (33, 530), (False, True)):
        check_linear(tokens, inputs, 128, is_packed, dtype)


def check_widened(tokens, inputs, outputs, is_packed, dtype):
    x, weight, bias = (
        torch.randn(tokens, inputs),
        (torch.randn(outputs, inputs) / inputs**0.5).to(dtype),
        torch.randn(outputs),
    )
    weights = Weights.packed(weight[None, :, None]) if is_packed else Weights.in_place(weight)
    assert_near(linear.multiply(x, weights.widened(), bias), F.linear(x.double(), weight.double(), bias.double()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weights_with_fp32_activations(dtype):
    for tokens, inputs, is_packed in itertools.product((1, 55), (33, 1100), (False, True)):
        check_widened(tokens, inputs, 120, is_packed, dtype)


@pytest.mark.parametrize("epilogue", EPILOGUES[1:], ids=str)
def test_an_epilogue_is_the_same_in_each_kernel(threads, epilogue):
    threads(3)
    weight = torch.randn(61, 70) * (torch.rand(61, 70) < 0.2)
    for tokens in (1, 7, 150):
        check_linear(tokens, 70, 61, True, epilogue=epilogue)
        check_linear(tokens, 70, 61, False, epilogue=epilogue)
        x, bias, out = torch.randn(tokens, 70), torch.randn(61), torch.empty(tokens, 61)
        operands = {name: torch.randn(tokens, 61) for name in epilogue.operands}
        launch = linear_launch(
            Pattern.of(weight), tokens, 70, x.dtype, epilogue, **{f"{n}_stride": 61 for n in operands}
        )
        launch(x, weight[weight != 0], bias, out, *operands.values())
        assert_near(out, epilogue.apply(F.linear(x.double(), weight.double(), bias.double()), *operands.values()))


def test_a_nan_stays_in_its_own_token():
    x, weight = torch.randn(20, 300), torch.randn(128, 300)
    x[7, 299] = torch.nan
    assert torch.equal(linear.linear(x, weight).isnan(), F.linear(x, weight).isnan())


def test_accelerate_reads_the_parameter_in_place():
    def launches():
        return sum(kernel.launches for kernel in jit.loaded_kernels() if kernel.name.startswith("dense_product"))

    model, x = gl.accelerate(nn.Sequential(nn.Linear(256, 128))), torch.randn(2, 5, 256)
    before = launches()
    with torch.no_grad():
        for _ in range(2):
            model[0].weight.data.mul_(2)
            assert_near(model(x), F.linear(x.double(), model[0].weight.double(), model[0].bias.double()))
        assert launches() == before + 2
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(x[..., 1:])
    assert "forward" not in vars(gl.restore(model)[0])


def check_general(rows, depth, columns, dtype, transposed=(False, False)):
    from gapless.kernels.linear.cpu import general

    a, b = (
        torch.randn(shape[::-1]).to(dtype).T if is_transposed else torch.randn(shape).to(dtype)
        for shape, is_transposed in zip(((rows, depth), (depth, columns)), transposed, strict=True)
    )
    bias, out = torch.randn(columns).to(dtype), torch.empty(rows, columns)
    general.launch(a, b, bias, out)
    assert_close(out.double(), a.double() @ b.double() + bias.double(), rtol=0, atol=1e-5 * depth**0.5)


@given(*[st.sampled_from([1, 7, 150, 257, 600])] * 3, st.tuples(st.booleans(), st.booleans()), st.booleans())
def test_products_with_any_strides(rows, depth, columns, transposed, is_half):
    check_general(rows, depth, columns, torch.bfloat16 if is_half else torch.float32, transposed)


@pytest.mark.parametrize("tokens", [3, 50])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), ("autocast", 2e-2)])
def test_gradients_of_both_orders(tokens, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(linear, "_is_faster", lambda *_: True)
    monkeypatch.setattr(linear, "_route", linear._route.__wrapped__)
    inputs = [torch.randn(2, tokens, 200), torch.randn(170, 200) / 14, torch.randn(170)]
    inputs = [x.to(torch.float32 if dtype == "autocast" else dtype).requires_grad_() for x in inputs]
    exact, seed = [x.detach().double().requires_grad_() for x in inputs], torch.randn(2, 1, 170).expand(2, tokens, 170)

    def derivatives(y, leaves):
        first = torch.autograd.grad(y, leaves, seed.to(y.dtype), retain_graph=True)
        (rows,) = torch.autograd.grad(y, leaves[0], seed.to(y.dtype)[None], is_grads_batched=True, retain_graph=True)
        (again,) = torch.autograd.grad(y.square().sum(), leaves[0], create_graph=True)
        return y, *first, rows, *torch.autograd.grad(again.square().sum(), leaves)

    with torch.autocast("cpu", enabled=dtype == "autocast"):
        y = linear.linear(*inputs)
    assert type(y.grad_fn).__name__ == "_LinearBackward"
    for found, expected in zip(derivatives(y, inputs), derivatives(F.linear(*exact), exact), strict=True):
        assert (found.double() - expected).norm() < tolerance * expected.norm()


def test_a_frozen_weight_keeps_no_input_and_the_result_may_be_written_to(monkeypatch):
    monkeypatch.setattr(linear, "_is_faster", lambda *_: True)
    monkeypatch.setattr(linear, "_route", linear._route.__wrapped__)
    x, weight = torch.randn(2, 60, 200, requires_grad=True), torch.randn(170, 200)
    hidden = x * 1
    y = linear.linear(hidden, weight)
    hidden.zero_()
    y.mul_(2).sum().backward()
    assert_close(x.grad, 2 * weight.sum(0).expand_as(x), rtol=1e-4, atol=1e-4)
