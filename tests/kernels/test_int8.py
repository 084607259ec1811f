"""The int8 products, against exact arithmetic on the same rounded numbers, and against the fp64 product."""

import dataclasses
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gapless.jit.target import current_target, describe
from gapless.kernels import int8
from gapless.kernels.epilogue import Epilogue
from gapless.kernels.int8 import Int8Weights, cpu, reference
from gapless.kernels.int8.weights import Format
from gapless.kernels.quantised import BLOCK, Quantised, rotated


def weight_of(outputs, inputs, density):
    return torch.randn(outputs, inputs) * (torch.rand(outputs, inputs) < density) * torch.rand(outputs, 1) / inputs**0.5


def distance(found, expected):
    return float((found.double() - expected).norm() / expected.double().norm().clamp(min=1e-30))


def check_int8(tokens, inputs, outputs, density, dtype=torch.float32):
    weight, x, bias = weight_of(outputs, inputs, density), torch.randn(tokens, inputs).to(dtype), torch.randn(outputs)
    numbers, bias = Quantised.of(weight), (bias / 10).to(dtype)
    found = int8.multiply(x, Int8Weights.packed(numbers, dtype), bias)
    assert found.shape == (tokens, outputs) and found.dtype == dtype and not numbers.can_overflow()
    assert distance(found, F.linear(x.double(), weight.double(), bias.double())) < 0.04
    if dtype == torch.float32 and (inputs % BLOCK == 0 or numbers.pattern):
        assert distance(found, reference.multiply(x, numbers, bias)) < 1e-3  # a tie may round the other way


@given(st.integers(0, 200), st.sampled_from([33, 192]), st.integers(30, 150), st.sampled_from([0.02, 0.3, 1]))
def test_products(tokens, inputs, outputs, density):
    check_int8(tokens, inputs, outputs, density)


@pytest.mark.parametrize("density", [0.2, 1])
def test_halves_and_many_threads(density, threads):
    threads(5)
    check_int8(70, 700, 100, density, torch.bfloat16)


@pytest.mark.parametrize("density", [0.25, 1])
def test_the_largest_weights_and_inputs_never_saturate(density):
    signs = torch.tensor([1.0, -1.0]).repeat(16)[:, None]
    weight, x = signs * (torch.arange(192) % round(1 / density) == 0), torch.ones(3, 192)
    x[:, -1] = -1  # every other input is then the largest byte
    if density == 1:
        weight, x = rotated(weight + torch.rand(32, 192) / 1000), rotated(x) / BLOCK
    numbers = Quantised.of(weight)
    assert (numbers.pattern is None) == (density == 1)
    assert_close(int8.multiply(x, Int8Weights.packed(numbers, x.dtype), None), x @ numbers.matrix().T)


@pytest.mark.parametrize("density", [0.2, 1])
def test_each_token_is_rounded_alone(density):
    weight, x = weight_of(40, 192, density), torch.randn(7, 192)
    x[1], x[2], x[3, 5], x[4, 190], x[5] = 0, 1e12 * x[2], torch.nan, torch.inf, 1e-12 * x[5]
    found = int8.multiply(x, Int8Weights.packed(Quantised.of(weight), x.dtype), None)
    assert found[3:5].isnan().all() and found[1].abs().max() < 1e-25
    for row in (0, 2, 5, 6):
        assert distance(found[row], weight.double() @ x[row].double()) < 0.04


def test_a_rotation_tames_an_outlier():
    weight, x = weight_of(64, 192, 1), torch.randn(50, 192)
    weight[:, 7], x[:, 7] = 0, 60
    assert distance(int8.multiply(x, Int8Weights.packed(Quantised.of(weight), x.dtype), None), x @ weight.T) < 0.08
    assert distance(reference.rounded(x, False) @ weight.T, x @ weight.T) > 0.06


@pytest.mark.parametrize("density", [0.2, 1])
def test_packing_keeps_the_numbers(density):
    numbers = Quantised.of(weight_of(45, 70, density))
    assert_close(Int8Weights.packed(numbers, torch.float32).quantised()[:2], numbers[:2], rtol=0, atol=0)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    "name, triple, feature, instruction",
    [
        ("avx2", "x86_64-linux-gnu", "avxvnni", "vpdpbusd"),
        ("avx512", "x86_64-linux-gnu", "avx512vnni", "vpdpbusd"),
        ("avx512", "x86_64-linux-gnu", "avx512f", "vpmaddubsw"),
        ("neon", "aarch64-linux-gnu", "dotprod", "sdot"),
    ],
)
@pytest.mark.slow
@pytest.mark.long
def test_other_cpus_get_their_instruction(name, triple, feature, instruction, is_sparse):
    target = describe(name, triple)
    target = dataclasses.replace(target, features=(*target.features, feature))
    format = Format(torch.float32, 128, target.registers * target.vector_bytes // 32, is_sparse)
    assert instruction in cpu.int8_product.assembly(format, Epilogue(), target=target)


def test_this_cpu_gets_its_dot_product():
    target = current_target()
    names = {"avx512": ("avx512_vnni", "avx512vnni"), "avx2": ("avx_vnni", "avxvnni"), "neon": ("dot", "dotprod")}
    if target.name not in names:
        pytest.skip("the generic target has none")
    of_torch, of_llvm = names[target.name]
    assert (of_llvm in target.features) == torch.cpu.get_capabilities()[of_torch]


@pytest.mark.long
@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_the_layouts_of_other_vector_widths(vector_bytes, monkeypatch):
    """In plain code, which any CPU runs."""
    target = dataclasses.replace(describe("generic"), vector_bytes=vector_bytes, registers=32)
    for module in ("gapless.jit", "gapless.jit.kernel", cpu.__name__):
        monkeypatch.setattr(sys.modules[module], "current_target", lambda: target)
    monkeypatch.setattr(sys.modules["gapless.jit.kernel"], "_kernels", {})
    for density in (0.2, 1):
        for tokens in (1, 150):
            check_int8(tokens, 192, 150, density)
