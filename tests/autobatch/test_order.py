"""Python state, iterables and exceptions behave as in the loop."""

import threading
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gapless as gl
from tests.mapped import BOTH_WAYS, MAY_WAIT, assert_like_the_loop, loop, sequences

pytestmark = MAY_WAIT
LENGTHS = [3, 6, 2, 5, 4]


def test_a_shared_counter_and_a_hook_that_stores_activations():
    layer, items, seen = nn.Linear(4, 4).double(), sequences(LENGTHS, 4), {}
    layer.register_forward_hook(lambda module, inputs, output: seen.update(output=output))

    def trial(mapper):
        stats, order = {"correct": 0}, []

        def run(x):
            stats["correct"] += (layer(x) > 0).sum().item()
            order.append(len(x))
            return seen["output"] * stats["correct"]

        return mapper(run, items), stats, order

    assert_close(trial(gl.map), trial(loop))


def test_the_function_runs_on_the_callers_thread():
    local = threading.local()
    local.scale = 3
    assert_like_the_loop(lambda x: x * local.scale * (x > 0).sum().item(), sequences(LENGTHS, 4))


def test_waits_that_cost_the_batching_are_told_once():
    layer, items = nn.Linear(4, 4).double(), sequences(LENGTHS, 4)

    def decides_late(x):
        return layer(x).sum().item()

    def decides_early(x):
        return layer(layer(layer(x))).tanh() if (x > 0).any() else x

    with warnings.catch_warnings(record=True, action="always") as caught:
        gl.map(decides_late, items, interleave=True)
        gl.map(decides_late, items[:1])
        report = assert_like_the_loop(decides_early, items, parameters=layer.parameters())
        assert not caught and report.groups == 2 * len(items) + 4
        for _ in range(2):
            gl.map(decides_late, items)
    (warning,) = caught
    assert "interleave=True" in str(warning.message) and warning.filename == __file__


def tensor_buffer():
    buffer = torch.zeros(2)
    for n in range(4):
        yield buffer.fill_(n)


def numpy_buffer(convert=torch.from_numpy):
    buffer = np.zeros(2)
    for n in range(4):
        buffer[:] = n
        yield convert(buffer)


def list_buffer():
    buffer = []
    for n in range(4):
        buffer[:] = n, n
        yield buffer


@BOTH_WAYS
@pytest.mark.parametrize("items", [tensor_buffer, numpy_buffer, partial(numpy_buffer, np.asarray), list_buffer])
def test_an_iterable_may_reuse_its_buffer(items, interleave):
    assert gl.map(lambda x: torch.as_tensor(x).sum(), items(), interleave=interleave) == [0, 2, 4, 6]


def test_an_item_that_waits_is_not_overwritten():
    def run(x):
        (torch.ones(1) + 1).item()
        return torch.as_tensor(x).sum()

    assert gl.map(run, tensor_buffer(), interleave=True) == [0, 2, 4, 6]
    for items in (numpy_buffer, partial(numpy_buffer, np.asarray), list_buffer):
        assert gl.map(run, items()) == [0, 2, 4, 6]
        with pytest.raises(RuntimeError, match=r"item 0 was overwritten.*Yield a copy"):
            gl.map(run, items(), interleave=True)


def test_an_iterable_is_read_between_the_calls_and_sees_their_results():
    def trial(mapper):
        made, numbers = [torch.ones(3)], iter(range(9))

        def items():
            while made[-1].sum() < 50:
                yield made[-1] + torch.rand(3)

        torch.manual_seed(0)
        return mapper(lambda x, n: made.append(x * 2 + n) or made[-1], items(), numbers), list(numbers)

    assert_close(trial(gl.map), trial(loop))


@BOTH_WAYS
def test_a_generator_keeps_the_batching(interleave):
    layer, report = nn.Linear(4, 4), gl.MapReport()
    loader = torch.utils.data.DataLoader(torch.randn(12, 4), batch_size=2)
    found = gl.map(layer, (x * 2 for x in loader), interleave=interleave, report=report)
    assert_close(found, [layer(x * 2) for x in loader])
    assert (report.calls, report.groups) == (6, 1)


@BOTH_WAYS
def test_the_first_items_exception_is_the_one_raised(interleave):
    table = nn.Embedding(5, 4)

    def after_waits(n):
        for _ in range(3 - n):
            (torch.ones(1) * n).item()
        raise KeyError(n)

    def when_it_runs(n):
        ids = torch.tensor([9 * (n > 0)])
        if n == 3:
            raise KeyError(n)
        return table(ids + 1 - 1) if n == 1 else table.weight[ids]

    def broken_iterable():
        yield from (0, 1)
        raise OSError

    with pytest.raises(KeyError, match="0"):
        gl.map(after_waits, range(4), interleave=interleave)
    for items in (range(4), broken_iterable()):
        with pytest.raises(IndexError, match="index out of range in self") as caught:
            gl.map(when_it_runs, items, interleave=interleave)
        assert "item 1" in caught.value.__notes__[0]
    with pytest.raises(StopIteration):
        gl.map(next, [iter([1]), iter([])], interleave=interleave)


@BOTH_WAYS
def test_an_item_cannot_catch_another_items_exception(interleave):
    table = nn.Embedding(5, 4)

    def run(n):
        y = table(torch.tensor(9 - 9 * n) + 0)
        try:
            return y.sum().item() if n else None
        except Exception:
            return "caught"

    with pytest.raises(IndexError) as caught:
        gl.map(run, range(2), interleave=interleave)
    assert "item 0" in caught.value.__notes__[0]


@BOTH_WAYS
def test_a_function_transform_inside(interleave):
    def run(x):
        y = x.sin()
        return torch.func.vmap(lambda row: row * y.sum().item())(x.detach())

    assert_like_the_loop(run, sequences(LENGTHS, 4), interleave=interleave)


def test_a_parameter_that_is_given_new_data():
    def trial(mapper):
        weight = nn.Parameter(torch.ones(3))

        def run(x):
            y = (x * weight).detach()
            weight.data = weight.data + 1
            return y

        return mapper(run, torch.ones(4, 3))

    assert_close(trial(gl.map), trial(loop))


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4).double()
        self.register_buffer("shift", torch.zeros(4).double())

    def forward(self, x):
        return self.layer(x).tanh() + self.shift


@torch.no_grad()
@pytest.mark.parametrize("name", ["layer.weight", "shift"])
def test_a_write_through_an_array_that_the_function_makes(name):
    def trial(mapper):
        torch.manual_seed(0)
        model = Shifted()
        target = dict(model.state_dict(keep_vars=True))[name]

        def run(x):
            before = model(x), model(x * 2)
            array = target.detach().numpy()
            array += 1
            during = model(x)
            array -= 0.5
            return *before, during, model(x)

        return mapper(run, sequences(LENGTHS, 4))

    assert_close(trial(gl.map), trial(loop))


@torch.no_grad()
def test_a_write_to_a_buffer_through_an_earlier_array():
    def trial(mapper):
        torch.manual_seed(0)
        model = Shifted()
        array = model.shift.numpy()

        def run(x):
            array[0] += 1
            return model(x)

        return mapper(run, sequences([3, 3, 2, 3], 4))

    assert_close(trial(gl.map), trial(loop))


@torch.no_grad()
def test_a_write_to_a_parameter_through_an_earlier_array_is_refused():
    layer = nn.Linear(512, 4).double()
    array = layer.weight.detach().numpy()
    assert_close(gl.map(layer, items := sequences(LENGTHS, 512)), loop(layer, items))

    def run(x):
        array[0] *= 2
        return layer(x)

    with pytest.raises(RuntimeError, match="changed through a NumPy array"):
        gl.map(run, items)
