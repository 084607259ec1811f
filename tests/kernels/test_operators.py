"""Segment, dropout and matmul kernels against their references, and every operator's registration."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import gapless as gl
from gapless.kernels import dropout, matmul, segment
from gapless.kernels.dropout import reference as dropout_reference
from gapless.kernels.memory import LARGE_BYTES, new_result
from tests.backends import on_every_backend
from tests.oracle import offsets_of

SIZES = st.lists(st.sampled_from([0, 1, 3, 8, 17, 300]), min_size=0, max_size=5)
SEGMENT_OPS = {
    **{how: lambda module, x, o, how=how: module.reduce(x, o, how) for how in ("sum", "mean", "max", "min")},
    "softmax": lambda module, x, o: module.softmax(x, o),
    "cumsum": lambda module, x, o: module.cumsum(x, o, False),
}


@pytest.mark.parametrize("name", SEGMENT_OPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@settings(max_examples=15)
@given(SIZES, st.sampled_from([1, 3, 8, 77, 200]))
def test_segment_ops_match_each_segment_alone(backend, name, dtype, sizes, channels):
    x = (torch.randn(channels, sum(sizes)).T * 4).round().div(4).to(dtype).requires_grad_()  # many ties
    ours = SEGMENT_OPS[name](segment, x, offsets_of(sizes))
    exact = SEGMENT_OPS[name](segment.reference, x.double(), offsets_of(sizes))
    seed = (torch.randn_like(ours) * 64).round() / 64  # so that a running sum is exact, in any order
    tolerances = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 4 * torch.finfo(dtype).eps, "equal_nan": True}
    assert_close(ours, exact.to(dtype), **tolerances)
    assert_close(
        *(torch.autograd.grad(y, x, seed.to(y.dtype)) for y in (ours, exact)),
        **tolerances | {"atol": 64 * torch.finfo(dtype).eps if dtype == torch.float64 else tolerances["atol"]},
    )


@on_every_backend
@pytest.mark.parametrize("name", SEGMENT_OPS)
@pytest.mark.parametrize("channels", [1, 5])
def test_nan_and_inf_stay_in_their_segment(name, channels):
    x, offsets = torch.randn(40, channels), offsets_of([9, 11, 10, 10])
    x[12], x[25], x[30:] = torch.nan, torch.inf, -torch.inf
    assert_close(*(SEGMENT_OPS[name](module, x, offsets) for module in (segment, segment.reference)), equal_nan=True)


@on_every_backend
@pytest.mark.parametrize("name", SEGMENT_OPS)
def test_segment_ops_have_second_derivatives(name):
    x = torch.randn(6, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: SEGMENT_OPS[name](segment, x, offsets_of([4, 2])).square(), x)


@on_every_backend
def test_a_long_sum_stays_accurate():
    x = torch.full((1_000_000, 2), 0.1)
    assert_close(segment.reduce(x, offsets_of([len(x)]), "sum")[0], x.double().sum(0).float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [0, 5, 1024, 70001])
def test_dropout_matches_its_reference_on_any_number_of_threads(threads, dtype, size):
    x = torch.randn(size).to(dtype)
    for count in (1, 3):
        threads(count)
        torch.manual_seed(1)
        ours = dropout.dropout(x, 0.3)
        torch.manual_seed(1)
        seed = dropout.new_seed()
        assert_close(ours, dropout_reference.dropout(x, seed, 0.3))


def test_dropout_masks_are_uniform_and_uncorrelated():
    masks = torch.stack([dropout.dropout(torch.ones(512, 1024), 0.5) - 1 for _ in range(2)])
    assert masks.mean().abs() < 4 / 1024
    assert 0.85 < masks.mean(2).var() * 1024 < 1.15 and 0.85 < masks.mean(1).var() * 512 < 1.15
    rectangles = masks * masks.roll(1, 1) * masks.roll(1, 2) * masks.roll((1, 1), (1, 2))
    for products in (masks[0] * masks[1], masks * masks.roll(1, 1), masks * masks.roll(1, 2), rectangles):
        assert products.mean().abs() < 4 / products.numel() ** 0.5
    between_rows = (masks[0] @ masks[0].T / 32).fill_diagonal_(0)
    assert 0.95 < between_rows.std() < 1.05 and between_rows.abs().max() < 6


def matmul_case(ragged, flips, dtype=torch.float64, heads=2):
    sizes = [[3, 0, 110, 1], [101, 4, 2, 0], [5, 2, 99, 7]]
    lengths = [torch.tensor(each) if is_ragged else each[0] for each, is_ragged in zip(sizes, ragged, strict=True)]

    def shape(*sides):
        counts = torch.ones(4, dtype=torch.int64)
        for side in sides:
            counts = counts * side if isinstance(side, torch.Tensor) else counts
        return int(counts.sum()), heads, *(side for side in sides if isinstance(side, int))

    a, b = (torch.randn(shape(*lengths[n : n + 2]), dtype=dtype, requires_grad=True) for n in (0, 1))
    sides = [offsets_of(each) if is_ragged else None for each, is_ragged in zip(sizes, ragged, strict=True)]
    return (a, b, *sides, *flips), shape(lengths[0], lengths[2])[0]


@on_every_backend
@pytest.mark.parametrize("ragged", list(itertools.product([True, False], repeat=3))[:-1])
@pytest.mark.parametrize("flips", [(False, False), (True, False), (False, True)])
def test_ragged_matmul_matches_each_item_alone(ragged, flips):
    arguments, total = matmul_case(ragged, flips)
    ours, theirs = matmul.matmul(*arguments, total), matmul.reference.matmul(*arguments, False)
    seed = torch.randn_like(ours)
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(y, arguments[:2], seed) for y in (ours, theirs)))


@pytest.mark.parametrize(
    ("heads", "dtype"), [(3, torch.float64), (12, torch.float32), (16, torch.float32), (8, torch.bfloat16)]
)
@pytest.mark.parametrize("flip", [False, True])
def test_ragged_matmul_moves_interleaved_heads_in_groups(heads, dtype, flip):
    (a, b, *sides), total = matmul_case((True, True, True), (flip, not flip), dtype, heads)
    a, b = (torch.randint_like(x, -1, 2).requires_grad_() for x in (a, b))  # small whole numbers make every sum exact
    ours, theirs = matmul.matmul(a, b, *sides, total), matmul.reference.matmul(a, b, *sides, False)
    seed = torch.randint_like(ours, -1, 2)
    assert torch.equal(ours, theirs)
    assert_close(*(torch.autograd.grad(y, (a, b), seed) for y in (ours, theirs)), rtol=0, atol=0)


def test_operators_are_registered_correctly_with_torch_library():
    ops, offsets, seed = torch.ops.gapless, offsets_of([2, 3]), torch.tensor(5)
    x, heads, bias = (torch.randn(shape, requires_grad=True) for shape in ((5, 3), (5, 2, 4), (1, 2, 3, 3)))
    arguments, total = matmul_case((True, False, True), (False, False), torch.float32)
    geometry = (torch.tensor([[2], [3]]), torch.tensor([[1], [2]]), [2], [1], [0], [1], 5, 3)
    calls = [
        (ops.attention, (heads, heads * 2, heads * 3, offsets, offsets, bias, seed, 0.5, 9, 9, 0.2)),
        (ops.window_convolve, (x, *geometry, torch.randn(1, 4, 2, 3, requires_grad=True))),
        (ops.window_unfold, (x, *geometry, 0.0, 1, 3)),
        (ops.dropout, (x, seed, 0.5)),
        (ops.segment_reduce, (x, offsets, "max")),
        (ops.segment_reduce, (x, offsets, "mean")),
        (ops.segment_softmax, (x, offsets)),
        (ops.segment_cumsum, (x, offsets, False)),
        (ops.ragged_matmul, (*arguments, False, total)),
    ]
    for op, inputs in calls:
        leaves = [a.detach().requires_grad_(a.requires_grad) if isinstance(a, torch.Tensor) else a for a in inputs]
        assert set(torch.library.opcheck(op, leaves).values()) == {"SUCCESS"}


def test_transforms_get_the_reference_and_the_right_derivative():
    x, tangent, offsets = torch.randn(5, 3), torch.randn(5, 3), offsets_of([2, 3])
    _, derivative = torch.func.jvp(lambda x: segment.reduce(x, offsets, "sum"), (x,), (tangent,))
    assert_close(derivative, torch.stack([tangent[:2].sum(0), tangent[2:].sum(0)]))


def test_a_device_with_no_kernel_takes_the_reference_with_a_warning():
    with pytest.warns(gl.SlowPathWarning, match="meta"):
        assert segment.softmax(torch.zeros(5, 3, device="meta"), offsets_of([2, 3])).shape == (5, 3)


def test_a_large_result_is_an_ordinary_tensor():
    result = new_result((LARGE_BYTES + 3,), torch.float32).fill_(1)
    assert result.resize_(2 * LARGE_BYTES)[: LARGE_BYTES + 3].eq(1).all()
