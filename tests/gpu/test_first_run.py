"""The check of a kernel's first run, its fallback, and the choice of tiles."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import gapless as gl
from gapless.cli.doctor import gpu_checks
from gapless.kernels import segment
from tests.oracle import assert_matches_items, offsets_of, randn, run_python

triton = pytest.importorskip("triton")

from gapless.jit import gpu  # noqa: E402
from gapless.kernels import first_run  # noqa: E402
from gapless.kernels.attention.gpu import kernels as attention_kernels  # noqa: E402
from gapless.kernels.segment.gpu import segment_sweep  # noqa: E402


@pytest.fixture(autouse=True)
def cold(tmp_path, monkeypatch):
    monkeypatch.setenv("GAPLESS_CACHE", str(tmp_path))
    for each in first_run.everything():
        monkeypatch.setattr(each, "_verdicts", {})


def count_launches(monkeypatch, kernel, change=lambda tile, arguments: None):
    launches, start = [], kernel.start

    def counted(programs, tile, arguments):
        launches.append(tile)
        change(tile, arguments)
        start(programs, tile, arguments)

    monkeypatch.setattr(kernel, "start", counted)
    return launches


def sums(device):
    x = torch.randn(9, 4, generator=torch.Generator().manual_seed(1))
    found = segment.reduce(x.to(device), offsets_of([2, 7]), "sum")
    assert_close(found.cpu(), torch.stack([x[:2].sum(0), x[2:].sum(0)]))


@pytest.mark.parametrize("name", sorted({each.name for each in first_run.everything() if each.examples}))
def test_every_kernel_passes_its_check_with_every_tile(device, name):
    assert [fault for _, fault in gpu_checks(device, name)] == [None]


def test_a_pass_is_remembered_and_draws_no_random_numbers(device, monkeypatch):
    launches, state = count_launches(monkeypatch, segment_sweep), torch.get_rng_state()
    sums(device)
    assert len(set(launches)) == 2 and torch.equal(state, torch.get_rng_state())
    launches.clear()
    for each in first_run.everything():
        each._verdicts.clear()  # as in a new process
    sums(device)
    assert len(launches) == 1


@pytest.mark.parametrize("fault", ["differs from the reference", "RuntimeError: no compiler"])
def test_a_faulty_kernel_warns_once_and_the_answer_is_right(device, monkeypatch, fault):
    def break_second_tile(tile, arguments):
        if tile.warps == 1 and "compiler" in fault:
            raise RuntimeError("no compiler")
        arguments["OP"] = "mean" if tile.warps == 1 else "sum"

    launches = count_launches(monkeypatch, segment_sweep, break_second_tile)
    with pytest.warns(gl.SlowPathWarning, match=fault) as caught:
        for _ in range(3):
            sums(device)
    assert sum(warning.category is gl.SlowPathWarning for warning in caught) == 1 and len(launches) == 2
    assert fault in dict(gpu_checks(device, "segments"))["segments"]


def test_a_kernel_that_fails_to_build_later_falls_back_too(device, monkeypatch):
    def refuse(tile, arguments):
        raise triton.OutOfResources(2, 1, "shared memory")

    sums(device)
    count_launches(monkeypatch, segment_sweep, refuse)
    with pytest.warns(gl.SlowPathWarning, match="OutOfResources"):
        sums(device)


def test_a_tile_that_does_not_fit_is_passed_over(device, monkeypatch):
    def refuse_first(tile, arguments):
        if tile.warps > 1:
            raise triton.OutOfResources(2, 1, "shared memory")

    count_launches(monkeypatch, segment_sweep, refuse_first)
    sums(device)


@pytest.mark.parametrize("broken", ["attention_forward", "attention_backward_keys"])
def test_gradients_are_right_whichever_half_of_attention_is_faulty(device, monkeypatch, broken):
    def attend(x):
        return F.scaled_dot_product_attention(*[x.to(device).transpose(1, 2)] * 3, is_causal=True).cpu()

    count_launches(monkeypatch, getattr(attention_kernels, broken), lambda _, arguments: arguments.update(scale=9.0))
    with pytest.warns(gl.SlowPathWarning, match="attention"):
        assert_matches_items(attend, randn([5, 2], 2, 4))


def test_the_fastest_tile_is_timed_once_for_all_processes(device, monkeypatch):
    x, offsets, timed = torch.randn(300, 4, device=device), offsets_of([300]), []
    segment.reduce(x, offsets, "sum")
    launches = count_launches(monkeypatch, segment_sweep)

    def time(run):
        run()
        timed.append(launches[-1])
        return launches[-1].warps

    monkeypatch.setattr(gpu, "_LEAST_TUNED", 1)
    monkeypatch.setattr(gpu, "can_time", lambda _: True)
    monkeypatch.setattr(gpu, "_milliseconds", time)
    for rows in (300, 300, 290):
        monkeypatch.setattr(gpu, "_choices", {})
        assert_close(segment.reduce(x[:rows], offsets_of([rows]), "sum")[0], x[:rows].sum(0))
        assert launches[-1].warps == 1 and len(timed) == 2


@pytest.mark.slow
@pytest.mark.long
def test_without_triton_the_cpu_works_and_other_devices_warn_once():
    code = """
import sys, warnings
sys.modules["triton"] = None
import torch, gapless as gl
from gapless.kernels import devices
with warnings.catch_warnings(record=True, action="always") as caught:
    for device in ("cpu", "meta"):
        x = gl.pack([torch.ones(n, 4, device=device) for n in (2, 3)])
        y = torch.nn.functional.scaled_dot_product_attention(x, x, x).softmax(1).sum(1)
        print(y.shape == (2, 4) and (y.is_meta or torch.allclose(y, torch.ones(2, 4))))
print(devices.GPUS, [warning.category.__name__ for warning in caught])
"""
    assert run_python(code).split() == ["True", "True", "set()", "['SlowPathWarning']"]
