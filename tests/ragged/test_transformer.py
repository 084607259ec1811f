"""Stock `torch.nn` modules on ragged batches."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gapless as gl
from tests.oracle import assert_matches_items, randn, tensors_in

SOURCE, TARGET, WIDTH = [5, 1, 9, 3], [2, 7, 4, 1], 16
causal_mask = nn.Transformer.generate_square_subsequent_mask


def transformer(**options):
    with warnings.catch_warnings(action="ignore"):  # the encoder remarks on its own fast path
        return nn.Transformer(
            WIDTH, 2, 2, 2, 24, **{"dropout": 0.0, "batch_first": True, "dtype": torch.float64} | options
        )


def attention(**options):
    return nn.MultiheadAttention(WIDTH, 2, batch_first=True, dtype=torch.float64, **options)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("norm_first", [True, False])
@pytest.mark.parametrize("mode", ["train", "eval", "inference"])
def test_transformer_matches_each_item_alone(batch_first, norm_first, mode):
    model = transformer(batch_first=batch_first, norm_first=norm_first, activation="gelu").train(mode == "train")

    def fn(source, target):
        mask = causal_mask(target.size(1), dtype=torch.float64)
        if not batch_first:
            source, target = source.transpose(0, 1), target.transpose(0, 1)
        return model(source, target, tgt_mask=mask)

    with torch.inference_mode(mode == "inference"):
        operands = randn(SOURCE, WIDTH), randn(TARGET, WIDTH)
        assert_matches_items(fn, *operands, batch_dim=0 if batch_first else 1, parameters=list(model.parameters()))


def test_a_whole_classifier_matches_each_item_alone():
    words, places = nn.Embedding(20, WIDTH, padding_idx=0).double(), nn.Embedding(32, WIDTH).double()
    body = nn.Sequential(transformer().encoder, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3), nn.Tanh()).double()

    def fn(ids):
        hidden = body(words(ids) + places(torch.arange(ids.size(1))))
        return hidden.mean(1), hidden[:, 0]

    parameters = [*words.parameters(), *places.parameters(), *body.parameters()]
    assert_matches_items(fn, [torch.randint(20, (n,)) for n in SOURCE], parameters=parameters)


@pytest.mark.parametrize("side", ["right", "left", "wide", "ragged"])
@pytest.mark.parametrize("training", [True, False])
def test_a_matching_padding_mask_changes_nothing(side, training):
    model = transformer().train(training)
    source, target = gl.pack(randn(SOURCE, WIDTH)), gl.pack(randn(TARGET, WIDTH))

    def padding(x):
        masks = {"right": ~x.mask(), "left": ~x.mask().flip(1), "wide": F.pad(~x.mask(), (0, 3), value=True)}
        return masks.get(side, x[..., 0].isnan())

    mask = causal_mask(max(TARGET)).isinf()
    with torch.no_grad():
        masked = model(source, target, None, mask, None, padding(source), padding(target), padding(source))
        assert_close(masked.values(), model(source, target, tgt_is_causal=True).values())


@pytest.mark.parametrize("need_weights", [True, False])
def test_masks_that_hide_real_positions_are_applied(need_weights):
    module, bias = attention(), torch.randn(9, 9, dtype=torch.float64, requires_grad=True)
    hidden = torch.zeros(4, 9, dtype=torch.float64).masked_fill(torch.rand(4, 9) < 0.4, -torch.inf)
    hidden[:, 0] = 0

    def fn(x, hidden):
        n = x.size(1)
        return module(x, x, x, hidden[:, :n].detach(), need_weights, bias[:n, :n])

    assert_matches_items(fn, randn(SOURCE, WIDTH), hidden, parameters=[bias, *module.parameters()])


def test_masks_that_cannot_be_applied_are_refused():
    module, x = attention(), gl.pack(randn(SOURCE, WIDTH))
    with pytest.raises(ValueError, match="covers 8 keys, but item 2 has 9"):
        module(x, x, x, key_padding_mask=torch.zeros(4, 8, dtype=torch.bool))
    left = ~x.mask().flip(1)
    left[0, -1] = True
    with pytest.raises(ValueError, match="left-padded"):
        module(x, x, x, key_padding_mask=left)
    with pytest.raises(ValueError, match="batch_first"):
        nn.MultiheadAttention(WIDTH, 2).double()(x, x, x)


@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"kdim": 6, "vdim": 6}, {"add_bias_kv": True, "add_zero_attn": True}], ids=str
)
@pytest.mark.parametrize("call", [{}, {"need_weights": False}, {"average_attn_weights": False}], ids=str)
@pytest.mark.parametrize("dense", [None, "query", "memory"])
def test_multihead_attention_matches_each_item_alone(options, call, dense):
    module, size = attention(**options), options.get("kdim", WIDTH)
    query = torch.randn(4, 2, WIDTH).double() if dense == "query" else randn(TARGET, WIDTH)
    memory = torch.randn(4, 3, size).double() if dense == "memory" else randn(SOURCE, size)
    assert_matches_items(lambda q, m: module(q, m, m, **call), query, memory, parameters=list(module.parameters()))


@pytest.mark.parametrize(
    "source",
    [
        "sdpa(q, k, k)",
        "sdpa(q, k, k, is_causal=True, scale=0.3)",
        "sdpa(q, k[:, :2], k[:, 2:], enable_gqa=True)",
        "sdpa(q, k[:, :1], k[:, 1:2, :, :3])",
        "sdpa(q[:, :1], k, k)",
        "sdpa(q[:, 0], k[:, 0], k[:, 1], BIAS[0, :T, :S])",
        "sdpa(q.unflatten(1, (2, 2)), k.unflatten(1, (2, 2)), k.unflatten(1, (2, 2)), BIAS[:2, :T, :S])",
        "sdpa(q, k, k, BIAS[:, :T, :S])",
        "sdpa(q, k, k, BIAS[0, :T, :S] > -0.5)",
        "sdpa(q, k, k, torch.ones(T, S).tril(1).triu(-2).bool())",
        "sdpa(q, k, k, q @ k.mT)",
        "sdpa(q, k, k, (k @ q.mT).mT[:, :1] > 0)",
        "sdpa(q, k, k, k[:, :, None, :, 0])",
    ],
)
def test_scaled_dot_product_attention_matches_each_item_alone(source):
    bias = torch.randn(4, 9, 9, dtype=torch.float64, requires_grad=True)

    def fn(q, k):
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        names = {"q": q, "k": k, "T": q.size(2), "S": k.size(2), "BIAS": bias, "torch": torch}
        return eval(source, {"sdpa": F.scaled_dot_product_attention, **names})

    assert_matches_items(fn, randn(TARGET, 4, 8), randn(SOURCE, 4, 8), parameters=[bias])


@pytest.mark.parametrize("sizes", [[3, 5], [4, 4], [2]])
def test_items_that_start_with_their_heads_stay_packed(sizes):
    def fn(x):
        return F.scaled_dot_product_attention(x, x, x), (x @ x.mT).softmax(-1) @ x

    assert_matches_items(fn, randn([(2, n, 8) for n in sizes]))


def test_a_dense_mask_is_cut_to_a_ragged_dim_of_heads():
    items, mask = randn([(2, 3, n, 8) for n in (4, 1, 5)]), torch.randn(2, 7, 5, 5, dtype=torch.float64)
    x = gl.pack(items, ragged_dims=(1, 2))
    for item, found in zip(items, F.scaled_dot_product_attention(x, x, x, mask).unbind(), strict=True):
        own = mask[:, :3, : item.size(2), : item.size(2)]
        assert_close(found, F.scaled_dot_product_attention(item, item, item, own))


def test_an_empty_item_and_a_nan_stay_to_themselves():
    encoder, items = transformer().encoder, randn([4, 0, 6, 3], WIDTH)
    items[2][1, 1] = torch.nan
    x = gl.pack(items).requires_grad_()
    y = encoder(x)
    y.backward(torch.randn_like(y))
    assert y[1].shape == (0, WIDTH) and y[2].isnan().all()
    for item in (0, 3):
        assert_close(y[item], encoder(items[item][None])[0])
        assert x.grad[item].isfinite().all()


def test_autocast_gives_the_dtype_and_accuracy_of_each_item_alone():
    model = transformer(dtype=torch.float32, activation="gelu")
    source, target = (randn(sizes, WIDTH, dtype=torch.float32) for sizes in (SOURCE, TARGET))
    exact = model(gl.pack(source), gl.pack(target)).values()
    with torch.autocast("cpu", torch.bfloat16):
        x = gl.pack(source).unsqueeze(1)
        assert F.scaled_dot_product_attention(x, x, x).dtype == (x @ x.mT).dtype == torch.bfloat16
        ours = model(gl.pack(source), gl.pack(target)).values()
        alone = torch.cat([model(s[None], t[None])[0] for s, t in zip(source, target, strict=True)])
    assert ours.dtype == alone.dtype and 0 < (ours - exact).norm() < 1.5 * (alone - exact).norm()
    seed, weight = torch.randn_like(exact), model.encoder.layers[0].self_attn.in_proj_weight
    grad, grad_alone, grad_exact = (torch.autograd.grad(y, weight, seed)[0] for y in (ours, alone, exact))
    assert (grad - grad_exact).norm() < 1.5 * (grad_alone - grad_exact).norm()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_the_same_dropout(reentrant):
    layers, items, grads = transformer(dropout=0.3).encoder.layers, randn(SOURCE, WIDTH), []
    for wrap in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        layers.zero_grad()
        x = y = gl.pack(items).requires_grad_()
        for layer in layers:
            y = wrap(layer, y + y.mean(1, keepdim=True))
        y[..., 0].sum().backward()
        grads.append([x.grad.values(), *(p.grad for p in layers.parameters())])
    assert_close(*grads)


def test_checkpointing_a_function_that_ends_in_a_kernel():
    def pooled(x):
        return (x - x.mean(1, keepdim=True)).softmax(1)

    assert_matches_items(lambda x: checkpoint(pooled, x, use_reentrant=False), randn(SOURCE, WIDTH))


def test_nothing_padded_is_allocated():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor | tuple | list):
                sizes = [x.untyped_storage().nbytes() // 8 for x in tensors_in(result)]
                self.size = max([self.size, *sizes])
            return result

    sizes, model = [200] + [1] * 99, transformer(dropout=0.1)
    x = gl.pack(randn(sizes, WIDTH))
    with Largest() as largest:
        model(x, x, tgt_is_causal=True).mean(1).square().sum().backward()
    assert largest.size == sum(sizes) * 24  # the feed-forward's hidden layer


def test_real_sentences_match_the_padded_model(data):
    sizes = [len(line.split()) for line in (data / "text/iwslt15-en-vi/tst2013.en").read_text().splitlines()[:64]]
    encoder, x = transformer().encoder, gl.pack(randn(sizes, WIDTH))
    assert_close(encoder(x).values(), encoder(x.padded(), src_key_padding_mask=~x.mask())[x.mask()])
