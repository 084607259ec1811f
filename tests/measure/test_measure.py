"""The measurements, and the benchmark harness that stands on them."""

import importlib
import pkgutil

import pytest
import torch

from benchmarks import report, suites
from benchmarks.harness import OURS, Case, Contender, judge, measure, speedup
from gapless.measure import interleave, peak_bytes


def test_peak_memory_counts_what_is_held_at_once_above_the_start():
    before = torch.empty(10**6, dtype=torch.uint8)

    def run():
        first = torch.empty(3000, dtype=torch.uint8)
        torch.empty(5000, dtype=torch.uint8)
        return torch.empty(1000, dtype=torch.uint8), first, before

    assert peak_bytes(run)[0] == 8000


def test_runs_are_interleaved_in_a_rotating_order():
    order = []
    times = interleave({name: lambda name=name: order.append(name) for name in "abc"}, rounds=3)
    assert "".join(order) == "abcbcacab" and [len(each) for each in times.values()] == [3, 3, 3]


def test_peers_that_are_absent_failing_or_wrong_show_as_such():
    def giving(value):
        return lambda: Contender(lambda: torch.full((2,), value), lambda result: [result])

    contenders = {
        "baseline": giving(1.0),
        "absent": lambda: __import__("no_such_peer"),
        "failing": lambda: Contender(lambda: 1 / 0),
        "wrong": giving(torch.nan),
        OURS: giving(1.0),
    }
    results = measure(Case("", contenders, budget=0), "cpu")
    targets = [judge(speedup(peers, 1e-9), results) for peers in ("absent", ["wrong", "baseline"])]
    assert [target["met"] for target in targets] == [None, True]
    table = report.markdown(
        {"name": "", "note": "", "results": {k: vars(v) for k, v in results.items()}, "targets": targets}
    )
    assert all(text in table for text in ("not installed (no_such_peer)", "failed: ZeroDivisionError", "wrong answer"))


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(suites.__path__)])
def test_every_benchmark_file_loads_without_its_peers(name):
    cases = importlib.import_module(f"{suites.__name__}.{name}").CASES
    assert cases and all(map(callable, cases.values()))
