"""The front door: parts, the report, the example's check, undoing, and other packages' additions."""

import copy
import io
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import gapless as gl
from gapless.adapters import custom
from gapless.ragged import dispatch
from tests.oracle import assert_matches_items, randn
from tests.products import o3, quick_e3nn
from tests.pruned import tiny_bert, with_zeros

BATCH = {
    "input_ids": torch.tensor([[5, 6, 7, 8], [9, 4, 0, 0]]),
    "attention_mask": torch.tensor([[1] * 4, [1, 1, 0, 0]]),
}


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        with quick_e3nn(torch.float32):
            self.product = o3.FullyConnectedTensorProduct("0e+1o", "1o", "2x1o+1e")
        self.text = tiny_bert()

    def forward(self, input_ids, attention_mask):
        logits = self.text(input_ids, attention_mask).logits
        return self.product(logits.repeat(1, 2), logits[:, [0, 1, 0]].sin())


def structure(model):
    return [(name, type(m).__name__, list(m._parameters), sorted(vars(m))) for name, m in model.named_modules()]


def reported(model, **options):
    gl.accelerate(model, report=(report := gl.AccelerateReport()), **options)
    return report


@pytest.fixture(autouse=True)
def no_additions_stay(monkeypatch):
    monkeypatch.setattr(custom, "ADAPTERS", [])
    rules, elementwise = dict(dispatch.RULES), set(dispatch.ELEMENTWISE)
    yield
    dispatch.RULES.clear()
    dispatch.RULES.update(rules)
    dispatch.ELEMENTWISE.update(elementwise)


def test_one_call_applies_every_part_and_a_second_changes_nothing():
    model = Everything().eval()
    expected, report = model(**BATCH), reported(model, example=BATCH)
    assert {entry.part for entry in report.changed} == {"ragged", "sparse", "equivariant"} and 0 <= report.error < 1e-5
    assert "classifier" not in str(report)
    assert "changed (ragged) text: " in str(report) and "x text.bert.encoder.layer.*.output.dense" in str(report)
    before, parameters, forward = structure(model), list(model.parameters()), model.text.forward
    assert reported(model).changed == report.changed and structure(model) == before and model.text.forward is forward
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert_close(model(**BATCH), expected)


@pytest.mark.parametrize("parts", ["ragged", ["sparse"], ("equivariant", "ragged")], ids=str)
def test_parts_limit_it(parts):
    assert {entry.part for entry in reported(Everything(), parts=parts).changed} == set(
        [parts] if type(parts) is str else parts
    )


def test_an_unknown_part_is_named_before_anything_changes():
    model = Everything()
    before = structure(model)
    with pytest.raises(ValueError, match=r"no part 'padding'. Choose from 'dense', 'equivariant', 'ragged', 'sparse'"):
        gl.accelerate(model, parts=["sparse", "padding"])
    assert structure(model) == before


@pytest.mark.parametrize("through", ["itself", "a copy", "a file"])
def test_restore_gives_the_stock_model_with_its_trained_weights(through):
    stock = Everything().eval()
    model = gl.accelerate(copy.deepcopy(stock))
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    model(**BATCH).sum().backward()
    optimiser.step()
    expected = model(**BATCH)
    if through == "a file":
        torch.save(model, file := io.BytesIO())
        model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model = gl.restore(copy.deepcopy(model) if through == "a copy" else model)
    assert [entry[:3] for entry in structure(model.text)] == [entry[:3] for entry in structure(stock.text)]
    assert "forward" not in vars(model.text) and not any("gapless" in type(m).__module__ for m in model.modules())
    stock.load_state_dict(model.state_dict())
    assert_close([model(**BATCH), stock(**BATCH), gl.accelerate(model)(**BATCH)], [expected] * 3)
    if through == "itself":
        assert all(a is b for a, b in zip(optimiser.param_groups[0]["params"], model.parameters(), strict=True))


def test_restore_leaves_other_parts_and_what_the_user_made_sparse():
    model = nn.ModuleList([tiny_bert(), gl.sparse.prune(nn.Linear(9, 9), 0.8)])
    gl.restore(gl.accelerate(model), parts="ragged")
    assert "forward" not in vars(model[0]) and "forward" in vars(model[0].bert.encoder.layer[0].output.dense)
    gl.restore(model)
    assert [type(m) for m in model.modules()].count(gl.sparse.SparseLinear) == 1


def test_restore_brings_back_masks_ties_and_the_fused_encoder():
    model = with_zeros(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2))
    model.layers[1].linear2.weight = model.layers[0].linear2.weight
    prune.random_unstructured(model.layers[0].linear1, "weight", 0.5)
    x, state = torch.randn(2, 3, 8), copy.deepcopy(model.state_dict())
    expected = model(x)
    gl.restore(gl.accelerate(model))
    assert model.use_nested_tensor and model.layers[1].linear2.weight is model.layers[0].linear2.weight
    assert model.state_dict().keys() == state.keys()
    assert torch.equal(model.layers[0].linear1.weight_mask, state["layers.0.linear1.weight_mask"])
    assert_close(model(x), expected)


def test_checkpoints_pass_both_ways(tmp_path):
    model = gl.accelerate(tiny_bert().eval())
    model.save_pretrained(tmp_path)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert_close(stock(**BATCH).logits, model(**BATCH).logits)
    model.load_state_dict((other := tiny_bert().eval()).state_dict())
    assert_close(model(**BATCH).logits, other(**BATCH).logits)


@pytest.mark.parametrize("example", [BATCH, tuple(BATCH.values()), BATCH["input_ids"]], ids=["named", "tuple", "one"])
def test_the_example_is_compared_at_real_positions_and_leaves_no_trace(example):
    model = tiny_bert().bert.train()
    state = torch.get_rng_state()
    assert reported(model, example=example).error < 1e-5
    assert model.training and torch.equal(state, torch.get_rng_state())


def test_an_example_whose_answer_changes_raises_and_restores():
    gl.register_adapter(
        "leaky", nn.LeakyReLU, lambda m: setattr(m, "negative_slope", 1), lambda m: setattr(m, "negative_slope", 0)
    )
    model = nn.Sequential(with_zeros(nn.Linear(9, 9)), nn.LeakyReLU(0))
    with pytest.raises(ValueError, match=r"output 0 for the example, of shape \(4, 9\), moved by"):
        gl.accelerate(model, example=torch.randn(4, 9))
    assert "forward" not in vars(model[0]) and model[1].negative_slope == 0


def test_an_example_that_does_not_fit_fails_before_anything_changes():
    model = with_zeros(nn.Linear(9, 9))
    with pytest.raises(RuntimeError, match="shapes"):
        gl.accelerate(model, example=torch.randn(4, 8))
    assert "forward" not in vars(model)


def test_a_report_takes_the_place_of_warnings():
    with warnings.catch_warnings(action="error"):
        assert "no Hugging Face model" in reported(nn.ReLU()).skipped[0].what
    with pytest.warns(UserWarning, match="left Linear as it was: it has nothing for these parts"):
        gl.accelerate(with_zeros(nn.Linear(9, 9)), parts="ragged")


def test_a_registered_adapter_runs_once_and_is_undone():
    calls = []

    def adapt(module):
        if module.inplace:
            raise NotImplementedError("it works in place.")
        calls.append("adapt")
        return "it is tagged"

    gl.register_adapter("tags", nn.ReLU, adapt, lambda module: calls.append("restore"))
    model = nn.Sequential(nn.ReLU(), nn.ReLU(True))
    before = structure(model)
    for _ in range(2):
        report = reported(model, parts="tags")
        assert (report.changed, report.skipped) == (
            [("tags", "0", "it is tagged")],
            [("tags", "1", "it works in place")],
        )
    assert structure(gl.restore(gl.restore(model))) == before and calls == ["adapt", "restore"]
    with pytest.raises(ValueError, match="a name of its own"):
        gl.register_adapter("sparse", nn.ReLU, adapt, adapt)


def test_a_registered_rule_keeps_another_packages_operator_packed():
    @torch.library.custom_op("another_package::centre", mutates_args=())
    def centre(x: torch.Tensor) -> torch.Tensor:
        return x - x.mean(-1, keepdim=True)

    @gl.register_rule(torch.ops.another_package.centre, torch.tanh)
    def per_token(op, x):
        calls.append(op)
        return gl.from_packed(op(x.values()), x.offsets())

    calls = []
    with torch.no_grad():
        assert_matches_items(lambda x: torch.tanh(centre(x)), randn([3, 0, 5], 4))
    assert len(calls) == 2
    with pytest.raises(TypeError, match="the ops themselves"):
        gl.register_rule("tanh")
