"""A parameter's gradient is one product, however many groups use it."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gapless as gl
from gapless.autobatch import weights


class Walker(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.layer, self.matrix = nn.Embedding(9, 6), nn.Linear(6, 6), nn.Parameter(torch.randn(6, 6) / 3)
        self.lstm, self.gru, self.rnn = nn.LSTMCell(6, 6), nn.GRUCell(6, 6, bias=False), nn.RNNCell(6, 6)

    def forward(self, words):
        state, memory = torch.zeros(2, 6, dtype=torch.float64)
        for word in words:
            x = self.words(torch.tensor(word))
            state, memory = self.lstm(x, (self.rnn(x, self.gru(x, state)), memory))
            state = self.layer(state) if state.sum() > 0 else self.matrix @ state @ self.matrix
        return state.square().sum()


@pytest.mark.parametrize("most_posted", [4096, 3])
def test_a_branching_program_gets_the_loops_gradients_from_one_product_each(monkeypatch, most_posted):
    products, multiply = [], weights._Posted.multiply
    monkeypatch.setattr(weights._Posted, "multiply", lambda posted: products.append(multiply(posted)))
    monkeypatch.setattr(weights, "_MOST_POSTED", most_posted)
    model, sentences = Walker().double(), torch.randint(9, (12, 7)).tolist()
    found, expected = sum(gl.map(model, sentences, interleave=True)), sum(map(model, sentences))
    for _ in range(2):
        products.clear()
        grads = (torch.autograd.grad(loss, [*model.parameters()], retain_graph=True) for loss in (found, expected))
        assert_close(*grads)
        assert len(products) == 9 if most_posted > 3 else len(products) > 30
    grads = (torch.autograd.grad(loss, model.matrix, create_graph=True)[0] for loss in (found, expected))
    assert_close(*(torch.autograd.grad(grad.square().sum(), [*model.parameters()]) for grad in grads))


def test_a_weight_that_changes_before_backward_raises():
    layer, x = nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
    loss = sum(gl.map(lambda row: layer(row).sum(), x))
    with torch.no_grad():
        layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_the_last_calls_of_items_that_end_at_different_times_run_together():
    layer, report, kept = nn.Linear(3, 3), gl.MapReport(), {}

    def fn(steps):
        x = torch.ones(3)
        for step in range(steps):
            x = layer(x + kept.get(step, 0))
            x.sum().item()
        kept[steps + 1] = x * (steps == 2)  # later items read one finished item's last call
        return x.cos().sum()

    found = gl.map(fn, [1, 2, 3, 4, 5], interleave=True, report=report)
    kept.clear()
    expected = list(map(fn, [1, 2, 3, 4, 5]))
    assert_close(*([sum(x), *torch.autograd.grad(sum(x[1:]), layer.weight)] for x in (found, expected)))
    kept.clear()
    gl.map(lambda n: ([layer(torch.ones(3)).sum().item() for _ in range(n)], layer.bias.mul(n).cos()), range(1, 9),
           interleave=True, report=(report := gl.MapReport()))  # fmt: skip
    assert not any(name == "cos" for name, _ in report.alone)
