"""Code that takes a compact layer for a dense one gets the masked dense layer's result, or an error that says why."""

import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from tests.pruned import TRAINING_CODE, compacted, mlp, sparse_names, train, with_zeros

REFUSED = {"initialise by rank": "is not the weight's", "Adafactor": "Adafactor needs a weight's rows and columns"}


@pytest.mark.parametrize("density", [0.1, 0.5])
@pytest.mark.parametrize("name", TRAINING_CODE)
def test_the_masked_result_or_a_clear_error(name, density):
    dense, x = with_zeros(mlp(), density), torch.randn(9, 96, dtype=torch.float64)
    model, masks = compacted(copy.deepcopy(dense)), {p: p != 0 for p in dense.parameters() if p.dim() == 2}
    model(x)
    if name in REFUSED:
        with pytest.raises((TypeError, RuntimeError), match=REFUSED[name]):
            TRAINING_CODE[name](model, x)
        return
    for p, mask in masks.items():
        p.register_hook(mask.mul)
    for each in (model, dense):
        TRAINING_CODE[name](each, x)
    for p, mask in masks.items():
        p.data *= mask
    assert_close((model(x), model.state_dict()), (dense(x), dense.state_dict()))


def test_merging_a_dense_update_is_refused():
    layer = compacted(with_zeros(mlp()))[0]
    with pytest.raises(ValueError, match="pruned weights of a sparse layer a value"):
        layer.weight.data += torch.ones(128, 96)


def test_a_state_dict_is_saved_as_plain_tensors(tmp_path):
    dense = with_zeros(mlp())
    state = compacted(copy.deepcopy(dense)).state_dict()
    torch.save(state, tmp_path / "pickled")
    safetensors.torch.save_file(state, tmp_path / "safe")
    for loaded in (
        torch.load(tmp_path / "pickled"),
        safetensors.torch.load_file(tmp_path / "safe"),
        copy.deepcopy(state),
    ):
        assert {type(x) for x in loaded.values()} == {torch.Tensor}
        assert_close(dict(loaded), dict(dense.state_dict()))


def test_a_model_that_version_0_1_pickled_opens():
    saved = torch.load(Path(__file__).parents[1] / "saved" / "pruned-0.1.pt", weights_only=False)
    model = saved["model"]
    assert sparse_names(model) == ["0.weight", "1.weight"]
    assert_close(model(torch.ones(8)), saved["output"])


def test_an_optimisers_checkpoint_from_version_0_1_resumes():
    """Its moments were vectors, as the parameters were."""
    model, x = compacted(with_zeros(mlp())), torch.randn(9, 96, dtype=torch.float64)
    train(model, x, optimiser := torch.optim.Adam(model.parameters()))
    twin, saved = copy.deepcopy(model), copy.deepcopy(optimiser.state_dict())
    for state in saved["state"].values():
        state.update({name: state[name].flatten() for name in ("exp_avg", "exp_avg_sq")})
    (resumed := torch.optim.Adam(twin.parameters())).load_state_dict(saved)
    train(model, x, optimiser)
    train(twin, x, resumed)
    assert_close(twin(x), model(x))


class ByFormula(torch.optim.Optimizer):
    def __init__(self, parameters, formula):
        super().__init__([x for x in parameters if x.dim() == 2], {})
        self.formula = formula

    def step(self, closure):
        closure()
        with torch.no_grad():
            for x in self.param_groups[0]["params"]:
                moment = self.state[x].setdefault("moment", torch.zeros_like(x))
                moment.lerp_(x.grad, 0.1)
                x -= 0.01 * self.formula(moment)


def steps_by(formula, model, x):
    optimiser = ByFormula(model.parameters(), formula)
    for _ in range(2):
        optimiser.step(lambda: (optimiser.zero_grad(), model(x).square().sum().backward()))
    return optimiser


@pytest.mark.parametrize(
    "formula", [lambda g: g @ (g.T @ g), lambda g: g - g.mean(1, keepdim=True), lambda g: g / g.norm(2, 0, True)]
)
def test_any_optimiser_that_needs_the_matrix_is_refused(formula):
    model = compacted(with_zeros(mlp()))
    with pytest.raises(RuntimeError, match="ByFormula needs a weight's rows and columns"):
        steps_by(formula, model, torch.randn(9, 96, dtype=torch.float64))
    assert {type(x.grad) for x in model.parameters()} == {torch.Tensor}


@pytest.mark.parametrize("formula", [torch.sign, lambda g: g / g.norm(), lambda g: torch.max(g, -g) / g.abs().max()])
def test_any_other_optimiser_gets_the_masked_result(formula):
    dense, x = with_zeros(mlp()), torch.randn(9, 96, dtype=torch.float64)
    model = compacted(copy.deepcopy(dense))
    for p in dense.parameters():
        p.register_hook((p != 0).mul)
    optimiser, _ = steps_by(formula, model, x), steps_by(formula, dense, x)
    assert_close(model(x), dense(x))
    assert {type(state["moment"]) for state in optimiser.state.values()} == {torch.Tensor}
