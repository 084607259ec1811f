"""Training steps whose logits wait for the loss, against the stock model."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from gapless.kernels.linear import loss as fused
from gapless.padded.rules import logits as rules
from tests.small_models import batch, small, twins

LENGTHS = pytest.mark.parametrize("lengths", [(4, 9, 1, 7), (10, 10)], ids=["padded", "whole"])


@pytest.fixture
def rows(monkeypatch):
    """Of each product with the vocabulary."""
    found, linear = [], fused.linear
    for module in (fused, rules):
        monkeypatch.setattr(module, "linear", lambda x, *rest: found.append(x.shape[:-1].numel()) or linear(x, *rest))
    return found


def labelled(model, lengths=(4, 9, 1, 7)):
    """The first three tokens are a prompt."""
    inputs = batch(model, lengths=lengths)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    labels[:, :3] = -100
    return inputs | {"labels": labels}


def assert_same_step(stock, fast, loss_of, tolerance=1e-4):
    def step(model):
        model.zero_grad()
        (loss := loss_of(model)).backward()
        return [loss, *(x.grad for x in model.parameters())]

    assert_close(step(fast), step(stock), rtol=tolerance, atol=tolerance)


@LENGTHS
@pytest.mark.parametrize("family, head", [("llama", "ForCausalLM"), ("gpt2", "ForCausalLM"), ("bert", "ForMaskedLM")])
def test_only_labelled_tokens_get_logits(family, head, lengths, rows):
    stock, fast, _ = twins(small(family, head))
    inputs = labelled(stock, lengths)
    assert_same_step(stock, fast, lambda model: model(**inputs).loss)
    assert rows == [(inputs["labels"] != -100).sum()]


def test_a_sum_in_several_parts_and_its_second_derivative(rows, monkeypatch):
    monkeypatch.setattr(fused, "_MOST_LOGITS", 0)
    monkeypatch.setattr(fused, "_LEAST_ROWS", 3)
    stock, fast, _ = twins(small("llama", "ForCausalLM"))
    inputs = labelled(stock)
    assert_same_step(stock, fast, lambda model: model(**inputs, num_items_in_batch=torch.tensor(30)).loss)
    assert rows == [4, 4, 3]
    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((7, 3), (5, 3), (5,))]
    labels = torch.randint(5, (7,))
    assert torch.autograd.gradcheck(lambda *x: fused.summed_loss(*x, labels), operands, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda *x: fused.summed_loss(*x, labels), operands)


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


@LENGTHS
@pytest.mark.parametrize(
    "use", [lambda x: x[:2, :2].square().sum(), torch.sum, Squares.apply], ids=["real", "all", "own"]
)
@pytest.mark.filterwarnings("ignore:.*the padding of its outputs is read")
def test_the_logits_serve_a_second_loss_and_are_not_put_off_again(use, lengths, rows):
    stock, fast, _ = twins(small("gpt2", "ForCausalLM"))
    inputs = labelled(stock, lengths)

    def loss_of(model):
        output = model(**inputs)
        return output.loss + use(output.logits) / 50

    assert_same_step(stock, fast, loss_of)
    rows.clear()
    assert_same_step(stock, fast, loss_of)
    assert not rows


@pytest.mark.parametrize("padding", ["exact", "zeros"])
def test_logits_that_are_read_after_the_step_have_the_old_weights(padding):
    stock, fast, _ = twins(small("llama", "ForCausalLM"), padding=padding)
    inputs = labelled(stock)
    output, real = fast(**inputs), inputs["attention_mask"].bool()
    output.loss.backward()
    torch.optim.AdamW(fast.parameters(), lr=1, fused=True).step()
    with torch.no_grad():
        assert_close(output.logits[real], stock(**inputs).logits[real])
    if padding == "zeros":
        assert not output.logits[~real].any()
    else:
        with pytest.raises(RuntimeError, match="the weights have changed"):
            output.logits.sum().item()


def test_mixed_precision_casts_the_logits_without_computing_them(rows):
    stock, fast, _ = twins(small("llama", "ForCausalLM"))
    inputs = labelled(stock)
    with torch.autocast("cpu"):
        found, expected = fast(**inputs), stock(**inputs)
    logits = found.logits.float()
    assert rows == [11] and (found.logits.dtype, found.loss.dtype) == (expected.logits.dtype, expected.loss.dtype)
    assert_close([found.loss, logits + 0], [expected.loss, expected.logits.float()], rtol=0, atol=5e-3)
    assert logits.requires_grad and logits.dtype == torch.float32


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: F.cross_entropy(x[:, :-1].contiguous().flatten(0, 1), y[:, 1:].flatten()),
        lambda x, y: F.cross_entropy(x.view(-1, 50), y.view(-1), label_smoothing=0.1),
        lambda x, y: F.cross_entropy(x.view(-1, 50), y.view(-1), reduction="none").square().sum(),
        lambda x, y: F.cross_entropy(x.view(-1, 50), y.view(-1), torch.arange(50.0)),
        lambda x, y: F.cross_entropy(x.flip(-1).tanh().mT, y),
        lambda x, y: F.cross_entropy(x.mul_(2).view(-1, 50), y.view(-1)),
        lambda x, y: Squares.apply(x[:2, :2]),
    ],
)
def test_other_losses(loss):
    stock, fast, report = twins(small("gpt2", "ForCausalLM"))
    inputs = labelled(stock)
    for model in (stock, fast):
        model.loss_function = lambda logits, labels, **_: loss(logits, labels)
    assert_same_step(stock, fast, lambda model: model(**inputs).loss)
    assert report.packed_calls == 1


def test_bad_labels_and_none():
    _, fast, _ = twins(small("llama", "ForCausalLM"))
    inputs = labelled(fast, (10, 10))
    assert fast(**inputs | {"labels": torch.full((2, 10), -100)}).loss.isnan()
    for label in (50, -1):
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            fast(**inputs | {"labels": torch.full((2, 10), label)})


def test_the_loss_alone_keeps_no_copy_of_the_weight():
    _, fast, _ = twins(small("llama", "ForCausalLM"))
    gc.disable()
    try:
        output = fast(**labelled(fast))
        copy, loss = weakref.ref(output.logits._value.operands[1]), output.loss
        del output
        assert copy() is None and loss.requires_grad
    finally:
        gc.enable()
