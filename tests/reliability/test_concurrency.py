"""Threads, forks and Ctrl-C. Each test starts in a process that has loaded no kernel."""

import ctypes
import gc
import itertools
import os
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import gapless as gl
from gapless.autobatch import catalog
from gapless.autobatch.recorder import Recorder
from gapless.cached import cached_property
from gapless.jit import threads
from tests.differential.seeds import seeds
from tests.reliability.isolation import isolated
from tests.reliability.workloads import WORKLOADS, sparse_layer

QUICK = [build if build is sparse_layer else pytest.param(build, marks=pytest.mark.long) for build in WORKLOADS]


def process_state():
    wrapped = torch.nn.Module.__call__, torch.nn.Module.__setattr__, torch.nn.Module.__delattr__
    return gc.isenabled(), gc.get_threshold(), torch.is_grad_enabled(), torch.is_inference_mode_enabled(), wrapped


def call_from_eight_threads(build, count):
    work, start, before = build(), threading.Barrier(8), process_state()
    sys.setswitchinterval(1e-5)

    def steps(first):
        start.wait()
        return [(seed, work.step(seed)) for seed in range(first, first + count)]

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(steps, range(8)))
    assert process_state() == before
    assert not [found for found in warnings.filters if found[2] is Warning and not getattr(found[1], "pattern", "")]
    for seed, step in itertools.chain(*found):
        work.assert_right(seed, step)


@pytest.mark.parametrize("build", QUICK)
def test_eight_threads_call_one_module(build):
    isolated(call_from_eight_threads, build, 10)


def fork_while_a_thread_runs(build):
    work, done = build(), threading.Event()
    work.assert_right(0, work.step(0))

    def keep_busy():
        for seed in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1)):
            work.step(seed)

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            for seed in range(4):
                if not (child := os.fork()):
                    try:
                        signal.alarm(60)
                        work.assert_right(seed, work.step(seed))
                        os._exit(0)
                    finally:
                        os._exit(1)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            done.set()
        busy.result()


@pytest.mark.parametrize("build", QUICK)
def test_a_fork_after_kernels_have_run(build):
    isolated(fork_while_a_thread_runs, build)


def test_no_cached_property_has_a_lock_that_a_fork_could_leave_held():
    class Gate:
        @cached_property
        def passed(self):
            return both.wait(10) >= 0

    both = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda _: Gate().passed, range(2)))
    users = [file.name for file in Path(gl.__file__).parent.rglob("*.py") if "functools.cached_" in file.read_text()]
    assert users == ["cached.py"]


def test_a_map_on_another_thread_does_not_change_how_calls_are_grouped():
    def counts(interrupt):
        report, stock = gl.MapReport(), Recorder.add

        def add(recorder, *args):
            if recorder.tape.report is report and interrupt:
                (other := threading.Thread(target=gl.map, args=(lambda x: len(x + 1), items))).start()
                other.join()
            return stock(recorder, *args)

        with (
            mock.patch.object(Recorder, "add", add),
            mock.patch.object(catalog, "Resizer", wraps=catalog.Resizer) as made,
        ):
            gl.map(model, items, report=report)
        return made.call_count, report.calls, report.groups

    model, items = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), [torch.ones(n, 4) for n in (2, 3, 5)]
    assert counts(True) == counts(False)


def press_ctrl_c_in_training(build, count):
    work, rng = build(), random.Random(0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for seed in range(count):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.001, 0.03), 1)  # again, if a finaliser swallows it
            try:
                for later in itertools.count(seed):
                    work.step(later)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
    work.assert_right(0, work.step(0))


@pytest.mark.parametrize("build", QUICK)
def test_ctrl_c_from_the_first_call_on(build):
    isolated(press_ctrl_c_in_training, build, 20)


def interrupt_each_call(build, cases):
    """A signal's handler runs as a Python function is entered, which is where this raises."""
    work, home = build(), str(Path(gl.__file__).parent)
    before = process_state()

    def calls_in_step(seed, fatal=None):
        calls = 0

        def watch(frame, event, _):
            nonlocal calls
            if event == "call" and frame.f_code.co_filename.startswith(home):
                calls += 1
                if calls == fatal:
                    raise KeyboardInterrupt

        sys.setprofile(watch)
        try:
            work.step(seed)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        return calls

    work.step(-2)
    most = calls_in_step(-1)
    for seed in cases:
        calls_in_step(seed, random.Random(seed).randint(1, most))
        work.assert_right(seed, work.step(seed))
        assert process_state() == before, seed


@pytest.mark.long
@pytest.mark.parametrize("build", WORKLOADS)
def test_the_step_after_ctrl_c_is_right_wherever_it_landed(build):
    isolated(interrupt_each_call, build, seeds(300))


def press_ctrl_c_while_plain_threads_work():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    caller, finished, has_begun = threading.get_ident(), [], threading.Event()

    def entry(block):
        if threading.get_ident() == caller:
            has_begun.wait()
        else:
            has_begun.set()
            time.sleep(0.05)
            signal.pthread_kill(caller, signal.SIGINT)
            time.sleep(0.1)
            finished.append(block)

    with pytest.raises(KeyboardInterrupt):
        threads._run_plain(entry, ctypes.c_int64(), 2)
    return len(finished)


def test_ctrl_c_waits_for_the_threads_that_are_writing_a_result():
    assert isolated(press_ctrl_c_while_plain_threads_work) == 1


def test_without_openmp_the_same_threads_serve_every_launch(monkeypatch):
    monkeypatch.setattr(threads, "_openmp", lambda: None)
    monkeypatch.setattr(threads, "_pool", threads._Pool())
    seen, all_three = set(), threading.Barrier(3)
    for _ in range(20):
        threads.run(lambda _: (seen.add(threading.current_thread()), all_three.wait(60)), None, 3)
    assert len(seen) == 3
    items = [torch.randn(length, 64) for length in (4000, 3000)]
    torch.testing.assert_close(gl.pack(items).amax(1), torch.stack([item.amax(0) for item in items]))


def test_a_launch_goes_on_when_no_thread_can_be_started(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    calls = []
    monkeypatch.setattr(threads, "_pool", threads._Pool())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    threads._run_plain(calls.append, "block", 3)
    assert calls == ["block"]
