"""The products that use the CPU's bf16 instructions, against fp64."""

import pytest
import torch

from gapless.jit import amx, current_target
from gapless.jit.target import describe
from gapless.kernels.attention import attention, reference
from gapless.kernels.attention.cpu import attention_forward
from gapless.kernels.attention.plan import Variant
from gapless.kernels.dropout import new_seed
from gapless.kernels.epilogue import Epilogue
from gapless.kernels.spmm import Pattern
from gapless.kernels.spmm.cpu import sparse_product, walk
from tests import matrix_unit
from tests.kernels.test_attention import by_torch, operands
from tests.kernels.test_spmm import assert_near, check_product, multiply
from tests.oracle import offsets_of
from tests.pruned import random_mask


def assert_same(ours, exact, inputs):
    """Values and gradients, each to bf16's rounding of its largest entry."""
    seed = torch.randn_like(ours)
    found = ([y, *torch.autograd.grad(y, inputs, seed.to(y.dtype))] for y in (ours, exact))
    for a, b in zip(*found, strict=True):
        assert_near(a.bfloat16(), b.double(), torch.bfloat16)


@pytest.fixture(params=["this CPU", "emulated AMX"])
def issued(request, monkeypatch, threads):
    """The matrix unit's instructions that were written, or None where it is not emulated."""
    if not current_target().multiplies_pairs:
        pytest.skip("it needs AVX-512 BF16")
    if request.param == "emulated AMX":
        threads(1)
        return matrix_unit.emulate(monkeypatch)


def test_attention_with_odd_sizes_windows_dropout_and_bias(issued):
    queries, keys = [1, 0, 150, 33, 64], [2, 5, 231, 97, 0]
    offsets, bias = (offsets_of(queries), offsets_of(keys)), torch.randn(1, 4, 150, 231).requires_grad_()
    inputs = operands(queries, keys, dim=37, value_dim=81, dtype=torch.bfloat16)
    for before, after, p in ((999, 999, 0.2), (37, 0, 0.1), (4, 61, 1e-9)):
        state, seed = torch.get_rng_state(), new_seed()
        torch.set_rng_state(state)
        ours = attention(*inputs, *offsets, scale=0.11, window=(before, after), dropout=p, bias=bias)
        exact = reference.attention(*(x.double() for x in inputs), *offsets, bias, seed, 0.11, before, after, p)
        assert_same(ours, exact, [*inputs, bias])
    assert issued is None or {"tilezero", "tdpbf16ps"} <= issued


@pytest.mark.long
def test_attention_past_the_resident_rows(issued):
    inputs = operands([2100], [2100], heads=1, key_heads=1, dim=64, value_dim=64, dtype=torch.bfloat16)
    ours = attention(*inputs, *[offsets_of([2100])] * 2, window=(701, 0))
    assert_same(ours, by_torch(*inputs, [2100], [2100], (701, 0)), inputs)


@pytest.mark.parametrize("block", [(1, 2), (4, 1), (16, 16), (32, 32)], ids=str)
def test_blocks_match_dense(issued, block):
    if issued is not None and block[0] < 16:
        pytest.skip("the matrix unit takes larger blocks")
    mask = random_mask((160, 928), 0.3, block)
    for tokens in (2, 17, 130):
        check_product(mask, tokens, torch.bfloat16)
    assert issued is None or "tdpbf16ps" in issued


def test_pairs_need_no_alignment_and_keep_a_skipped_infinity_out():
    mask = random_mask((40, 64), 0.3, (2, 2))
    mask[:, :2] = False
    pattern = Pattern.of(mask)
    values = torch.randn(pattern.count + 1).bfloat16()[1:]
    for stride in (66, 67):
        x = torch.randn(70, stride).bfloat16()[:, 1:65]
        expected = x.double() @ (mask * 0.0).double().masked_scatter(mask, values.double()).T
        x[:, :2] = torch.inf
        assert_near(multiply(x, values, pattern), expected, torch.bfloat16)


@pytest.mark.slow
def test_the_matrix_unit_kernels_compile():
    machine, pairs = matrix_unit.with_amx(describe("avx512", "x86_64-linux-gnu")), walk.Access("pairs")
    for code in (
        attention_forward.assembly(Variant(torch.bfloat16, 64, 64, None, False), target=machine),
        sparse_product.assembly(
            torch.bfloat16, torch.uint16, (16,), pairs, walk.Access("rows"), Epilogue(), 16, target=machine
        ),
    ):
        assert all(name in code for name in ("ldtilecfg", "tdpbf16ps\t%tmm5, %tmm4, %tmm0", "tilerelease"))


def test_a_matrix_unit_that_is_wrong_is_not_used(monkeypatch):
    if not current_target().multiplies_pairs:
        pytest.skip("it needs AVX-512 BF16")
    matrix_unit.emulate(monkeypatch)
    monkeypatch.setattr(amx, "_issue", lambda *_: None)
    with pytest.warns(UserWarning, match="wrong product"):
        assert not amx.is_usable(current_target())
