"""The shares are compared with counts that are worked out by hand."""

import json

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import gapless as gl
from gapless.measure import waste
from tests.oracle import randn
from tests.products import o3, quick_e3nn
from tests.pruned import tiny_bert


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(waste, "_SECONDS", 0)


def by_name(found):
    return {layer.name: layer for layer in found.layers}


@pytest.mark.parametrize("is_accelerated", [False, True])
def test_a_padded_pruned_bert(is_accelerated):
    model, mask = tiny_bert(), (torch.arange(10) < torch.tensor([10, 2, 4, 4])[:, None]).long()
    zeros = (model.bert.encoder.layer[0].output.dense.weight == 0).double().mean().item()
    kinds = [type(m) for m in (gl.accelerate(model) if is_accelerated else model).modules()]
    found = gl.inspect(model, input_ids=mask * 7, attention_mask=mask)
    layers = by_name(found)
    assert layers["bert.encoder.layer.0.output.dense"][2:6] == pytest.approx((40 * 64 * 32, 0.5, 0.5 * zeros, 0))
    assert layers["bert.encoder.layer.1.attention.self"][2:6] == pytest.approx((400 * 64, 1 - 136 / 400, 0, 0))
    assert layers["classifier"][2:6] == (4 * 32 * 2, 0, 0, 0)
    assert found.lengths == [10, 2, 4, 4] and found.error < 1e-5 and all(min(layer[6:]) > 0 for layer in found.layers)
    assert [type(m) for m in model.modules()] == kinds and model.training
    assert "2 x bert.encoder.layer.*.output.dense" in str(found) and "occupancy of 50%" in str(found)
    assert json.loads(found.to_json())["total"]["multiplications"] == sum(layer[2] for layer in found.layers)


def test_ragged_inputs_to_a_masked_torch_layer():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    prune.l1_unstructured(model.linear1, "weight", 0.75)
    found = gl.inspect(model, gl.pack(randn([6, 2], 8, dtype=torch.float32)))
    assert by_name(found)["linear1"][2:5] == pytest.approx((12 * 128, 1 / 3, 2 / 3 * 0.75))
    assert by_name(found)["self_attn"][2:4] == pytest.approx((12 * 256 + 72 * 16, 1 - (8 * 256 + 40 * 16) / 4224))
    assert found.error is None and found.lengths == [6, 2]


def test_ragged_images_and_attention_by_hand():
    class Model(nn.Conv2d):
        def forward(self, x):
            tokens = super().forward(x).flatten(2).mT
            return tokens @ tokens.mT

    (layer,) = gl.inspect(Model(3, 4, 1), gl.pack(randn([(3, 2, 3), (3, 1, 2)], dtype=torch.float32), (1, 2))).layers
    assert layer[:4] == ("Model", "Model", 12 * 12 + 72 * 4, pytest.approx(1 - (8 * 12 + 40 * 4) / 432))


def test_zero_coefficients_in_a_model_that_needs_autograd():
    class Forces(nn.Module):
        def forward(self, x, y):
            return torch.autograd.grad(self.cross(x.requires_grad_(), y).sum(), x)

    model = Forces()
    with quick_e3nn(torch.float32):
        model.cross = o3.TensorProduct("5x1o", "1o", "5x1e", [(0, 0, 0, "uvu", True)])
    found = gl.inspect(model, torch.randn(7, 15), torch.randn(7, 3))
    assert by_name(found)["cross"][2:6] == pytest.approx((7 * 5 * (27 + 3), 0, 0, 21 / 30))


def test_a_model_with_no_products():
    found = gl.inspect(nn.ReLU(), torch.randn(3))
    assert not found.layers and "0% of the multiplications" in str(found) and "<h1>ReLU" in found.to_html()
