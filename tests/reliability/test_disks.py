"""Processes that share a folder, are killed while they write, or find the disk full."""

import errno
import os
import resource
import signal

import pytest
import torch
from torch import nn

import gapless as gl
from gapless.jit import compiler
from tests.reliability.isolation import Child, isolated, limited, processes


@pytest.fixture
def cold_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("GAPLESS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compilations(start=None):
    """Runs a kernel, checks its answer, and counts what was compiled for it."""
    calls, real = [], compiler._optimised
    compiler._optimised = lambda *args: calls.append(1) or real(*args)
    items = [torch.randn(3, 4), torch.randn(5, 4)]
    if start:
        start.wait(120)
    torch.testing.assert_close(gl.pack(items).sum(1), torch.stack([item.sum(0) for item in items]))
    return len(calls)


def with_room_for_100_bytes(is_fatal, body, *args):
    """A write past the limit fails or, where Python's ignoring of the signal is undone, kills the process there."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_fatal else signal.SIG_IGN)
    with limited(resource.RLIMIT_FSIZE, 100):
        return body(*args)


def test_eight_processes_fill_one_cold_cache(cold_cache):
    start = processes.Barrier(8)
    children = [Child(compilations, start) for _ in range(8)]
    counts = [child.result() for child in children]
    assert [entry.suffix for entry in cold_cache.iterdir()] == [".kernel"] * max(counts) != []
    assert isolated(compilations) == 0


def test_a_kill_in_a_cache_write_costs_one_recompile(cold_cache):
    with pytest.raises(ChildProcessError, match="SIGXFSZ"):
        isolated(with_room_for_100_bytes, True, compilations)
    assert [(entry.suffix, entry.stat().st_size) for entry in cold_cache.iterdir()] == [(".draft", 100)]
    assert isolated(compilations) == 1 and isolated(compilations) == 0


def test_a_full_disk_costs_the_cache_nothing_but_recompiles(cold_cache):
    assert isolated(with_room_for_100_bytes, False, compilations) == 1 and not list(cold_cache.iterdir())


@pytest.fixture
def saved(tmp_path):
    gl.sparse.save(nn.Linear(9, 9), tmp_path / "model")
    return tmp_path / "model"


def save_another(path):
    try:
        gl.sparse.save(nn.Linear(40, 40), path)
    except OSError as error:
        return str(error)


def test_a_kill_in_a_save_leaves_the_old_file(saved):
    before = saved.read_bytes()
    with pytest.raises(ChildProcessError, match="SIGXFSZ"):
        isolated(with_room_for_100_bytes, True, save_another, saved)
    assert saved.read_bytes() == before
    assert save_another(saved) is None and gl.sparse.load(nn.Linear(40, 40), saved)


def test_a_full_disk_in_a_save_is_named_and_leaves_only_the_old_file(saved):
    before, error = saved.read_bytes(), isolated(with_room_for_100_bytes, False, save_another, saved)
    assert f"can't save {saved}" in error and os.strerror(errno.EFBIG) in error
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
