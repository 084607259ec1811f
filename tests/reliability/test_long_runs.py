"""Training with new sizes in every step keeps nothing for each step, and compiles nothing for it."""

import ctypes
import gc

import pytest
import torch

import gapless as gl
from gapless import jit
from gapless.autobatch import catalog
from tests.reliability.isolation import isolated, memory
from tests.reliability.workloads import WORKLOADS


def train(build, steps):
    """Resident bytes, Python objects and kernels, after each fifth of the steps."""
    work, readings = build(), []
    for seed in range(steps):
        _, grads = work.step(seed)
        with torch.no_grad():
            for parameter, grad in zip(work.parameters, grads, strict=True):
                parameter -= 1e-4 * grad
        if (seed + 1) % (steps // 5) == 0:
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)  # or freed pages would count, several MiB more or less by chance
            readings.append((memory()[1], len(gc.get_objects()), len(jit.loaded_kernels())))
    assert all(parameter.isfinite().all() for parameter in work.parameters)
    return readings


@pytest.mark.long
@pytest.mark.parametrize("build", WORKLOADS)
def test_5000_steps(build):
    resident, objects, kernels = zip(*isolated(train, build, 5000, seconds=900), strict=True)
    print(f"MiB {[round(size / 2**20, 1) for size in resident]}, objects {objects}, kernels {kernels}")
    assert max(resident) - resident[0] < 4 * 2**20  # a kilobyte a step
    assert max(objects) - objects[0] < 2000  # half an object a step: the bounded caches fill and empty
    assert kernels[-1] == kernels[0]


def test_map_forgets_the_constants_of_earlier_steps(monkeypatch):
    monkeypatch.setattr(catalog, "_MOST_CALLS", 4)  # in each of two generations
    before = len(catalog._signatures)
    for step in range(40):
        gl.map(lambda x, step=step: x.roll(step), [torch.ones(3)])
    gc.collect()
    assert len(catalog._signatures) <= before + 8
