"""`prune(data=...)` and `distill`, against least squares and against pruning by magnitude."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import gapless as gl
from gapless.sparse import refit
from tests.small_models import small
from tests.teachers import correlated, error, perceptron


def both(dense, data, *args, **options):
    """Refitted, and pruned by magnitude."""
    return [gl.sparse.prune(copy.deepcopy(dense), *args, data=each, **options) for each in (data, None)]


def sparsity_of(weight):
    return float((weight.clone() == 0).float().mean())


def test_the_weights_that_stay_are_nearly_the_least_squares_ones():
    dense, x = nn.Linear(24, 6), torch.randn(3000, 24) @ (torch.eye(24) + torch.randn(24, 24) / 8) * torch.rand(24) + 3
    layer, y = gl.sparse.prune(copy.deepcopy(dense), 0.5, data=x.split(700)), dense(x).detach()
    best = []
    for row, keep in enumerate(layer.weight.clone() != 0):
        inputs = torch.cat((x[:, keep], torch.ones(len(x), 1)), 1).double()
        best.append(inputs @ torch.linalg.lstsq(inputs, y[:, row, None].double()).solution)
    assert sparsity_of(layer.weight) == 0.5 and (layer(x) - y).norm() < 1.01 * (torch.cat(best, 1) - y).norm()


@pytest.mark.parametrize(
    "options",
    [{"sparsity": 0.8}, {"sparsity": 0.75, "block": (4, 2)}, {"n_of_m": (1, 4)}, {"sparsity": 0.8, "scope": "global"}],
    ids=str,
)
def test_each_structure_is_kept_and_loses_far_less(options):
    dense, x = perceptron(), correlated(200, 64)
    fitted, plain = both(dense, [correlated(300, 64) for _ in range(4)], **options)
    assert error(fitted, dense, x) < 0.5 * error(plain, dense, x)
    for ours, theirs in zip(fitted[::2], plain[::2], strict=True):
        keep = ours.weight.clone() != 0
        assert sparsity_of(ours.weight) == pytest.approx(sparsity_of(theirs.weight), abs=1e-3)
        if "block" in options:
            assert set(keep.view(-1, 4, keep.size(1) // 2, 2).sum((1, 3)).unique().tolist()) == {0, 8}
        if "n_of_m" in options:
            assert (keep.view(-1, 4).sum(1) == 1).all()


def test_convolutions_with_groups_strides_and_norms():
    dense = nn.Sequential(
        nn.Conv2d(16, 24, 3, padding="same", padding_mode="reflect"),
        nn.ReLU(inplace=True),
        nn.Conv2d(24, 32, (3, 2), stride=2, groups=2, bias=False),
        nn.BatchNorm2d(32),
    ).eval()
    *data, x = (correlated(8, 12, 13, 16, rank=4).permute(0, 3, 1, 2) for _ in range(4))
    fitted, plain = both(dense, data, 0.8)
    assert error(fitted, dense, x) < 0.6 * error(plain, dense, x) and sparsity_of(fitted[2].weight) == pytest.approx(
        0.8, abs=1e-3
    )


def test_torchs_attention_with_a_weight_that_is_used_in_parts():
    dense = nn.TransformerDecoderLayer(32, 4, 48, batch_first=True).eval()
    *data, x = ((correlated(20, 9, 32, rank=5), correlated(20, 7, 32, rank=5)) for _ in range(5))
    fitted, plain = both(dense, data, 0.8)
    assert error(fitted, dense, *x) < 0.5 * error(plain, dense, *x)
    assert sparsity_of(fitted.multihead_attn.in_proj_weight) == pytest.approx(0.8, abs=1e-2)


def test_a_layer_takes_on_the_error_of_its_residual():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.first(x) + nn.functional.dropout(self.second(x), 0.5, self.training).view(x.shape)

    dense, x = Residual().eval(), torch.randn(2000, 32)
    model = copy.deepcopy(dense)
    wishes = {
        f"{name}.weight": refit.Wish(refit.Site(layer, "weight"), sparsity, refit.Structure(), torch.ones(32, 32) > 0)
        for (name, layer), sparsity in zip(model.named_children(), (0.9, 0), strict=True)
    }
    model.load_state_dict(refit.Refit(model, wishes, [refit.Batch.of(x)], lambda: None).new)
    assert sparsity_of(model.first.weight) > 0.89 and error(model, dense, x) < 0.02


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_padding_has_no_say(family):
    dense, ids = small(family, "", initializer_range=0.2), torch.randint(1, 50, (40, 12))
    mask = (torch.arange(12) < torch.randint(4, 13, (40, 1))).long()
    fits = [
        gl.sparse.prune(
            copy.deepcopy(dense), 0.5, data=[{"input_ids": ids.where(mask > 0, pad), "attention_mask": mask}]
        )
        for pad in (0, 7)
    ]
    assert_close(*([x.clone() for x in model.state_dict().values()] for model in fits), atol=1e-4, rtol=0)


def test_ragged_batches_and_what_was_pruned_before():
    dense = perceptron()
    prune.random_unstructured(dense[0], "weight", 0.5)
    gl.sparse.prune(dense[2], 0.3)
    before, unused = [layer.weight.clone() == 0 for layer in dense[::2]], nn.Linear(8, 8)
    dense[1].unused, optimiser = unused, torch.optim.SGD(dense.parameters())
    gl.sparse.prune(dense, 0.75, data=[gl.pack([correlated(n, 64) for n in (90, 200)])], optimizer=optimiser)
    for layer, zeros in zip(dense[::2], before, strict=True):
        assert sparsity_of(layer.weight) == 0.75 and not layer.weight.clone()[zeros].any()
    assert sparsity_of(unused.weight) == 0.75 and len(optimiser.param_groups[0]["params"]) == 4


@pytest.mark.parametrize(
    "data, kind, message",
    [
        ([], ValueError, "no batch"),
        ([torch.randn(20, 64)], ValueError, "at most 20 tokens"),
        ([torch.randn(200, 64), torch.randn(0, 64)], ValueError, "batch 1 of data has no tensor, or is empty"),
        ([torch.randn(200, 64), torch.full((2, 64), torch.nan)], ValueError, "0.weight has a NaN .* batch 1"),
        ([torch.randn(200, 63)], RuntimeError, "batch 0 of data"),
        (torch.randn(200, 64), TypeError, "Put one batch in a list"),
        (["a text"], ValueError, "has no tensor"),
    ],
)
def test_bad_data_is_refused_and_changes_nothing(data, kind, message):
    model = perceptron()
    with pytest.raises(kind, match=message):
        gl.sparse.prune(model, 0.5, data=data)
    assert type(model[0]) is nn.Linear


def test_an_interrupt_leaves_the_model_whole_and_no_thread(monkeypatch):
    model, fitted, calls, threads = perceptron(), refit.fitted, [], threading.active_count()
    state = copy.deepcopy(model.state_dict())

    def interrupted(*arguments):
        if calls:
            raise KeyboardInterrupt
        calls.append(1)
        return fitted(*arguments)

    monkeypatch.setattr(refit, "fitted", interrupted)
    with pytest.raises(KeyboardInterrupt):
        gl.sparse.prune(model, 0.5, data=correlated(400, 64).split(100))
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert threading.active_count() == threads


@pytest.fixture
def steps_for_seconds(monkeypatch):
    """So that a test trains as long on any machine."""
    clock = iter(range(10**6))
    monkeypatch.setattr("gapless.sparse.distillation.time", type("Time", (), {"monotonic": lambda: next(clock)}))


def test_distillation_closes_the_gap_and_keeps_the_zeros(steps_for_seconds):
    dense, data, x = nn.Sequential(perceptron(), perceptron()), correlated(2000, 64).split(100), correlated(200, 64)
    model = gl.sparse.prune(copy.deepcopy(dense), 0.8).train()
    before, zeros = error(model, dense, x), model[0][0].weight.clone() == 0
    gl.sparse.distill(model, gl.freeze(dense), data, minutes=20)
    assert error(model, dense, x) < 0.6 * before and torch.equal(model[0][0].weight.clone() == 0, zeros)
    assert model.training and all(x.grad is None for x in (*model.parameters(), *dense.parameters()))


def test_a_failed_distillation_gives_the_old_weights_back(steps_for_seconds):
    dense, data = perceptron(), [*correlated(900, 64).split(100), torch.full((5, 64), torch.nan)]
    model = gl.sparse.prune(copy.deepcopy(dense), 0.8)
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"(?s)NaN.*batch 9"):
        gl.sparse.distill(model, dense, data, minutes=5)
    assert_close({name: x.clone() for name, x in model.state_dict().items()}, state, rtol=0, atol=0)
