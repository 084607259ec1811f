"""Each expression runs on a ragged batch and on its items alone. A slow-path warning fails the test."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings

import gapless as gl
from tests.oracle import assert_matches_items, lengths, randn

W = torch.randn(5, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
TABLE = torch.randn(64, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(2))

# x and y are (B, T, 6), z is (B, S, 6), v is (B, 6); T may be 0.
ANY_LENGTH = """
x + y * 2 - 1
2 / x + (-x) ** 2 + abs(x).detach() // 1
torch.where(x > 0, x, y)
x.masked_fill(y < 0, 3.0)
torch.clamp(x, min=y)
torch.max(x, y)
torch.add(input=x, other=y, alpha=2)
F.gelu(x) + F.silu(x) + F.relu(x * 1, inplace=True) + F.leaky_relu(x, 0.2)
F.prelu(x.mT, W[0])
x.frexp()[1]
x.float().double(), x.to(y), torch.zeros_like(x), torch.full_like(x, 2), x.new_ones(x.shape), torch.ones(x.shape).sum(1)
x * v[:, None]
x * v[:, None, :1]
x + W[0]
x + TABLE[:T]
x + TABLE[None, :T]
x + F.embedding(torch.arange(T), TABLE)
x * torch.arange(T)[:, None]
x.mT + TABLE[:T].T
x / T
x.sum(1) / T
x.sum(1, keepdim=True) * (T + 1)
torch.div(x.sum(1), T)
(x.transpose(0, 1).sum(0) / T)
x.add_(y).mul_(v[:, None])
x.copy_(v[:, None])
F.linear(x, W, W[:, 0])
F.layer_norm(x, (6,), W[0], W[1])
F.rms_norm(x, (6,), W[0])
F.glu(x)
F.normalize(x, dim=-1), F.normalize(x, dim=1)
F.cosine_similarity(x, y, -1), F.cosine_similarity(x, v[:, None], -1)
F.embedding((x[..., 0] > 0).long(), W), F.one_hot((x > 0).long(), 2), W[(x[..., 0] > 0).long()]
x.sum(1), x.sum(-1), x.sum((1, 2)), x.sum(1, True), x.sum(axis=2, keepdims=True)
x.mean(1), x.mean((1, 2), keepdim=True), x.mT.mean(2)
x.prod(1), x.nansum(1), (x > 0).sum(1), (x > 0).any(1), (x > -1).all(1), x.count_nonzero(1)
x.norm(dim=1), x.norm(1, 1), x.norm(dim=2), torch.linalg.vector_norm(x, 3, (1, 2))
x.logsumexp(1), x.logsumexp(2)
x.softmax(1), x.softmax(-1), F.log_softmax(x, 1), F.softmin(x, 1), x[..., 0].softmax(-1)
x.cumsum(1), x.cumsum(2), (x > 0).cumsum(1), x[..., 0].cumsum(1)
x.sort(1)
x.argsort(1, descending=True), x.topk(2)[0], x.flip(1), x.flip([1, 2]), x.roll(2, 1), x.roll((-1, 1), (1, 2))
x.diff(dim=1), x.diff(2)
x.view(B, T, 2, 3), x.view(B, -1, 2, 3), x.view(x.shape[:-1] + (3, 2)), x.unflatten(2, (2, -1))
x.view(B, T, 2, 3).transpose(1, 2).transpose(1, 2).reshape(B, T, 6)
x.view(B, T, 2, 3).permute(0, 3, 1, 2).flatten(2)
x.view(B * T, 6).view(B, T, 6), F.linear(x.view(-1, 6), W).view(B, T, 5), x.flatten(0, 1).unflatten(0, (B, T))
x.flatten(1), x.mT.flatten(1), x.reshape(B, T * 2, 3), x.reshape(B, 2, T, 3), x.mT.reshape(B, T, 6)
x.view(B, T, 2, 3).transpose(1, 2).reshape(B * 2, T, 3).softmax(1).view(B, 2, T, 3)
x.unsqueeze(1).squeeze(1), x[:, :, None], x[..., None, 1], x.movedim(1, 2), x[:, None].expand(-1, 3, -1, -1)
W[0].expand(x.shape).sum(1), torch.masked.mean(x, 1, mask=W[0] > 0).nan_to_num().detach()
v[:, None].expand_as(x), x.sum(2, True).expand(B, T, 4), x.repeat(1, 2, 2), x.repeat_interleave(2, 1)
x.split(2, -1) + x.chunk(3, 2) + x.unbind(2)
x[:, 1:], x[:, :-1], x[:, ::2], x[:, -3:], x[:, 1:4, 2:], x[:, : T // 2], x[:, :T]
x[:, :, [0, 2]], x[..., torch.tensor([[1], [3]])], x.index_select(2, torch.tensor([5, 0]))
torch.cat([x, y], -1), torch.cat([x, z], 1), torch.cat([v[:, None], x, v[:, None]], 1)
torch.stack([x, y], 1), torch.stack([x, y], -1)
F.pad(x, (1, 2)), F.pad(x, (0, 0, 2, 1), value=3.0)
x.gather(2, y.argsort(2)), x.gather(1, y.argsort(1)), x.take_along_dim(y.argsort(1), 1)
x.scatter(2, y.argsort(2)[..., :2], y[..., :2]), x.scatter_add(1, y.argsort(1), y), x.scatter(2, y.argmax(2, True), 1.0)
x @ W.T, x @ W[0], W @ x.mT, x @ v[:, :, None]
x @ z.mT, x.mT @ y, torch.bmm(x @ z.mT, z), (z @ x.mT).mT @ z
(x @ z.mT).softmax(-1) @ z, (x @ z.mT).softmax(1), (x @ z.mT).sum(1), (x @ z.mT).sum((1, 2))
(x @ y.mT).tril(), (x @ y.mT) + (y @ x.mT).mT, (x @ y.mT).masked_fill(torch.ones(T, T).triu(1) > 0, 0)
x[:, :, None] * z[:, None]
x.view(B, T, 2, 3) @ y.view(B, T, 3, 2)
torch.einsum("btc,bsc->bts", x, z), torch.einsum("btc,btd->bcd", x, y), torch.einsum("btc,dc->bdt", x, W)
torch.einsum("bthd,bshd->bhts", x.view(B, T, 2, 3), z.view(B, -1, 2, 3)), torch.einsum("...c,...c->...", x, y)
torch.einsum("btc,bc->bt", x, v), torch.einsum("bt,btc->bc", y[..., 0], x), torch.einsum("btc->bc", x)
F.mse_loss(x, y, reduction="none"), F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none")
F.cross_entropy(x.mT, y.argmax(2), reduction="none"), F.cross_entropy(x.mT, y.softmax(2).mT, reduction="none")
F.scaled_dot_product_attention(x, z, z), F.scaled_dot_product_attention(v[:, None], z, z)
"""

# As above, with every length at least 3.
LONG_ENOUGH = """
x[:, 0], x[:, -1], x[:, T - 1], x[:, 1, 2:], x[:, [0, -1]], x.narrow(1, 1, 2), x.select(1, 2)
x.amax(1), x.amin((1, 2)), x.argmax(1), x.argmin(1, True), x.detach().aminmax(dim=1)[0]
x.max(1)
x.min(-1)
x.var(1), x.std(1, correction=0), x.var((1, 2), keepdim=True)
torch.std_mean(x, 1)
x.topk(2, 1)
x - x[:, :1], x[:, -1:] * y, x.clone().add_(y[:, :1])
x.unfold(1, 3, 2), x.unfold(2, 2, 1), torch.fft.rfft(x).abs(), F.pairwise_distance(x, y)
F.bilinear(x, y, W[:, :, None] * W[0]), torch.linalg.inv(x[..., :4].unflatten(2, (2, 2)))
x.split([1, T - 1], 1)
x.tensor_split(2, 1)
F.pad(x.mT, (2, 1), "reflect"), F.pad(x.mT, (2, 1), "replicate"), F.pad(x.mT, (2, 1), "circular")
x[torch.arange(B), x[..., 0].argmax(1)]
x.gather(1, x.argmax(1, keepdim=True))
F.cross_entropy(x[..., 0], v.argmax(1) % 3, reduction="none")
"""

# Ragged sizes where a number goes, dense operands in products, and corners of padding and indexing.
RARE_ARGUMENTS = """
x.new_full(x.shape, T), x.new_full((B,), T), torch.full(x.shape, T), x.masked_fill(y > 0, T), x.clone().fill_(T)
v.masked_fill(v > 0, T), v.clone().fill_(T), v.lerp(v * 2, T), v.copysign(T - 2), x.scatter(2, (y > 0).long(), T)
F.pad(x, (1, 0), value=T), torch.add(x, y, alpha=T), F.hardtanh(x, 0, T), F.one_hot((x > 0).long(), T + 1)
x.topk(T, 2)[0], x.split(T, 2)[0], x.tensor_split([T], 2)[0], x.unfold(2, 2, T), x.diff(T, 2), x.norm(T, dim=2)
torch.fft.fft(x, T).real, F.interpolate(x.mT, scale_factor=T)
x * abs(T - 2), x * (T >> 1), x * (T & 1), x * 2**T, x * divmod(T, 2)[0], x * round(+T), x * ~T
torch.einsum("btc,tc->b", x, TABLE[:T]), torch.einsum("tc,ct,btd->bd", TABLE[:T], TABLE[:T].T, x)
(x @ y.mT)[..., None, :] @ TABLE[:T], (x @ y.mT)[:, None].expand(-1, T, -1, -1) @ TABLE[:T], x[..., 0] @ TABLE[:T]
x.view(B, T, 2, 3).tril(T - 3), x.view(B, T, 3, 2).triu(T // 2), (x @ y.mT).tril(T - 3)
F.pad(x, (2, -1), "circular"), F.pad(x.mT, (-1, 0, 0, 0)), x[[slice(None), 0]]
"""

ASSIGNMENTS = """
x[:, 0] = T
x = x.sum(2, keepdim=True); x[..., 0] += 1
x[:, 1:] = y[:, :-1]
x[:, 0] = v
x[:, -1, 2:] = 7
x[..., ::2] = y[..., 1::2]
x[:, 1:] += 1
x[y > 0] = 0
x[y[..., 0] > 0] = W[0]
x[:] = TABLE[:T]
x[torch.arange(B), v.argmax(1) % 3] = v
x[..., 0].mul_(2)
x.transpose(1, 2).add_(y.mT)
torch.add(y.detach(), 1, out=x.detach())
"""


def evaluated(source, result=None):
    def fn(x, y, z, v):
        names = {**globals(), "x": x, "y": y, "z": z, "v": v, "B": x.size(0), "T": x.size(1)}
        if result:
            exec(source, names)
        return eval(result or source, names)

    return fn


def check(fn, sizes):
    others = [size + 1 for size in reversed(sizes)]
    assert_matches_items(fn, randn(sizes, 6), randn(sizes, 6), randn(others, 6), torch.randn(len(sizes), 6).double())


@pytest.mark.parametrize("source", ANY_LENGTH.strip().splitlines())
@settings(max_examples=10)
@given(sizes=lengths())
def test_matches_each_item_alone(source, sizes):
    if 0 in sizes and "-1, " in source:  # torch can't infer a size for an empty item alone
        sizes = [size + 1 for size in sizes]
    check(evaluated(source), sizes)


@pytest.mark.parametrize("source", LONG_ENOUGH.strip().splitlines())
@settings(max_examples=10)
@given(sizes=lengths(shortest=3))
def test_ops_that_need_elements_match_each_item_alone(source, sizes):
    check(evaluated(source), sizes)


@pytest.mark.parametrize("source", ASSIGNMENTS.strip().splitlines())
def test_assignment_matches_each_item_alone(source):
    check(evaluated(source, "x.detach()" if "out=" in source else "x"), [4, 3, 6])


@pytest.mark.filterwarnings("ignore::gapless.SlowPathWarning", "ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("source", RARE_ARGUMENTS.strip().splitlines())
def test_rare_arguments_match_each_item_alone(source):
    check(evaluated(source), [4, 1, 3])


@pytest.mark.parametrize(
    "source", ["x.chunk(T, 2)", "x[:, [T - 1]]", "x.add_(x, alpha=T)", "x[:, :, None].expand(-1, -1, T - 2, -1)"]
)
def test_a_ragged_size_is_never_taken_for_the_longest_in_a_ragged_op(x, source):
    with pytest.raises(ValueError, match=r"ragged (size|number)|works in place"):
        eval(source, {"x": x, "T": x.size(1)})


def test_a_product_reads_a_long_dense_operand_by_position_when_lengths_are_equal():
    x, table = gl.pack(randn([(3, 2, 4), (3, 2, 1)])), torch.randn(5, 4, 2, dtype=torch.float64)
    torch.testing.assert_close((x @ table).unbind(), tuple(item @ table[:3, : item.size(2)] for item in x))


@pytest.mark.parametrize("tail", [(3, 0), (0, 3), (0, 0)], ids=str)
def test_items_with_no_features_flatten_to_a_row_for_each_position(tail):
    x = gl.pack(randn([2, 4, 1], *tail)).requires_grad_()
    rows = x.flatten(0, 1)
    assert rows.shape == (7, *tail) and rows.requires_grad
    assert [item.shape for item in rows.unflatten(0, x.shape[:2]).unbind()] == [item.shape for item in x.unbind()]


@pytest.mark.parametrize("lengths", [[5], [1], [5, 2]], ids=str)
def test_heads_that_were_items_join_their_item_again(lengths):
    items = [item.transpose(0, 1) for item in randn(lengths, 3, 2)]
    x = gl.pack(items, (1,))
    joined = x.flatten(0, 1).softmax(1).unflatten(0, x.shape[:2])
    torch.testing.assert_close(list(joined.unbind()), [item.softmax(1) for item in items])
    assert [item.shape for item in joined.sum(1).unbind()] == [(length, 2) for length in lengths]


def test_diff_refuses_a_negative_order():
    with pytest.raises(ValueError, match="-1"):
        gl.pack(randn([2, 3], 4)).diff(-1, 1)


def test_unflatten_infers_a_size_for_an_empty_item():
    assert_matches_items(lambda x: x.unflatten(2, (2, -1)), randn([(3, 4), (0, 4), (1, 2)]))


@pytest.mark.parametrize(
    "source",
    [
        "x + x.mean((2, 3), keepdim=True) + x.amax(2, keepdim=True)",
        "x.sum(2), x.sum(3), x.softmax(2), x.cumsum(2), x.var((1, 2, 3))",
        "x.transpose(2, 3) * 2, x.flip(2, 3), x[:, :, 1:, :-1], x[:, :, 0], x[:, :, -1, -1]",
        "x.flatten(2), x.flatten(2).transpose(1, 2).transpose(1, 2).reshape(x.shape), x.transpose(2, 3).flatten(2)",
        "x.flatten(1), x.permute(0, 2, 3, 1).reshape(x.size(0), -1, 3)",
        "torch.cat([x, x], 2), torch.cat([x, x], 3), torch.cat([x, x], 1), F.pad(x, (1, 2, 3, 0))",
        "x @ x.mT, x.mT @ x",
    ],
)
def test_several_ragged_dims_match_each_item_alone(source):
    images = randn([(3, 4, 2), (3, 2, 5), (3, 3, 3)])
    assert_matches_items(lambda x: eval(source, {**globals(), "x": x}), images, ragged_dims=(1, 2))


@pytest.fixture
def x():
    return gl.pack(randn([3, 1, 4], 6))


def test_ops_over_the_whole_batch_count_real_elements_only(x):
    values = x.values()
    labels = gl.pack([torch.randint(6, (n,)) for n in (3, 1, 4)])
    expected = F.cross_entropy(values, labels.values())
    pairs = [
        (x.mean(), values.mean()),
        (x.mean((0, 1)), values.mean(0)),
        (x.var((0, 1), keepdim=True), values.var(0)[None, None]),
        (x.max(), values.max()),
        (x.sum() / (x.size(0) * x.size(1)), values.sum() / 8),
        (F.mse_loss(x, x * 2), values.square().mean()),
        (F.cross_entropy(x.transpose(1, 2), labels), expected),
        (F.cross_entropy(x.transpose(1, 2), labels.padded(-100)), expected),
        (F.cross_entropy(x.view(-1, 6), labels.view(-1)), expected),
        (F.cross_entropy(x.transpose(0, 1).reshape(-1, 6), labels.t().reshape(-1)), expected),
        (x[x > 0], values[values > 0]),
        (x[x.mask()], values),
        (x.nonzero(), x.padded().nonzero()),
    ]
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs)


def test_items_can_be_picked_reordered_and_joined(x):
    a, b, c = x.unbind()
    cases = [
        (x[1:], [b, c]),
        (x[[2, 0]], [c, a]),
        (x[torch.tensor([True, False, True])], [a, c]),
        (x.flip(0), [c, b, a]),
        (x.roll(1, 0), [c, a, b]),
        (torch.cat([x, x[:1]]), [a, b, c, a]),
        (x.split(2)[1], [c]),
        (x.repeat_interleave(2, 0), [a, a, b, b, c, c]),
        (x[:0], []),
    ]
    for batch, items in cases:
        torch.testing.assert_close(list(batch.unbind()), items)
    torch.testing.assert_close([x[0], x[-1], x[2, 1]], [a, c, c[1]])


@pytest.mark.parametrize(
    "source",
    [
        "x.sum(0)", "x.softmax(0)", "x.cumsum(0)", "x.argmax()", "x.roll(1)", "x.unbind(1)", "x.numpy()",
        "x.view(2, -1, 6)", "x.view(4, 3, 6)", "F.layer_norm(x.transpose(0, 2), (3,))", "x[..., 0].T @ x[..., 0]",
        "x + x.transpose(0, 1)", "x.kthvalue(1, 0)", "torch.zeros(3, 4, 6).add_(x)", "x.cummax(0)",
        "torch.tensordot(x, x, 3)", "F.softmax(x)", "(x @ x.mT).reshape(12, 4)",
    ],
)  # fmt: skip
def test_ops_that_would_mix_items_raise_and_name_the_way_out(x, source):
    with pytest.raises(ValueError, match=r"padded\(\).*unbind\(\)"):
        eval(source)


@pytest.mark.parametrize(
    "source", ["x[:, 2]", "x[:, -2]", "x[:, [0, 1]]", "x.topk(2, 1)", "x[torch.arange(3), torch.tensor([2, 1, 0])]"]
)
def test_an_index_past_one_items_end_names_the_item(x, source):
    with pytest.raises(IndexError, match="item 1"):
        eval(source)


def test_the_extreme_of_an_empty_item_raises_as_it_does_alone():
    with pytest.raises(IndexError, match="item 1 has 0"):
        gl.pack(randn([2, 0], 3)).amax(1)


@pytest.mark.parametrize(
    "source",
    [
        "x + y", "x.mul_(y)", "torch.cat([x, y], -1)", "x.mT @ y", "F.mse_loss(x, y)", "x.view(-1, 6) + y.view(-1, 6)",
        "F.cross_entropy(x.mT, y.argmax(2))", "F.cross_entropy(x.view(-1, 6), y.argmax(2).view(-1))",
        "F.scaled_dot_product_attention(x, x, y)", "x[y > 0]", "x.requires_grad_().backward(y)",
    ],
)  # fmt: skip
def test_equal_totals_with_different_lengths_never_combine(x, source):
    with pytest.raises(ValueError, match=r"item 1 has [14] on the left and [14] on the right"):
        eval(source, globals(), {"x": x, "y": gl.pack(randn([3, 4, 1], 6))})


def test_a_dense_operand_must_cover_the_longest_item(x):
    with pytest.raises(ValueError, match="item 2 has length 4, but the other operand has only 3"):
        x + TABLE[:3]
    torch.testing.assert_close((x + TABLE).values(), (x + TABLE[:4]).values())
    torch.testing.assert_close(x[:, :1].mT @ TABLE, x[:, :1].mT @ TABLE[:1])
    with pytest.raises(ValueError, match="from_packed"):
        x + x.values()


def test_an_op_with_no_rule_runs_item_by_item_with_one_warning():
    def fn(x, v):
        return torch.fft.rfft(x, dim=1).abs(), x.cummax(1)[0], torch.cdist(x, v[:, None]), x.median(1)[0]

    with pytest.warns(gl.SlowPathWarning) as caught:
        for _ in range(2):
            assert_matches_items(fn, randn([3, 5, 2], 4), torch.randn(3, 4).double())
    assert [str(w.message).split()[6] for w in caught] == ["fft_rfft", "cummax", "cdist", "median"]


@pytest.mark.parametrize(
    "source",
    [
        "x.diff(0, 1), x.diff(0, 2)",
        "x.roll(0, 1), x.roll(0, 2), x.roll((0, 0), (1, 2)), x.flip(())",
        "x.repeat(1, 1, 1), x.tile((1,)), x.repeat_interleave(1, 1), x.repeat_interleave(1, 2)",
        "F.pad(x, (0, 0)), F.pad(x, (0, 0, 0, 0)), F.pad(x.mT, (0, 0), 'reflect'), F.pad(x.mT, (0, 0), 'circular')",
        "torch.cat([x], 1), torch.cat([x], 2), torch.stack([x], 1), torch.cat([x, x[:, :0]], 1)",
        "F.max_pool1d(x.mT, 1), F.avg_pool1d(x.mT, 1), F.interpolate(x.mT, scale_factor=1)",
        "x[..., :1].sum(2), x[..., :1].amax(2), x[..., :1].cumsum(2), x[..., :1].mean(2, keepdim=True)",
        "x.triu(-9), x.tril(9), x ** 1, x[:, :, [0, 1, 2]], x.narrow_copy(2, 0, 3)",
    ],
)
def test_an_op_that_changes_nothing_still_copies_where_torch_does(source):
    for x in (torch.randn(1, 4, 3), gl.pack([torch.randn(4, 3), torch.randn(2, 3)])):
        before = x.clone()
        for number, y in enumerate(eval(source)):
            y.add_(1)
            assert torch.equal(x, before), f"result {number} shares the memory of a {type(x).__name__}"


def test_dropout_keeps_the_expected_share_and_its_gradient_has_the_same_mask():
    x = gl.pack([torch.ones(n, 64) for n in (300, 0, 500)]).requires_grad_()
    y = torch.nn.Dropout(0.25)(x)
    y.sum().backward()
    assert y.values().unique().tolist() == pytest.approx([0, 4 / 3])
    assert abs((y == 0).float().mean() - 0.25) < 0.01
    assert torch.equal(x.grad, y)
    assert F.dropout(x, 0.25, training=False) is x


def test_ctc_loss_matches_each_item_alone():
    def fn(x, targets):
        lengths = ([each.size(1)] * len(each) for each in (x, targets))
        return F.ctc_loss(x.log_softmax(2).transpose(0, 1), targets, *lengths, reduction="none")

    assert_matches_items(fn, randn([7, 4, 9], 5), [torch.randint(1, 5, (n,)) for n in (3, 1, 2)])
