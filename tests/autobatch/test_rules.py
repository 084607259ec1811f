import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import gapless as gl
from tests.mapped import MAY_WAIT, assert_like_the_loop, sequences

pytestmark = MAY_WAIT
WIDTH = 8
LENGTHS = pytest.mark.parametrize("lengths", [[3, 7, 2, 5, 4, 3], [4, 4, 4]], ids=["ragged", "equal"])
with torch.random.fork_rng():
    torch.manual_seed(0)
    W, TABLE, V = (nn.Parameter(torch.randn(shape, dtype=torch.float64)) for shape in ((8, 8), (20, 8), 8))


def labels(x):
    return x.argmax(1)


BATCHED = {
    "activations": lambda x: F.gelu(x.tanh() * 2 - 1) + torch.sigmoid(-x) / (1 + x**2) + F.relu(x),
    "broadcasts": lambda x: x * V + x.mean(0) + x.sum(1, keepdim=True) + x.sum(),
    "where": lambda x: torch.where(x > 0, x, V).masked_fill(x < -1, 0.5).clamp(max=1),
    "own length": lambda x: x.sum(0) / len(x) + len(x) ** 0.5 * x[len(x) - 1],
    "linear and norms": lambda x: F.rms_norm(F.layer_norm(F.linear(x, W, V), (8,), V, V), (8,)),
    "derived weights": lambda x: x @ (W * 2).T + x @ W.t(),
    "embedding": lambda x: F.embedding(labels(x), TABLE) + TABLE[labels(x)] + TABLE[: len(x)] + TABLE[len(x)],
    "softmax": lambda x: x.softmax(0) + F.log_softmax(x, dim=-1) + x.cumsum(0) + F.normalize(x),
    "pooling": lambda x: torch.cat([x.max(0).values, x.amin(dim=0), x.logsumexp(0), x.var(0), x.max()[None]]),
    "argmax": lambda x: (x.argmax(0), x[0].argmin(), *x.topk(2), *x.sort(1), torch.max(x, V)),
    "cat": lambda x: (torch.cat([x, x[:1], x]), torch.cat([x, x], -1), torch.stack([x, -x], 1)),
    "split": lambda x: (*x.chunk(2, 1), *x.split([3, 5], dim=-1), *x.unbind(1), x.narrow(1, 2, 3)),
    "index": lambda x: (x[0], x[-1], x[1:], x[:-1], x[: len(x) - 1], x[:, 2], x[None, :, :3], x[..., ::2]),
    "reshape": lambda x: (
        x.view(len(x), 2, 4).transpose(0, 1).unsqueeze(0).permute(0, 2, 1, 3).reshape(1, -1, 8).squeeze(0)
    ),
    "products": lambda x: (x @ x.T, x.T @ x, x @ V, x @ x[0], W @ x[0], x[0] @ x[1], x[:, 0] @ x, torch.mm(x, W)),
    "flip": lambda x: (x.flip(0), x.view(-1, 2, 4).flip(0, 2), torch.flip(x, dims=[-1])),
    "einsum": lambda x: torch.einsum("td,de->te", x, W),
    "open attention": lambda x: (x @ x[1:].mT / 3).softmax(-1) @ x[1:],
    "fused attention": lambda x: F.scaled_dot_product_attention(x, x[1:], x[1:]),
    "causal heads": lambda x: F.scaled_dot_product_attention(
        *[x.view(1, -1, 2, 4).transpose(1, 2)] * 3, is_causal=True
    ),
    "masked attention": lambda x: F.scaled_dot_product_attention(x, x, x, attn_mask=x @ x.T),
    "cross entropy": lambda x: (
        F.cross_entropy(x, labels(-x), label_smoothing=0.1),
        F.cross_entropy(x, labels(x), V.detach().abs(), ignore_index=2, reduction="sum"),
        F.nll_loss(x, labels(x), V.detach().abs()),
        F.cross_entropy(x[0], labels(x)[1]),
        F.cross_entropy(x, x.softmax(1), reduction="none"),
    ),
    "losses": lambda x: (
        F.mse_loss(x, x.sin()),
        F.l1_loss(x, -x, reduction="sum"),
        F.kl_div(x, x.exp(), reduction="batchmean"),
    ),
    "windows": lambda x: F.max_pool1d(F.conv1d(x.T, W.view(4, 8, 2), padding=2), 2),
    "conversions": lambda x: (x.float().double(), x.detach(), x.T.contiguous(), x.to("cpu", torch.float32), x.clone()),
}


@LENGTHS
@pytest.mark.parametrize("name", BATCHED)
def test_ops_run_batched(name, lengths):
    report = assert_like_the_loop(BATCHED[name], sequences(lengths, WIDTH), parameters=[W, TABLE, V])
    assert not report.alone and report.groups <= report.calls / len(lengths)


OTHERS = {
    "no rule": lambda x: torch.linalg.svdvals(x) + torch.diagonal(x @ x.T)[0],
    "merged lengths": lambda x: x.flatten().view(2, -1).roll(1),
    "shape from values": lambda x: x[x > 0].sum() + x.nonzero().size(0),
    "index pairs": lambda x: x[torch.arange(len(x)), labels(x)],
    "own weights": lambda x: F.linear(x, x, x[:, 0]),
    "entries": lambda x: torch.stack([row * n for n, row in enumerate(x)]).sum(0),
    "promotion": lambda x: (x.float() * x.sum(), x.float() > x[0, 0], labels(x) * 2.5, x.half() * len(x)),
    "broadcast of a length": lambda x: x[: 1 + len(x) % 2] + x[:2],
    "einsum broadcasts a length": lambda x: torch.einsum("ld,ld->d", x[: 1 + len(x) % 2], W[:2]),
    "view under no_grad": lambda x: torch.no_grad()(x.__getitem__)(0).mul(2).t().mul_(3),
    "shape lent to a view": lambda x: ((y := x[:1] * 2).sum(0).expand_as(y), y.squeeze_()),
    "views of two operands": lambda x: torch.meshgrid(x.sum(0), x.sum(1), indexing="ij"),
    "a gradient changed in place": lambda x: torch.autograd.grad((x.sin() * W[0]).sum(), W)[0].detach_(),
    "scalars": lambda x: (
        x.sum().softmax(0),
        x.sum().sum(),
        x.sum().unsqueeze(0),
        torch.tensor([x[0, 0].detach(), 1.0]),
    ),
    "factories": lambda x: x + torch.ones_like(x) + x.new_zeros(len(x), 1) + torch.arange(len(x))[:, None],
    "bits": lambda x: x.detach().view(torch.int64),
    "empty": lambda x: (x[:0].sum(0), x[3:] @ W, x[3:].sum()),
}


@LENGTHS
@pytest.mark.parametrize("name", OTHERS)
def test_other_ops_are_still_right(name, lengths):
    assert_like_the_loop(OTHERS[name], sequences(lengths, WIDTH), parameters=[W])


STEPS = [
    BATCHED[name] for name in ("activations", "broadcasts", "softmax", "open attention", "reshape", "derived weights")
]
STEPS += [lambda x: torch.cat([x, x[-1:]]), lambda x: x if x[0, 0] > 0 else x.flip(0), lambda x: x.clone().mul_(x[0])]


@given(st.lists(st.tuples(st.integers(2, 9), st.lists(st.sampled_from(STEPS), max_size=5)), min_size=1, max_size=9))
def test_each_item_may_take_its_own_steps(programs):
    def run(x, steps):
        for step in steps:
            x = step(x).tanh()
        return x

    lengths, steps = zip(*programs, strict=True)
    assert_like_the_loop(run, sequences(lengths, WIDTH), steps, parameters=[W, V])


@LENGTHS
@pytest.mark.parametrize("form", ["unbatched", "batch first", "time first"])
def test_stock_transformers(lengths, form):
    with warnings.catch_warnings(action="ignore"):
        model = nn.Transformer(WIDTH, 2, 2, 2, 16, 0.0, batch_first=form == "batch first").double()
    shape = {"unbatched": lambda x: x, "batch first": lambda x: x[None], "time first": lambda x: x[:, None]}[form]

    def run(source, target):
        mask = model.generate_square_subsequent_mask(len(target), dtype=target.dtype)
        return model(shape(source), shape(target), tgt_mask=mask, tgt_is_causal=True)

    items = sequences(lengths, WIDTH), sequences(lengths[::-1], WIDTH)
    report = assert_like_the_loop(run, *items, parameters=model.parameters())
    assert {op for op, _ in report.alone} <= {"triu"}


@LENGTHS
@pytest.mark.parametrize("need_weights", [True, False])
def test_attention_with_masks(lengths, need_weights):
    attention = nn.MultiheadAttention(WIDTH, 2).double()

    def run(x):
        hidden, padding = (x @ x[1:].T).detach(), torch.arange(len(x) - 1) > 1
        return attention(x, x[1:], x[1:], padding * -9.0 + hidden[0], need_weights, hidden)

    assert not assert_like_the_loop(run, sequences(lengths, WIDTH), parameters=attention.parameters()).alone


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell, nn.RNNCell])
def test_cells_over_sequences_and_a_loss_that_runs_once(kind):
    cell, lengths = kind(WIDTH, WIDTH).double(), [3, 7, 2, 7, 5]

    def run(x):
        state = None
        for row in x:
            state = cell(row, state)
        return F.cross_entropy(state[0] if kind is nn.LSTMCell else state, torch.tensor(1))

    report = assert_like_the_loop(run, sequences(lengths, WIDTH), parameters=cell.parameters())
    assert report.groups <= max(lengths) + 2 and not report.alone


@LENGTHS
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_layers(kind, lengths):
    layer = kind(WIDTH, 5, 2, bidirectional=True).double()
    assert not assert_like_the_loop(layer, sequences(lengths, WIDTH), parameters=layer.parameters()).alone


@LENGTHS
def test_sparse_layers_and_tensor_products(lengths):
    model = gl.sparse.prune(nn.Sequential(nn.Linear(WIDTH, 99), nn.ReLU(), nn.Linear(99, WIDTH)), 0.9).double()
    tp = gl.equivariant.FullyConnectedTensorProduct("2x0e+2x1o", "2x0e+2x1o", "1o").double()
    parameters = [*model.parameters(), tp.weight]
    assert not assert_like_the_loop(lambda x: tp(model(x), x), sequences(lengths, WIDTH), parameters=parameters).alone


@pytest.mark.parametrize(
    "items", [[torch.ones(n, 99) for n in (2, 3, 4, 5)], [torch.ones(2, 99)] * 4, [nn.Parameter(torch.ones(2, 99))] * 4]
)
def test_each_item_gets_its_own_dropout(items):
    found = gl.map(nn.Dropout(0.5), items)
    assert len({tuple(x[0].tolist()) for x in found}) == 4 and {v for x in found for v in x[0].tolist()} == {0, 2}


@pytest.mark.slow
@pytest.mark.long
def test_every_op_sample_that_torch_has_for_a_rule_matches_the_loop():
    from torch.testing._internal.common_methods_invocations import op_db

    from gapless.autobatch.rules import RULES

    names, tried = {getattr(op, "__name__", "") for op in RULES}, 0
    random = {
        "dropout",
        "bernoulli",
        "normal",
        "rrelu",
        "alpha_dropout",
        "scaled_dot_product_attention",
        "multi_head_attention_forward",
    }
    for info in op_db:
        name = info.name.split(".")[-1]
        if name not in names - random or not info.supports_dtype(torch.float64, "cpu"):
            continue
        for sample in list(info.sample_inputs("cpu", torch.float64))[::3][:8]:
            if not isinstance(sample.input, torch.Tensor):
                continue

            def run(x, info=info, sample=sample):
                return info(x.clone(), *sample.args, **sample.kwargs)

            items = [sample.input.clone(), sample.input * 0.9, sample.input * 0.7]
            with warnings.catch_warnings(action="ignore"):
                expected = list(map(run, items))
                torch.testing.assert_close(
                    gl.map(run, items), expected, equal_nan=True, msg=lambda m, i=info, s=sample: f"{i.name} {s}: {m}"
                )
            tried += 1
    assert tried > 500
