"""`freeze(model, int8=True)`, against the stock model."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gapless as gl
from gapless.kernels.int8 import Int8Weights
from tests.generators import inputs_for, lively
from tests.kernels.test_int8 import distance


def rounded_weights(model):
    weights = {name: getattr(x, "matrix", None) for name, x in model.named_parameters()}
    return {name: x.format.is_sparse for name, x in weights.items() if isinstance(x, Int8Weights)}


@pytest.mark.parametrize("sparsity, dtype", [(0, torch.float32), (0.8, torch.float32), (0, torch.bfloat16)])
@torch.no_grad()
def test_an_encoder_is_close_and_its_items_are_independent(sparsity, dtype):
    model = nn.Sequential(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), nn.Linear(64, 3)).eval().to(dtype)
    if sparsity:
        gl.sparse.prune(model[0], sparsity)
    report, items = gl.FreezeReport(), [torch.randn(n, 64).to(dtype) for n in (5, 70, 20)]
    fast = gl.freeze(model, int8=True, example=items[0][None], report=report)
    assert list(rounded_weights(fast).values()) == [bool(sparsity)] * 4 and not rounded_weights(gl.freeze(model))
    for found, item in zip(fast(gl.pack(items)).unbind(), items, strict=True):
        assert 1e-4 < distance(found, model(item[None])[0]) < 0.03
        assert distance(found, fast(item[None])[0]) < (2e-3 if dtype == torch.float32 else 0.02)
    if dtype == torch.float32:  # on a CPU with AMX, torch runs a narrow layer in bf16
        assert not report.eager_calls and not any(program.torch_ops for program in report.programs)


@torch.no_grad()
def test_a_copy_has_the_same_numbers_and_a_state_dict_the_weights_that_they_stand_for():
    model, x = (
        nn.Sequential(nn.Linear(70, 40), nn.BatchNorm1d(40), nn.GELU(), nn.Linear(40, 33)).eval(),
        torch.randn(9, 70),
    )
    model[1].running_var.uniform_(0.1, 3)
    fast = gl.freeze(gl.freeze(model), int8=True)
    assert distance(fast(x), model(x)) < 0.03 and distance(fast[0](x), model[0](x)) < 0.03
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), gl.freeze(fast, int8=True)):
        assert_close(twin(x), fast(x), rtol=0, atol=0)
    assert 1e-4 < distance(fast.state_dict()["0.weight"], model[0].weight) < 0.02


@pytest.mark.parametrize("family, dtype", [("gpt2", torch.float32), ("llama", torch.bfloat16)])
def test_generation_runs_in_int8_with_a_tied_head_too(family, dtype):
    stock = lively(family, tie_word_embeddings=True).to(dtype)
    fast, inputs = gl.freeze(stock, int8=True), inputs_for(stock)
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    found, expected = (model.generate(**inputs, **options).logits[0] for model in (fast, stock.float()))
    assert fast.generate.tally.packed and "lm_head.weight" in rounded_weights(fast)
    assert 1e-3 < distance(found, expected) < 0.1
    assert_close(fast.get_input_embeddings().weight.float(), stock.get_input_embeddings().weight)


def test_a_weight_that_is_not_finite_is_named():
    model = nn.Sequential(nn.Linear(40, 40))
    model[0].weight.data[3, 4] = torch.inf
    with pytest.raises(ValueError, match=r"0\.weight has a NaN or an infinity"):
        gl.freeze(model, int8=True)
