import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gapless.kernels.attention import attention, reference
from gapless.kernels.attention.plan import FIELDS, Problem, backward_plan, forward_plan
from gapless.kernels.dropout import new_seed
from gapless.kernels.offsets import checked
from tests.backends import on_every_backend
from tests.oracle import offsets_of

SIZES = st.sampled_from([0, 1, 2, 7, 16, 17, 48, 49, 65, 97, 200])
PAIRS = st.lists(st.tuples(SIZES, SIZES), min_size=1, max_size=3)
LIMIT = st.none() | st.integers(0, 70)


def operands(queries, keys, heads=4, key_heads=2, dim=5, value_dim=11, dtype=torch.float64):
    shapes = (sum(queries), heads, dim), (sum(keys), key_heads, dim), (sum(keys), key_heads, value_dim)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def by_torch(q, k, v, queries, keys, window=(None, None), bias=None):
    """torch's own attention on each item alone, in fp64."""
    results = []
    for item, parts in enumerate(zip(q.split(queries), k.split(keys), v.split(keys), strict=True)):
        rows, columns = queries[item], keys[item]
        seen = torch.ones(rows, columns).triu(-(10**6 if window[0] is None else window[0]))
        mask = seen.tril(10**6 if window[1] is None else window[1]).double().log()
        if bias is not None:
            mask = mask + bias.expand(len(queries), -1, -1, -1)[item, :, :rows, :columns]
        heads = (part.double().transpose(0, 1) for part in parts)
        results.append(F.scaled_dot_product_attention(*heads, mask, enable_gqa=True).transpose(0, 1))
    return torch.cat(results).to(q.dtype)


def assert_same(ours, theirs, inputs, **tolerances):
    seed = torch.randn_like(ours)
    grads = (torch.autograd.grad(y, inputs, seed, materialize_grads=True) for y in (ours, theirs))
    assert_close(ours, theirs, **tolerances)
    assert_close(*grads, **tolerances)


@on_every_backend
@given(PAIRS, st.tuples(LIMIT, LIMIT), st.sampled_from([None, (1, 1, 200, 200), (1, 4, 1, 200), (0, 4, 201, 203)]))
def test_attention_matches_torch_on_each_item(pairs, window, bias_shape):
    queries, keys = map(list, zip(*pairs, strict=True))
    inputs = operands(queries, keys)
    bias = bias_shape and torch.randn(bias_shape[0] or len(pairs), *bias_shape[1:]).double().requires_grad_()
    ours = attention(*inputs, offsets_of(queries), offsets_of(keys), window=window, bias=bias)
    assert_same(ours, by_torch(*inputs, queries, keys, window, bias), inputs + [bias] * (bias is not None))


@pytest.mark.parametrize(
    ("dtype", "dim", "tolerance"),
    [
        (torch.float32, 64, 1e-5),
        (torch.float32, 1, 1e-5),
        (torch.float32, 200, 1e-5),
        (torch.bfloat16, 24, 2**-5),
        (torch.float16, 20, 2**-8),
    ],
)
def test_every_dtype_and_head_size(backend, dtype, dim, tolerance):
    sizes = [150, 0, 33]
    inputs = operands(sizes, sizes, dim=dim, value_dim=dim, dtype=dtype)
    ours = attention(*inputs, offsets_of(sizes), offsets_of(sizes), causal=True)
    assert_same(ours, by_torch(*inputs, sizes, sizes, (None, 0)), inputs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize("window", [(None, None), (None, 0), (130, 9)])
def test_one_long_item_is_shared_out_and_repeats_bit_for_bit(threads, count, window):
    threads(count)
    sizes = [3, 1300, 5]
    inputs = operands(sizes, sizes, heads=2, key_heads=1)
    runs = [attention(*inputs, offsets_of(sizes), offsets_of(sizes), window=window) for _ in range(3)]
    assert_same(runs[0], by_torch(*inputs, sizes, sizes, window), inputs)
    assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in runs[1:]), rtol=0, atol=0)


@pytest.mark.parametrize("after", [2**40, 0])
@pytest.mark.parametrize("count", [2, 64])
def test_plans_keep_every_thread_busy_beside_a_very_long_item(after, count):
    offsets = checked(offsets_of([16384] + [20] * 200))
    problem = Problem(offsets, offsets, 1, 2**40, after, count)
    for plan, forward in ((forward_plan(problem, 48, 480), True), (backward_plan(problem, 96), False)):
        loads = [0] * count
        for task in (dict(zip(FIELDS, row, strict=True)) for row in plan.tasks.tolist()):
            span, middle = task["last"] - task["first"], (task["last"] + task["first"]) / 2
            others = task["keys"] if after else middle if forward else task["queries"] - middle
            loads[loads.index(min(loads))] += span * others
        assert max(loads) < 1.15 * sum(loads) / count


@on_every_backend
@given(PAIRS, st.sampled_from([0.1, 0.7, 1.0]))
def test_dropout_and_a_packed_bias_match_the_reference(pairs, p):
    queries, keys = map(list, zip(*pairs, strict=True))
    bias = torch.randn(sum(a * b for a, b in pairs), 4).double().requires_grad_()
    inputs, offsets = operands(queries, keys), (offsets_of(queries), offsets_of(keys))
    state, seed = torch.get_rng_state(), new_seed()
    torch.set_rng_state(state)
    ours = attention(*inputs, *offsets, scale=0.5, dropout=p, bias=bias, causal=True)
    assert_same(ours, reference.attention(*inputs, *offsets, bias, seed, 0.5, 999, 0, p), [*inputs, bias])


@on_every_backend
def test_dropout_drops_independent_weights_at_the_given_rate():
    size, offsets = 200, offsets_of([200, 200])
    zeros, one_hot = torch.zeros(2 * size, 2, 1), torch.eye(size).repeat(2, 1)[:, None].expand(-1, 2, -1)
    weights = attention(zeros, zeros, one_hot, offsets, offsets, dropout=0.25) * size
    assert weights.unique().tolist() == pytest.approx([0, 4 / 3]) and abs(weights.mean() - 1) < 0.01
    for dim, shift in ((0, 1), (0, size), (1, 1), (2, 1)):
        assert abs(((weights - 1) * (weights.roll(shift, dim) - 1)).mean()) < 0.01


@on_every_backend
@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float64).min, -1e9])
def test_a_query_with_every_key_masked_gives_what_torch_gives(fill):
    inputs, bias = operands([4], [6]), torch.zeros(1, 1, 4, 6, dtype=torch.float64)
    bias[:, :, 1] = fill
    ours = attention(*inputs, offsets_of([4]), offsets_of([6]), bias=bias)
    assert_same(ours, by_torch(*inputs, [4], [6], bias=bias), inputs, rtol=1e-6, atol=1e-6)


@on_every_backend
def test_operands_may_have_any_strides():
    q, k, v = (torch.randn(5, 9, 4, dtype=torch.float64, requires_grad=True) for _ in range(3))
    inputs = q.permute(1, 2, 0), k.permute(1, 2, 0)[:, :1].expand(-1, 4, -1), v.permute(1, 2, 0).flip(0)
    assert_same(
        attention(*inputs, offsets_of([2, 7]), offsets_of([6, 3])), by_torch(*inputs, [2, 7], [6, 3]), [q, k, v]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": torch.zeros(5, 3, 4), "value": torch.zeros(5, 3, 4)}, "heads that divide"),
        ({"key": torch.zeros(5, 2, 3)}, "one dim"),
        ({"value": torch.zeros(4, 2, 4)}, "one total"),
        ({"value": torch.zeros(5, 2, 4).double()}, "value is torch.float64"),
        ({"key_offsets": torch.tensor([0, 2, 6])}, "item 1 ends at 6"),
        ({"key_offsets": torch.tensor([0, 9, 5])}, "item 1 starts at 9"),
        ({"key_offsets": torch.tensor([0, 5])}, "2 items of queries but 1"),
        ({"window": (-1, 0)}, "negative"),
        ({"dropout": 1.5}, "between 0 and 1"),
        ({"bias": torch.zeros(1, 1, 2, 3)}, "covers 2 queries, but item 1 has 3"),
        ({"bias": torch.zeros(12, 2)}, r"\(13, 2\)"),
        ({"bias": torch.zeros(13, 2).long()}, "floating"),
    ],
)
def test_bad_arguments_never_reach_the_kernel(change, message):
    x, offsets = torch.zeros(5, 2, 4), offsets_of([2, 3])
    with pytest.raises((ValueError, TypeError), match=message):
        attention(**{"query": x, "key": x, "value": x, "query_offsets": offsets, "key_offsets": offsets} | change)


def test_second_derivatives_match_finite_differences():
    bias = torch.randn(1, 2, 3, 3, dtype=torch.float64, requires_grad=True)
    offsets = offsets_of([3, 2]), offsets_of([2, 3])

    def run(q, k, v, bias):
        return attention(q, k, v, *offsets, bias=bias, causal=True)

    assert torch.autograd.gradgradcheck(run, (*operands([3, 2], [2, 3], 2, 1, 2, 2), bias), fast_mode=True)
