import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from benchmarks import spills
from gapless import jit
from gapless.kernels import spmm
from gapless.kernels.epilogue import Epilogue
from gapless.kernels.spmm import Pattern, Window, cost, cpu, operators
from gapless.kernels.spmm.cpu import sparse_product, sparse_sampled, walk
from gapless.kernels.spmm.plan import plan_of
from tests.backends import on_every_backend
from tests.pruned import random_mask

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def multiply(x, values, pattern, bias=None, activation=None):
    shape = [*x.shape[:-1], pattern.rows]
    return operators.product(x, values, bias, pattern.code, [], shape, False, False, activation)


def assert_near(found, expected, dtype):
    """To the rounding of the dtype, measured against the largest entry."""
    largest = expected.abs().max().item() if expected.numel() else 0
    assert found.dtype == dtype
    assert_close(found.double(), expected, rtol=0, atol=TOLERANCES[dtype] * largest)


def check_product(mask, tokens, dtype=torch.float32):
    pattern = Pattern.of(mask)
    leaves = [
        torch.randn(size).to(dtype).requires_grad_() for size in ((tokens, mask.size(1)), pattern.count, len(mask))
    ]
    x, values, bias = exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    out, expected = (
        multiply(*leaves[:2], pattern, leaves[2]),
        F.linear(x, (mask * 0.0).double().masked_scatter(mask, values), bias),
    )
    grad = torch.randn(out.shape).to(dtype)
    found = (out, *torch.autograd.grad(out, leaves, grad))
    for ours, theirs in zip(found, (expected, *torch.autograd.grad(expected, exact, grad.double())), strict=True):
        assert_near(ours, theirs, dtype)


@on_every_backend
@given(st.integers(0, 300), st.integers(0, 600), st.integers(0, 140), st.sampled_from([0, 0.02, 0.3, 1]))
def test_any_sizes_match_dense(rows, columns, tokens, density):
    check_product(random_mask((rows, columns), density), tokens)


@on_every_backend
@pytest.mark.parametrize("block", [(1, 4), (2, 2), (3, 5), (16, 1), (32, 32)], ids=str)
def test_blocks_are_detected_and_match_dense(block):
    mask = random_mask((333, 400), 0.3, block)
    assert Pattern.of(mask).block == block
    for tokens in (1, 7, 100):
        check_product(mask, tokens)


@on_every_backend
def test_a_stray_zero_leaves_the_other_blocks_grouped():
    mask = random_mask((256, 256), 0.2, (4, 1))
    mask[0, mask[0].nonzero()[0]] = False
    assert plan_of(Pattern.of(mask)).heights == (4, 1)
    check_product(mask, 70)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_dtypes(backend, dtype):
    for tokens in (1, 3, 77):
        check_product(random_mask((70, 290), 0.2), tokens, dtype)


@pytest.mark.parametrize("count", [1, 3, 7])
def test_uneven_rows_on_any_threads_give_the_same_bits(threads, count):
    mask = torch.rand(2500, 300) < torch.rand(2500, 1) ** 8
    pattern, x = Pattern.of(mask), torch.randn(130, 300)
    values = torch.randn(pattern.count)
    expected = multiply(x, values, pattern)
    threads(count)
    assert torch.equal(multiply(x, values, pattern), expected)
    check_product(mask, 130)
    check_product(mask.T.contiguous(), 130)


@pytest.mark.parametrize("tokens", [1, 16, 128, 384, 5000])
def test_64_threads_get_nearly_equal_numbers_of_tasks(monkeypatch, tokens):
    pattern, tasks = Pattern.of(random_mask((3072, 768), 0.02)), []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr("gapless.jit.threads.run", lambda _, block, team: tasks.append(block[jit.builder.TASK_COUNT]))
    x, grad = torch.empty(tokens, 768), torch.empty(tokens, 3072)
    multiply(x, torch.empty(pattern.count), pattern)
    cpu.sampled(grad, x, pattern, None)
    assert len(tasks) == 2 and all(count / jit.round_up(count, 64) > 0.85 for count in tasks)


def test_rows_are_shared_out_by_their_nonzeros():
    mask = torch.rand(1024, 512) < torch.linspace(0.5, 0, 1024)[:, None]
    plan = plan_of(Pattern.of(mask))
    first, middle, last = plan.bands[plan.parts(1024, 2)]
    assert (first, last) == (0, 1024) and abs(mask[:middle].sum() / mask.sum() - 0.5) < 0.07


@on_every_backend
def test_more_columns_than_16_bits_count():
    mask = random_mask((5, 70_000), 0.001)
    mask[:, -1] = True
    for tokens in (1, 2):
        check_product(mask, tokens)


@on_every_backend
@pytest.mark.parametrize("activation", [name for name in spmm.ACTIVATIONS if name])
def test_fused_activations(activation):
    special = torch.tensor([0.0, 1e-30, 40, -40, 1e30, -1e30, torch.nan])
    x, identity = torch.cat([torch.linspace(-9, 9, 2000), special]), Pattern.of(torch.eye(2007))
    expected = spmm.ACTIVATIONS[activation](x.double()).float()
    for tokens in (1, 40):
        found = multiply(x.expand(tokens, -1), torch.ones(2007), identity, None, activation)
        assert_close(found, expected.expand(tokens, -1), rtol=5e-7, atol=3e-7, equal_nan=True)


@on_every_backend
@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_a_skipped_zero_times_infinity_is_zero(tokens):
    mask = random_mask((40, 50), 0.2)
    mask[:, 0], mask[0, 0] = False, True
    x, pattern = torch.randn(tokens, 50), Pattern.of(mask)
    x[-1, 0] = torch.inf
    out = multiply(x, torch.ones(pattern.count), pattern)
    assert out[-1, 0] == torch.inf and out.isfinite().sum() == out.numel() - 1


@on_every_backend
@pytest.mark.parametrize("window", [None, Window((2, 3), (2, 1), (1, 1), (1, 2), 2)], ids=["linear", "convolution"])
def test_second_derivatives_and_registration(window):
    pattern = Pattern.of(random_mask((4, 12), 0.4))
    shapes = ((2, 4, 4, 5), [2, 4, 3, 3]) if window else ((3, 12), [3, 4])
    leaves = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in (shapes[0], pattern.count, 4)]
    rest = (pattern.code, window.numbers() if window else [], shapes[1], False, False, None)
    assert torch.autograd.gradgradcheck(lambda *x: operators.product(*x, *rest), leaves, fast_mode=True)
    torch.library.opcheck(
        torch.ops.gapless.sparse_product, (*leaves, *rest), test_utils=("test_schema", "test_faketensor")
    )


def test_operators_check_what_they_are_given():
    pattern = Pattern.of(torch.eye(4))
    x, values, op = torch.randn(3, 4), torch.ones(4), torch.ops.gapless.sparse_product

    def call(x=x, values=values, bias=None, code=pattern.code, window=(), shape=(3, 4)):
        return op(x, values, bias, code, window, shape, False, False, None)

    assert torch.equal(call(code=pattern.code.clone()), x)
    wild = pattern.code.clone()
    wild[36] = 200
    for message, change in [
        ("column index 200", {"code": wild}),
        ("damaged", {"code": pattern.code[:-2].clone()}),
        ("values to have shape", {"values": torch.ones(3)}),
        ("bias to have shape", {"bias": torch.ones(3)}),
        ("can't map", {"shape": (4, 4)}),
        ("can't map", {"x": torch.randn(3, 5)}),
        ("can't map", {"x": torch.randn(1, 4, 2, 2), "shape": (1, 4, 2, 2), "window": (1, 1, 0, 1, 0, 0, 1, 1, 1)}),
    ]:
        with pytest.raises(ValueError, match=message):
            call(**change)


def test_token_counts_compile_a_bounded_number_of_kernels():
    pattern = Pattern.of(random_mask((50, 60), 0.2))
    values = torch.randn(pattern.count)
    for tokens in range(1, 70):
        multiply(torch.randn(tokens, 60), values, pattern)
    before = len(jit.loaded_kernels())
    for tokens in range(70, 400, 3):
        multiply(torch.randn(tokens, 60), values, pattern)
    assert len(jit.loaded_kernels()) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", spills.TARGETS)
@pytest.mark.long
def test_compiles_for_every_target_with_no_spill_in_its_products(name):
    common, machine = (torch.float32, torch.uint16, (4, 1), walk.Access("windows", (3, 3))), spills.TARGETS[name]
    forward = sparse_product.assembly(*common, walk.Access("rows"), Epilogue("gelu"), target=machine)
    backward = sparse_sampled.assembly(*common, walk.Access("planes"), target=machine)
    loops = [loop for loop in spills.inner_loops(forward + backward) if loop.routine in ("_multiply", "_sample")]
    assert len(loops) > 8 and not any(loop.spills for loop in loops)


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("shape", [(1, 2), (50, 129), (50, 1900), (2500, 70)], ids=str)
def test_a_matrix_with_its_zeros_times_many_tokens(threads, count, shape):
    threads(count)
    weight, bias = torch.randn(shape), torch.randn(shape[0])
    weight[0, 0] = 0
    for tokens in (49, 65, 200):
        x = torch.randn(tokens, shape[1] + 3)[:, 3:]
        found = cpu.linear(x, weight.flatten(), bias, Pattern.of(weight), Epilogue("relu"))
        assert_near(found, F.linear(x.double(), weight.double(), bias.double()).relu(), torch.float32)


@pytest.mark.parametrize(("density", "is_dense"), [(0.8, True), (0.4, False)])
def test_a_slow_blas_does_not_send_a_mostly_dense_matrix_to_the_sparse_kernel(monkeypatch, density, is_dense):
    pattern = Pattern.of(random_mask((768, 768), density))
    monkeypatch.setattr(cost, "has_slow_blas", lambda: True)
    assert cost.prefers_own_dense(pattern, 2048) == is_dense
    monkeypatch.setattr(cost, "has_slow_blas", lambda: False)
    assert cost.prefers_own_dense(pattern, cost.FEW_FOR_BLAS) and not cost.prefers_own_dense(pattern, 65)


def test_spills_are_counted_in_loops_of_several_blocks():
    assembly = """f:
.LBB0_1:
        vmovups %ymm3, 64(%rsp)
.LBB0_2:
        vfmadd231ps %ymm0, %ymm1, %ymm2
        je .LBB0_3
        vmovups 32(%rsp), %ymm0
.LBB0_3:
        vfmadd231ps %ymm0, %ymm1, %ymm2
        jne .LBB0_2
        jne .LBB0_1
        retq
.Lfunc_end0:
"""
    assert list(spills.inner_loops(assembly)) == [spills.Loop("f", fmas=2, spills=1)]
