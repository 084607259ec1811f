"""What `gl.map` keeps has a bound, however long it runs."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gapless as gl
from gapless.autobatch import calls, catalog, collector, tape
from tests.mapped import BOTH_WAYS, MAY_WAIT, loop

pytestmark = MAY_WAIT


class Cycle:
    def __init__(self):
        self.me = self


def living_calls():
    gc.collect()
    return sum(type(x) is calls.Call for x in gc.get_objects())


@pytest.fixture
def small_tables(monkeypatch):
    monkeypatch.setattr(catalog, "_MOST_CALLS", 20)
    monkeypatch.setattr(catalog, "_young", {})
    monkeypatch.setattr(catalog, "_old", {})
    monkeypatch.setattr(catalog, "_count", 0)
    monkeypatch.setattr(tape, "_MOST_KEYS", 20)


@BOTH_WAYS
@pytest.mark.usefixtures("small_tables")
def test_many_maps_over_new_shapes_keep_few_calls(interleave):
    model, before = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), living_calls()
    for length in range(1, 200, 2):
        items = [torch.randn(length, 4), torch.randn(length + 1, 4)]
        assert_close(gl.map(model, items, interleave=interleave), loop(model, items))
    assert living_calls() - before <= 40  # of 400


@BOTH_WAYS
@pytest.mark.usefixtures("small_tables")
@torch.no_grad()
def test_one_map_over_new_shapes_keeps_few_calls(interleave):
    items, before, kept = [torch.randn(length).double() for length in range(1, 200)], living_calls(), []

    def run(x):
        if len(x) == len(items):
            kept.append(living_calls() - before)
        return x.sin().sum().item()

    found = gl.map(run, items, interleave=interleave)
    assert kept[0] <= 80  # of 400
    assert_close(found, loop(run, items))


@pytest.mark.usefixtures("small_tables")
def test_a_call_that_stays_in_use_is_inferred_once(monkeypatch):
    inferred, infer = [], calls.Call._infer
    monkeypatch.setattr(calls.Call, "_infer", lambda call: inferred.append(call.name) or infer(call))
    for length in range(1, 100):
        gl.map(lambda x: x.sum().cos(), [torch.ones(length)])
    assert (inferred.count("sum"), inferred.count("cos")) == (99, 1)


@BOTH_WAYS
def test_cycles_are_collected_inside_one_long_item(interleave, monkeypatch):
    monkeypatch.setattr(collector, "_MOST_OBJECTS", 1000)

    def run(_):
        first = weakref.ref(Cycle())
        for _ in range(3000):
            Cycle()
        return first() is None

    assert gl.map(run, range(2), interleave=interleave) == loop(run, range(2)) == [True, True]


@BOTH_WAYS
def test_cycles_are_collected_between_items(interleave, monkeypatch):
    monkeypatch.setattr(collector, "_MOST_SECONDS", 0)
    alive = weakref.WeakSet()

    def run(_):
        alive.add(Cycle())
        return gc.isenabled(), len(alive)

    assert gl.map(run, range(20), interleave=interleave) == [(True, 1)] * 20


@BOTH_WAYS
@torch.no_grad()
def test_a_long_iterable_is_not_held_whole(interleave, monkeypatch):
    monkeypatch.setattr(tape, "_MOST_PENDING", 10)
    references, most = [], 0

    def items():
        nonlocal most
        for n in range(200):
            references.append(weakref.ref(x := torch.full((3,), n)))
            most = max(most, sum(reference() is not None for reference in references))
            yield x

    assert gl.map(torch.sum, items(), interleave=interleave) == list(range(0, 600, 3))
    assert most < 30
