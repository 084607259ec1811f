"""Under `accelerate`, a pruned layer keeps its parameters. The same program on the stock model is the oracle."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.ao.pruning import WeightNormSparsifier
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gapless as gl
from gapless.kernels.spmm import cpu, operators
from tests.oracle import assert_matches_items, randn
from tests.pruned import TRAINING_CODE, assert_matches_dense, mlp, with_zeros
from tests.small_models import assert_same_output, batch, small

X = torch.randn(256, 96, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.fixture
def products(monkeypatch):
    """Counts the sparse products, and the weight gradients that are computed only at the nonzeros."""
    counts = {"product": 0, "sampled": 0}

    def counted(name, function):
        def run(*args, **kwargs):
            counts[name] += 1
            return function(*args, **kwargs)

        return run

    for name in ("linear", "convolve", "prepared_linear"):
        monkeypatch.setattr(cpu, name, counted("product", getattr(cpu, name)))
    monkeypatch.setattr(operators, "sampled", counted("sampled", operators.sampled))
    return counts


def twins(model):
    return model, gl.accelerate(copy.deepcopy(model))


def masked(model, amount=0.95):
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            with torch.no_grad():  # so that the model can be copied
                prune.l1_unstructured(layer, "weight", amount)
    return model


def test_parameters_classes_and_the_optimiser_stay_the_users(products):
    model = with_zeros(mlp(), 0.05)
    before = [(name, x, x.shape) for name, x in model.named_parameters()], [type(m) for m in model.modules()]
    gl.accelerate(model)(X)
    after = [(name, x, x.shape) for name, x in model.named_parameters()], [type(m) for m in model.modules()]
    assert before == after and products["product"]
    assert model.state_dict()["0.weight"].data_ptr() == model[0].weight.data_ptr()


@pytest.mark.parametrize("code", TRAINING_CODE.values(), ids=TRAINING_CODE)
def test_training_code_gives_the_stock_result(code):
    results = []
    for model in twins(with_zeros(mlp(), 0.05)):
        torch.manual_seed(1)
        model(X)
        code(model, X)
        results.append((model(X), model.state_dict()))
    assert_close(*results)


def test_a_write_that_torch_does_not_count_is_seen(products):
    stock, fast = twins(with_zeros(mlp(), 0.05).requires_grad_(False))
    for row, value in enumerate((1.5, 5e-324, float("nan"))):
        fast(X)
        for model in (stock, fast):
            array = model[0].weight.numpy()
            array[row, (array[row] == 0).argmax()] = value
        products["product"] = 0
        assert_close(fast[0](X * 1e300), stock[0](X * 1e300), equal_nan=True, rtol=1e-9, atol=0)
        assert products["product"]


def test_zeros_with_no_mask_learn():
    stock, fast = twins(nn.Linear(96, 96).double().apply(lambda layer: nn.init.eye_(layer.weight)))
    for model in (stock, fast):
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            (model(X) - X.flip(1)).square().mean().backward()
            optimiser.step()
    assert_close(fast.weight, stock.weight)
    assert fast.weight.count_nonzero() == 96 * 96


def test_second_derivatives_reach_the_zeros():
    results = []
    for model in twins(with_zeros(mlp(), 0.05)):
        x = X.clone().requires_grad_()
        (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), [model[0].weight, model[2].weight]))
    assert_close(*results)


def test_masked_training_has_sparse_gradients_and_checkpoints_pass_both_ways(products):
    stock, fast = twins(masked(mlp()))
    for model in (stock, fast):
        model[0].weight_orig.data[model[0].weight_mask.bool()] *= torch.arange(int(model[0].weight_mask.sum())) % 2
        checkpoint(model, X, use_reentrant=False).square().sum().backward()
    assert_close(*({name: x.grad for name, x in model.named_parameters()} for model in (fast, stock)))
    assert products["sampled"] >= 2
    other = masked(mlp(), 0.9)
    fast.load_state_dict(other.state_dict())
    stock.load_state_dict(fast.state_dict())
    assert_close([fast(X), stock(X)], [other(X)] * 2)
    prune.remove(fast[0], "weight")
    assert_close(fast(X), other(X))


def test_a_sparsifiers_masks_count_as_masks(products):
    model = mlp()
    sparsifier = WeightNormSparsifier(0.95, (1, 1))
    sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
    sparsifier.step()
    results = []
    for each in twins(model):
        results.append(torch.autograd.grad(each(X).square().sum(), [*each.parameters()]))
    assert_close(*results)
    assert products["sampled"] == 1


def test_lora_trains_and_merges():
    import peft

    results = []
    for model in twins(with_zeros(mlp(), 0.05)):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))
        model(X).sum().backward()
        results.append(([x.grad for x in model.parameters()], model(X), model.merge_and_unload()(X)))
    assert_close(*results)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


LAYERS = {
    "a subclass": (lambda: Doubled(96, 80), (256, 96)),
    "GPT-2's": (lambda: transformers.pytorch_utils.Conv1D(80, 96), (4, 64, 96)),
    "a convolution": (lambda: nn.Conv2d(32, 48, 3, padding=1), (2, 32, 16, 16)),
    "attention": (lambda: nn.TransformerEncoderLayer(96, 2, 128, 0, batch_first=True).eval(), (4, 64, 96)),
}


@pytest.mark.parametrize(("make", "shape"), LAYERS.values(), ids=LAYERS)
def test_each_kind_of_layer_runs_sparse(make, shape, products):
    stock, fast = twins(with_zeros(make().double(), 0.03))
    x = torch.randn(shape, dtype=torch.float64)
    with torch.no_grad():
        fast(x)
    assert products["product"] >= sum(weight.dim() > 1 for weight in stock.parameters())
    assert_matches_dense(pickle.loads(pickle.dumps(fast)), stock, x)
    assert [sorted(vars(m)) for m in gl.restore(fast).modules()] == [sorted(vars(m)) for m in stock.modules()]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_an_encoder_still_gives_zeros_at_its_padding():
    layer = nn.TransformerEncoderLayer(96, 2, 128, batch_first=True)
    stock, fast = twins(with_zeros(nn.TransformerEncoder(layer, 2).eval(), 0.03))
    x, padding = torch.randn(3, 100, 96), torch.arange(100) >= torch.tensor([[100], [30], [70]])
    assert_close(fast(x, src_key_padding_mask=padding), stock(x, src_key_padding_mask=padding))


def test_ragged_batches_and_map(products):
    stock, fast = twins(with_zeros(nn.TransformerEncoderLayer(96, 2, 128, 0, batch_first=True).double(), 0.03))
    items = randn([150, 90], 96)
    assert_matches_items(fast, items, alone=stock)
    with torch.no_grad():
        products["product"] = 0
        assert_close(gl.map(lambda x: fast.linear1(x).sum(0), items), [stock.linear1(x).sum(0) for x in items])
    assert products["product"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_other_dtypes_and_autocast(dtype):
    stock, fast = twins(with_zeros(mlp().float(), 0.02))
    tolerances = {"rtol": 0, "atol": 4 * torch.finfo(dtype).eps}
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(fast(X.float()), stock(X.float()), rtol=0, atol=0.02)
    assert_close(fast.to(dtype)(X.to(dtype)), stock.to(dtype)(X.to(dtype)), **tolerances)


def test_a_replica_uses_its_own_weights():
    layer = gl.accelerate(with_zeros(nn.Linear(96, 80).double(), 0.05))
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = layer.weight * 2, layer.bias * 2
    assert_close(replica(X), layer(X) * 2)


@pytest.mark.slow
def test_it_compiles_and_exports_as_the_stock_model():
    stock, fast = twins(with_zeros(mlp(), 0.05))
    assert_close(torch.compile(fast, fullgraph=True, backend="aot_eager")(X), stock(X))
    assert_close(torch.export.export(fast, (X,)).module()(X), stock(X))


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "relu", "silu", "gelu_new"])
@torch.no_grad()
def test_a_padded_call_runs_packed_and_sparse(activation, products):
    stock, fast = twins(with_zeros(small("bert", "", hidden_act=activation, initializer_range=1.0), 0.1))
    inputs = batch(stock, lengths=(9, 4, 8) * 9)
    fast(**inputs)  # the next call takes a shorter route
    assert_same_output(fast(**inputs), stock(**inputs))
    assert products["product"]
