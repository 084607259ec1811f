"""Compact layers and `prune` on whole models."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils import prune as torch_prune
from torch.testing import assert_close

import gapless as gl
from gapless.sparse import GradualPruning, SparseLinear, prune
from tests.oracle import assert_matches_items, randn
from tests.pruned import assert_matches_dense, compacted, random_mask, sparse_names, with_zeros


def mlp():
    return nn.Sequential(nn.Linear(40, 64), nn.Tanh(), nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, 4)).double()


def sparsity(layer):
    return (layer.weight == 0).double().mean().item()


class Mask(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, weight):
        return weight * self.mask


@pytest.mark.parametrize("training", [False, True])
def test_stock_transformers(training, monkeypatch):
    dense = with_zeros(nn.Transformer(32, 4, 2, 1, 64, 0, batch_first=True).double().train(training), 0.1)
    model, padding = compacted(copy.deepcopy(dense)), torch.arange(9) >= torch.tensor([[9], [4]])
    assert len(sparse_names(model)) == 14 and list(model.state_dict()) == list(dense.state_dict())
    monkeypatch.setattr("gapless.sparse.weight.Source.whole", None)  # no dense weight is built
    source, target = torch.randn(2, 9, 32, dtype=torch.float64), torch.randn(2, 5, 32, dtype=torch.float64)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    with torch.no_grad():
        assert_close(model(source, target, **masks), dense(source, target, **masks))
    assert_matches_items(model, randn([3, 8], 32), randn([5, 2], 32), alone=dense)
    monkeypatch.undo()
    assert_matches_dense(pickle.loads(pickle.dumps(model)), dense, source, target)


@pytest.mark.parametrize("density", [0.1, 0.5])
@pytest.mark.parametrize("width", [16, 24])
def test_attention_with_keys_of_any_width(width, density):
    dense = with_zeros(nn.MultiheadAttention(16, 2, kdim=width, vdim=width, dtype=torch.float64), density)
    model, inputs = compacted(copy.deepcopy(dense)), randn([(3, 2, 16), (5, 2, width), (5, 2, width)])
    assert_matches_dense(model, dense, *inputs, call=lambda m, *x: m(*x)[0])
    assert type(model.to_dense()) is nn.MultiheadAttention
    assert_close(dict(model.to_dense().named_parameters()), dict(dense.named_parameters()))


def test_a_sparse_layer_swapped_in_by_hand():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    dense = with_zeros(nn.TransformerEncoder(layer, 2).eval())
    model, x, padding = copy.deepcopy(dense), torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [2]])
    model.layers[1].linear1 = SparseLinear.from_dense(dense.layers[1].linear1)
    with torch.no_grad():
        assert_close(model(x, src_key_padding_mask=padding), dense(x, src_key_padding_mask=padding))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "bert", "t5"])
def test_hugging_face_models(kind, tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 99}
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=64, d_ff=64, decoder_start_token_id=0)
    auto = {"gpt2": "CausalLM", "bert": "MaskedLM", "t5": "Seq2SeqLM"}[kind]
    dense = with_zeros(getattr(transformers, f"AutoModelFor{auto}").from_config(config).double().eval())
    model = compacted(copy.deepcopy(dense))
    assert len(sparse_names(model)) >= 8
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    ids, mask = torch.randint(99, (2, 7)), torch.arange(7) < torch.tensor([[7], [3]])

    def logits(m, ids):
        extra = {"decoder_input_ids": ids} if kind == "t5" else {}
        return m(input_ids=ids, attention_mask=mask.long(), **extra).logits[mask]

    assert_matches_dense(model, dense, ids, call=logits, rtol=1e-4, atol=1e-5)
    model.save_pretrained(tmp_path)
    assert_close(type(dense).from_pretrained(tmp_path, dtype=torch.float64).state_dict(), dense.state_dict())


def test_masks_and_parametrizations_are_taken_in():
    model, x = mlp(), torch.randn(30, 40, dtype=torch.float64)
    torch_prune.l1_unstructured(model[0], "weight", 0.2)
    parametrize.register_parametrization(model[2], "weight", Mask(random_mask((48, 64), 0.1)))
    with torch.no_grad():
        model[0].weight_orig *= 2  # so that the cached `weight` is out of date
    sibling, calls = copy.deepcopy(model[2]), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    first, layers = model[0], list(model)
    with torch.no_grad():
        compacted(model)
        found, expected = model(x), layers[4](sibling(nn.functional.linear(x, first.weight, first.bias).tanh()).tanh())
    assert_close(found, expected)
    assert calls and model[0] is first and sparse_names(model) == ["0.weight", "2.weight"]
    assert list(model.state_dict()) == list(mlp().state_dict())
    assert sparsity(model[0]) == pytest.approx(0.2)


def test_a_masked_weight_is_read_as_its_next_call_would():
    layer = torch_prune.l1_unstructured(nn.Linear(9, 9), "weight", 0.8)
    layer.weight_orig.data *= 2
    expected = layer.weight_orig * layer.weight_mask
    assert_close(SparseLinear.from_dense(layer).weight, expected, check_stride=False)
    assert torch.equal(compacted(layer).weight, expected)


def test_tied_weights_stay_tied():
    dense = nn.Sequential(nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 20)).double()
    dense[2].weight = dense[0].weight
    model = compacted(copy.deepcopy(with_zeros(dense)))
    assert_matches_dense(model, dense, torch.randn(5, 20, dtype=torch.float64))
    other = torch.eye(20, dtype=torch.float64)
    for changed in (model, copy.deepcopy(model), prune(copy.deepcopy(model), 0.95)):
        changed.load_state_dict({"0.weight": other}, strict=False)
        assert changed[0].weight_values is changed[2].weight_values and torch.equal(changed[2].weight, other)


def test_a_subclass_keeps_its_forward():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Centred(nn.Conv2d):
        def forward(self, x):
            return super().forward(x - 1)

    for dense, shape in ((Doubled(30, 20), (4, 30)), (Centred(8, 9, 3, padding=1), (1, 8, 6, 6))):
        model = compacted(copy.deepcopy(with_zeros(dense)))
        assert isinstance(model, type(dense)) and sparse_names(model) == ["weight"]
        assert_matches_dense(model, dense, torch.randn(shape))


def test_unpruned_and_zero_initialised_layers_are_left_alone():
    model = mlp()
    nn.init.zeros_(model[2].weight)
    with pytest.warns(UserWarning, match="no Hugging Face model, large or pruned layer"):
        gl.accelerate(model)
    assert sparse_names(model) == [] and sparse_names(prune(model, 0.5)) == ["0.weight", "4.weight"]


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True}], ids=str)
def test_an_old_optimiser_fails_loudly(options):
    model = with_zeros(mlp())
    optimiser = torch.optim.Adam(model.parameters(), **options)
    prune(model, 0.9)(torch.randn(3, 40, dtype=torch.float64)).sum().backward()
    with pytest.raises(RuntimeError, match="Create the optimiser after"):
        optimiser.step()


@pytest.mark.parametrize("scope", ["layer", "global"])
def test_pruning_agrees_with_torch(scope):
    model = mlp()
    twin = copy.deepcopy(model)
    for group in [[0, 2]] if scope == "global" else [[0], [2]]:
        torch_prune.global_unstructured([(twin[n], "weight") for n in group], torch_prune.L1Unstructured, amount=0.8)
    assert prune(model, 0.8, scope=scope, exclude=["4"]) is model
    assert all(torch.equal(model[n].weight, twin[n].weight) for n in (0, 2, 4))


def test_block_pruning_keeps_the_largest_blocks():
    layer = nn.Linear(30, 22)
    means = torch.tensor([[part.abs().mean() for part in rows.split(4, 1)] for rows in layer.weight.data.split(4)])
    kept = prune(layer, 0.75, block=(4, 4)).weight != 0
    assert torch.equal(kept[::4, ::4], means > means.flatten().kthvalue(36)[0])
    assert "4x4 blocks" in repr(layer)


def test_n_of_m_pruning():
    layer = nn.Linear(32, 10)
    runs = layer.weight.detach().abs().view(10, 8, 4)
    winners = runs > runs.kthvalue(2, keepdim=True)[0]
    partly = prune(layer, 0.25, n_of_m=(2, 4)).weight.view(10, 8, 4) != 0
    assert sparsity(layer) == 0.25 and partly[winners].all()
    assert torch.equal(prune(layer, n_of_m=(2, 4)).weight.view(10, 8, 4) != 0, winners)


def test_equal_weights_are_pruned_to_the_exact_share():
    layer = nn.Linear(10, 10)
    nn.init.ones_(layer.weight)
    assert [sparsity(prune(layer, share)) for share in (0, 0.37, 0.2, 1)] == [0, 0.37, 0.37, 1]


def test_gradual_pruning_follows_masked_dense_training():
    model = mlp()
    twin = copy.deepcopy(model)
    ours, theirs = (torch.optim.AdamW(m.parameters(), 0.01) for m in (model, twin))
    schedule, seen = GradualPruning(model, 0.9, ours, stop=8, start=2, every=2, exclude=model[4]), []
    for _ in range(10):
        x = torch.randn(16, 40, dtype=torch.float64)
        for m, optimiser in ((model, ours), (twin, theirs)):
            optimiser.zero_grad()
            m(x).square().mean().backward()
            optimiser.step()
        schedule.step()
        for n in (0, 2):
            twin[n].weight.data *= model[n].weight != 0
        assert_close(model.state_dict(), twin.state_dict())
        seen.append(sparsity(model[0]))
    shares = [0.9 * (1 - (1 - done / 6) ** 3) for done in (0, 0, 0, 2, 2, 4, 4, 6, 6, 6)]
    assert seen == pytest.approx(shares, abs=1e-3)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"sparsity": 90}, "from 0 to 1, not 90"),
        ({"sparsity": float("nan")}, "from 0 to 1"),
        ({}, "not None"),
        ({"sparsity": 0.5, "block": (0, 1)}, "two positive integers"),
        ({"sparsity": 0.9, "n_of_m": (2, 4)}, "from 0 to 0.5"),
        ({"n_of_m": (4, 2)}, "n <= m"),
        ({"sparsity": 0.5, "scope": "all"}, "scope"),
        ({"sparsity": 0.5, "exclude": ["head"]}, "can't exclude 'head'"),
        ({"sparsity": 0.5, "exclude": "*"}, "no weight to prune"),
    ],
)
def test_bad_pruning_arguments_change_nothing(arguments, message):
    model = mlp()
    with pytest.raises(ValueError, match=message):
        prune(model, **arguments)
    assert sparse_names(model) == []
