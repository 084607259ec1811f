"""`torch.tensor(number)` stays a number until it is batched, and acts as a tensor all the while."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gapless as gl
from gapless.autobatch.batches import Integer

TABLE = nn.Embedding(9, 3)


def changed_in_place(n):
    x = torch.tensor(n)
    before = TABLE(x)
    x.view(1)[0] += 1
    x += 1
    return before, TABLE(x), x


@pytest.mark.parametrize(
    "fn",
    [
        torch.tensor,
        changed_in_place,
        lambda n: TABLE(torch.tensor(n) if n % 2 else torch.tensor([n])[0]),
        lambda n: "abcdefghi"[torch.tensor(n)] + str(torch.tensor(n)) + f"{torch.tensor(n).numpy()}",
        lambda n: torch.tensor([torch.tensor(n), 2]) * torch.tensor(n) / 2,
        lambda n: TABLE.weight[torch.tensor(n)] + torch.tensor(-(2**63)),
    ],
)
@pytest.mark.filterwarnings("ignore::gapless.SlowPathWarning")
def test_they_give_what_tensors_give(fn):
    found, expected = gl.map(fn, range(6)), list(map(fn, range(6)))
    if isinstance(expected[0], str):
        assert found == expected
    else:
        assert_close(found, expected)


def test_a_group_makes_no_tensor_for_each(monkeypatch):
    made, make = [], Integer.tensor.func
    monkeypatch.setattr(Integer.tensor, "func", lambda self: made.append(self) or make(self))
    rows = gl.map(lambda n: TABLE(torch.tensor(n % 9)), range(100))
    assert len(set(made)) < 5
    (grad,) = torch.autograd.grad(sum(rows[:4]).sum(), TABLE.weight)  # which replays those four
    assert_close(grad, (torch.arange(9) < 4).float()[:, None].expand(9, 3))


def test_one_that_is_too_large_raises():
    with pytest.raises((RuntimeError, ValueError), match=r"[Oo]verflow"):
        gl.map(torch.tensor, [1, 2**70])
