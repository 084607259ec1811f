"""No op is wrong, and every op that has a rule gives right answers: a rule that only raises fails."""

import re

import pytest
import torch
import torch.nn.functional as F

import gapless as gl
from gapless.ragged.dispatch import RULES, name_of
from tests.opinfo import LOOPED, OPS, WRONG, Gapless, outcomes, outcomes_with_a_size
from tests.oracle import assert_matches_items, randn

pytestmark = pytest.mark.slow

# For ops of which torch has no sample that is a batch. x and y are (B, T, 4), and i and j are integers of that shape.
CALLS = """
x.__add__(y), x.__sub__(y), x.__mul__(y), x.__div__(y), x.__truediv__(y), x.__mod__(y), x.__matmul__(y.mT), x.data
i.__floordiv__(j), i.__rfloordiv__(9), i.__and__(j), i.__or__(j), i.__xor__(j), i.__invert__()
i.__lshift__(j), i.__rshift__(j), i.__rlshift__(1), i.__rrshift__(64)
i.__eq__(j), i.__ne__(j), i.__lt__(j), i.__le__(j), i.__gt__(j), i.__ge__(j)
x.__iadd__(y).__isub__(2).__imul__(3).__idiv__(2).__imod__(0.7)
i.__ilshift__(j).__irshift__(1).__ior__(j).__ixor__(5).__iand__(14).__ifloordiv__(j)
x.copy_(y), y.clone().fill_(2), y.clone().masked_fill_(i > 1, 3), F.leaky_relu_(y * 1), F.hardtanh_(y * 1)
F.threshold_(x, 0.1, 2), F.relu_(y * 1), F.rrelu(y), F.rrelu_(y * 1), F.dropout1d(y, 0.5, False)
torch.dropout_(x, 0.5, False), torch.alpha_dropout_(y, 0.5, False)
x.cpu(), x.detach(), x.type(torch.float32), i.type_as(x), torch.complex(x, y).imag
torch.view_as_real(torch.complex(x, y))
torch.broadcast_tensors(x, y[..., :1])[1], x[..., :1].broadcast_to(x.shape), y[..., :1].expand_as(x), x.tile(2)
x.permute(0, 2, 1), x.movedim(1, 2), x.moveaxis(1, 2), x[..., 0].T.T, x[..., 0].H.H, x[..., 0].t().t()
x.reshape(B, -1, 2), x.view(B, T, 2, 2), x[..., 0].ravel().view(B, T)
x.new_zeros(B, T), x.new_ones(B, T), x.new_full((B, T), 2), x.new_empty(B, T).fill_(1), x.new(1).fill_(1) * x
x.new_tensor(y), torch.empty_like(x).fill_(1)
x.gather(2, i), x.scatter(2, y.argsort(2), y), x.scatter_add(2, i, y), x.scatter_reduce(2, i, y, "mean")
x.scatter_(2, y.argsort(2), y).scatter_add_(2, i, y), y.detach().clone().scatter_reduce_(2, i, x.detach(), "sum")
x.__setitem__((..., 0), y[..., 1]), x, y.index_put((i > 1,), ZERO), y.clone().index_put_((i > 1,), ZERO)
torch.vstack([x.transpose(0, 1)] * 2).transpose(0, 1), torch.row_stack([x.transpose(0, 1)] * 2).transpose(0, 1)
F.cross_entropy(x.mT, i[..., 0], reduction="none"), F.nll_loss(x.mT, i[..., 0], reduction="none")
F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), reduction="none"), F.smooth_l1_loss(x, y, reduction="none")
F.soft_margin_loss(x, y.detach(), reduction="none"), F.embedding(i, W), x.nansum(1), x.nanmean(1)
torch.linalg.norm(x, dim=1), x.sum(1).mm(W), torch.addmm(W[0], x[..., :2].sum(1), W[:2]), x[..., 0].mv(W.flatten()[:T])
F.conv1d(x.mT, W[..., None].repeat(1, 1, 2)), F.conv_transpose1d(x.mT, W[..., None].repeat(1, 1, 2))
F.conv3d(x[:, None, None], W[None, None, None, :2]), F.conv_transpose3d(x[:, None, None], W[None, None, None])
F.avg_pool2d(x[:, None], 2), F.lp_pool1d(x.mT, 2, 2), F.lp_pool2d(x[:, None], 2, 2)
torch.slogdet(x.unflatten(2, (2, 2)))[1], torch.special.gammainc(i * 1.0, j), torch.special.gammaincc(i * 1.0, j)
F.lp_pool3d(x[:, None, None], 2, (1, 2, 2))
""".strip().splitlines()
# These give no value for each item, draw random numbers or need a device or a module. They are left to other tests.
MODULES_TESTED_ELSEWHERE = ("tensor", "autograd", "metadata", "recurrent", "multihead")
TESTED_ELSEWHERE = {
    "bernoulli", "normal", "poisson", "uniform", "exponential", "geometric", "log_normal", "cauchy", "random",
    "rand_like", "randn_like", "randint_like", "cuda", "xpu", "pin_memory", "nonzero", "argwhere", "masked_select",
    "ctc_loss", "sparse_linear", "pruned_linear", "contract_tokens",
}  # fmt: skip


def names_of(info):
    """As `name_of` spells them."""
    names = {
        name.removeprefix("nn.functional.").replace(".", "_") for name in (info.name, *(a.name for a in info.aliases))
    }
    return names | {name_of(info.op)}


HAVE_A_RULE = set(map(name_of, RULES))
RULED = {
    name_of(op)
    for op, handler in RULES.items()
    if handler.__module__.split(".")[-1] not in MODULES_TESTED_ELSEWHERE
    and name_of(op).rstrip("_") not in TESTED_ELSEWHERE
} - {name.replace(".", "_") for name in re.findall(r"\.((?:linalg\.|special\.)?\w+)", " ".join(CALLS))}
SAMPLED = {name: [key for key, info in OPS.items() if name in names_of(info)] for name in RULED}
QUICK = {key for keys in SAMPLED.values() for key in keys}  # most others share one route, item by item
WITH_SIZES = ("tril", "var", "sum", "nn.functional.conv_transpose1d")  # in `make test`; the rest run in the long one


@pytest.mark.parametrize("name", sorted(RULED))
def test_an_op_that_has_a_rule_gives_right_answers(name):
    is_in_place = not SAMPLED[name]
    keys = [key for key, info in OPS.items() if name[:-1] in names_of(info)] if is_in_place else SAMPLED[name]
    found = [outcomes(key, Gapless(), limit=6, in_place=is_in_place) for key in keys]
    assert not any(counts[WRONG] for counts in found)
    assert any(counts[LOOPED] for counts in found), "it raises, or needs a line in CALLS"


@pytest.mark.filterwarnings("ignore::gapless.SlowPathWarning", "ignore:To copy construct")
@pytest.mark.parametrize("source", CALLS)
def test_an_op_with_no_sample_gives_right_answers(source):
    weight, sizes = torch.randn(4, 4, dtype=torch.float64), [3, 5, 2]

    def fn(x, y, i, j):
        names = {"x": x, "y": y, "i": i, "j": j, "B": x.size(0), "T": x.size(1), "W": weight, "ZERO": weight[0, 0] * 0}
        return eval(source, {"torch": torch, "F": F, **names})

    integers = [[torch.randint(1, 4, (n, 4)) for n in sizes] for _ in range(2)]
    assert_matches_items(fn, randn(sizes, 4), randn(sizes, 4), *integers)


@pytest.mark.parametrize(
    "source",
    [
        "x.bernoulli()", "torch.normal(x, 1)", "torch.poisson(x)", "x.bernoulli_()", "x.normal_()", "x.uniform_()",
        "x.exponential_()", "x.geometric_(0.5)", "x.log_normal_()", "x.cauchy_()", "x.random_(9)", "torch.rand_like(x)",
        "torch.randn_like(x)", "torch.randint_like(x, 9)",
    ],
)  # fmt: skip
def test_a_random_op_draws_what_it_draws_for_the_real_values(source):
    batch, found = gl.pack([torch.rand(3, 4), torch.rand(5, 4)]), []
    for x in (batch.clone(), batch.values().clone()):
        torch.manual_seed(1)
        found.append(eval(source, {"torch": torch, "x": x}))
    assert torch.equal(found[0], gl.from_packed(found[1], batch.offsets()))


@pytest.mark.parametrize(
    "name",
    [
        name if name in WITH_SIZES else pytest.param(name, marks=pytest.mark.long)
        for name, info in OPS.items()
        if names_of(info) & HAVE_A_RULE
    ],
)
def test_no_rule_takes_a_size_for_the_longest_length(name):
    assert not outcomes_with_a_size(name, limit=10)[WRONG]


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in OPS if name not in QUICK])
def test_no_op_is_silently_wrong(name):
    assert not outcomes(name, Gapless(), limit=6)[WRONG]


def test_the_run_notices_a_wrong_answer():
    class Padding(Gapless):
        def pack(self, items, dim):
            return super().pack(items, dim).padded()

    assert outcomes("softmax", Padding(), limit=6)[WRONG] and outcomes("softmax", Gapless(), limit=6)[LOOPED]


def test_the_run_notices_a_rule_that_always_raises(monkeypatch):
    def refuse(*args, **kwargs):
        raise ValueError

    for op in [op for op in RULES if name_of(op) == "softmax"]:
        monkeypatch.setitem(RULES, op, refuse)
    with pytest.raises(AssertionError, match="it raises"):
        test_an_op_that_has_a_rule_gives_right_answers("softmax")
