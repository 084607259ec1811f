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


def test_accelerate_reads_the_parameter_in_place_and_leaves_training_to_torch():
    def launches():
        return sum(kernel.launches for kernel in jit.loaded_kernels() if kernel.name.startswith("dense_product"))

    model, x = gl.accelerate(nn.Sequential(nn.Linear(256, 128))), torch.randn(2, 5, 256)
    before = launches()
    assert torch.equal(model(x), F.linear(x, model[0].weight, model[0].bias)) and launches() == before
    with torch.no_grad():
        for _ in range(2):
            model[0].weight.data.mul_(2)
            assert_near(model(x), F.linear(x.double(), model[0].weight.double(), model[0].bias.double()))
        assert launches() == before + 2
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(x[..., 1:])
    assert "forward" not in vars(gl.restore(model)[0])
