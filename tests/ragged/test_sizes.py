"""A ragged size stands for each item's own, and never passes for the longest."""

import gc
import math
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch import nn
from torch.testing import assert_close

import gapless as gl
from gapless.ragged.stand_ins import Prefix
from gapless.ragged.watch import SizeMode
from gapless.torch_private import has_mode
from tests.oracle import assert_matches_items, lengths, randn, run_python

NAMES = {"torch": torch, "F": F, "math": math}
EACH_ITEMS_OWN = """
x.sum(1) * (1.0 / T), x.sum(1) * T**-0.5, x * (T * 0.5), x.sum(1) / torch.tensor(T)
x + table[-T:], x + table[T - 1], x + table[1 : T + 1].flip(0), x + table[: 2 * T : 2]
x * table[:T].softmax(0), x - table[:T].mean(0), x @ table[:T].T, x * table[:T].sum()
x * torch.arange(T).flip(0)[:, None], x * (torch.arange(T) / T)[:, None], x[:, torch.arange(T).flip(0)]
x * torch.linspace(0, 1, T)[:, None], x * torch.hann_window(T)[:, None]
torch.ones(B, T).sum(1), torch.full((B,), T), torch.zeros(B, T, 2), torch.arange(T).expand(B, -1) * 1
x + F.interpolate(table.T[None], size=T, mode="linear").mT
x + F.interpolate(table[None, None], size=(T, 4), mode="bicubic")[0]
torch.add(x.sum(1), x.mean(1), alpha=T), torch.eye(T, dtype=x.dtype).flip(0) @ x
torch.ones(T, T, dtype=x.dtype).tril() @ x, x * torch.ones(T, T).tril().mean(1, keepdim=True)
x * math.ceil(T / 2), x * math.prod(x.shape[1:]), x * (2 if T > 0 else 3), x * min(T, 99)
"""


@pytest.mark.filterwarnings("ignore::gapless.SlowPathWarning")
@pytest.mark.parametrize("source", EACH_ITEMS_OWN.strip().splitlines())
@settings(max_examples=6)
@given(sizes=lengths(shortest=1))
def test_a_size_gives_each_item_its_own_answer(source, sizes):
    table = torch.randn(20, 4, dtype=torch.float64, requires_grad=True)

    def fn(x):
        return eval(source, {**NAMES, "x": x, "table": table, "B": x.size(0), "T": x.size(1)})

    assert_matches_items(fn, randn(sizes, 4), parameters=[table])


ONE_NUMBER = ["1 if T > 3 else 0", "list(range(T))", "min(T, 4)", "math.log(T)", "int(T)", "[0] * T", "float(T)"]


@pytest.mark.parametrize("source", [*ONE_NUMBER, "x.shape.numel()", "torch.arange(T).tolist()", "len(table[:T])"])
def test_one_number_is_refused_if_the_items_disagree(source):
    x = gl.pack(randn([2, 5, 3], 4))
    with pytest.raises(ValueError, match=r"x\.max_length"):
        eval(source, {**NAMES, "x": x, "T": x.size(1), "table": torch.ones(9)})


@pytest.mark.parametrize("source", ONE_NUMBER)
def test_one_number_is_given_if_the_items_agree(source):
    assert eval(source, {**NAMES, "T": gl.pack(randn([5, 5], 4)).size(1)}) == eval(source, {**NAMES, "T": 5})


def test_a_refusal_names_the_line():
    x = gl.pack(randn([2, 5], 4))
    with pytest.raises(ValueError, match=r"from 2 to 5 .*test_sizes.py:\d+: steps = range\(x.size\(1\)\)"):
        steps = range(x.size(1))
        assert not steps


@pytest.mark.parametrize("source", ["x.sum() / T", "x.view(-1, 4) / T"])
def test_a_size_with_no_items_to_meet_is_refused(source):
    x = gl.pack(randn([2, 5, 3], 4))
    with pytest.raises(ValueError, match=r"x\.lengths\(\)"):
        eval(source, {"x": x, "T": x.size(1)})


def test_max_length_is_a_plain_int():
    x = gl.pack(randn([2, 5, 3], 4))
    assert type(x.max_length) is int and x.max_length == 5 and x.size(0) * x.size(1) == 10
    assert gl.pack(randn([(2, 7), (5, 1)])).max_length == 7


def test_positions_and_causal_masks_are_one_tensor_for_all_items():
    T, places = gl.pack(randn([2, 5, 3], 4)).size(1), nn.Embedding(9, 4)
    made = [
        places(torch.arange(T)),
        places.weight[None, :T] * 2,
        torch.ones(T, T, dtype=torch.bool).tril().triu(-2),
        nn.Transformer.generate_square_subsequent_mask(T),
        torch.outer(torch.arange(T), torch.rand(2).long()).cos(),
    ]
    assert all(type(dense) is Prefix for dense in made)


def test_a_dense_tensor_that_all_items_share_is_not_written_with_a_size():
    table, T = torch.zeros(9), gl.pack(randn([2, 5], 4)).size(1)
    with pytest.raises(ValueError, match="all of them share"):
        table[:T] = 1
    with pytest.raises(ValueError, match="all of them share"):
        table[:T].add_(1)
    assert not table.any()


def test_other_ops_are_watched_only_while_a_size_is_held():
    gc.collect()
    x = gl.pack(randn([2, 5], 4))
    x.sum(1), torch.ones(1)
    assert not has_mode(SizeMode)
    with torch.device("meta"):
        size = x.size(1)
    assert has_mode(SizeMode) and torch.ones(2, size).sum() is not None
    assert torch.empty(1).is_cpu
    del size
    torch.set_default_device("cpu")
    size = x.size(1)
    torch.set_default_device(None)
    del size
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_size_on_another_thread_is_right_or_refused():
    x, found = gl.pack(randn([2, 5], 4)), []
    size, table = x.size(1), torch.randn(9, 4, dtype=torch.float64)

    def use():
        found.append(x * size)
        with pytest.raises(ValueError, match="ragged size"):
            table[:size]
        found.append(x.sum(1) * 2 / size)
        found.append(x + table[-x.size(1) :])

    thread = threading.Thread(target=use)
    thread.start()
    thread.join()
    assert_close(found[0].unbind(), tuple(item * len(item) for item in x))
    assert_close(found[1], x.mean(1) * 2)
    assert_close(found[2].unbind(), tuple(item + table[-len(item) :] for item in x))


@pytest.mark.slow
def test_torch_is_changed_only_by_the_first_batch_and_works_after_it():
    run_python("""
import torch
stock = torch.tensor, vars(torch.autograd.Function)["apply"]
import gapless as gl
assert stock == (torch.tensor, vars(torch.autograd.Function)["apply"])
size = gl.pack([torch.ones(2), torch.ones(3)]).size(1)

class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)

def f(x):
    return Double.apply(x) + torch.tensor([1.0]) + torch.as_tensor(x) + torch.Tensor([0])

for held in (size, None):
    size = None
    assert torch.compile(f, backend="aot_eager", fullgraph=True)(torch.ones(1, requires_grad=True)) == 4
    assert torch.jit.CompilationUnit("def f(): return torch.tensor([2])\\n").f() == 2
    with torch.device("meta"):
        assert torch.tensor([1]).is_meta and torch.as_tensor([1]).is_meta
""")


def test_a_weight_with_as_many_rows_as_the_batch_is_not_taken_for_one():
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(3, 3))
            self.register_buffer("basis", torch.randn(3, 3))

        def forward(self, x):
            return x @ (self.weight.T / x.size(1)), x @ (self.basis / x.size(1)), x.sum(1).tanh() / x.size(1)

    model = Mixer().double()
    assert_matches_items(model, randn([2, 5, 4], 3), parameters=model.parameters())


def test_an_items_nan_stays_out_of_the_others_gradients():
    def spread(x):
        return (x.sum((1, 2)).tanh()[:, None] * torch.arange(x.size(1))).var(1)

    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert_matches_items(spread, randn([3, 1, 4], 2))


def test_a_length_of_one_broadcasts_against_another_batchs_static_dim_or_is_refused():
    items = [torch.randn(1, 4), torch.randn(1, 4)]
    x = gl.pack(items)
    for found, item in zip(torch.maximum(x, x @ x.mT), items, strict=True):
        assert_close(found, torch.maximum(item, item @ item.T))
    x = gl.pack([torch.randn(1, 3), torch.randn(3, 3)])
    with pytest.raises(ValueError, match="item 0 has length 1"):
        x + x @ x.mT
