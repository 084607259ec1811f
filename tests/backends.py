"""Runs the tests of the CPU's kernels on their Triton twins, in the interpreter or on a GPU."""

import os

import pytest
import torch

from gapless.kernels import devices

TRITON = [pytest.param("interpreted", marks=pytest.mark.interpreted), pytest.param("gpu", marks=pytest.mark.gpu)]
on_every_backend = pytest.mark.usefixtures("backend")


def send_to_triton(how, monkeypatch, carried=True):
    """With `carried`, CPU tensors go straight to kernels: past the first run's check, and never to a dense route."""
    pytest.importorskip("triton")
    interprets = os.environ.get("TRITON_INTERPRET") == "1"
    if how == "gpu" and (interprets or not torch.cuda.is_available()):
        pytest.skip("it needs a GPU, and TRITON_INTERPRET unset")
    if how == "interpreted" and not interprets:
        pytest.skip("it needs TRITON_INTERPRET=1")
    from gapless.jit.gpu import GpuKernel
    from gapless.kernels.first_run import Guarded
    from gapless.kernels.spmm import gpu

    if carried:
        monkeypatch.setattr(Guarded, "is_sound", lambda *_: True)
        monkeypatch.setattr(gpu, "prefers_dense", lambda *_: False)
    if how == "interpreted":
        from tests import interpreter

        interpreter.install(monkeypatch)
        if carried:
            interpreter.enlarge_tiles(monkeypatch)
    if how == "interpreted" or carried:
        monkeypatch.setattr(devices, "GPUS", {"cpu"})
    if how == "gpu" and carried:
        monkeypatch.setattr(GpuKernel, "start", _carrying(GpuKernel.start))


def _carrying(start):
    """Each launch takes its tensors' whole memory to the GPU, and brings it back."""

    def carry(kernel, programs, tile, arguments):
        tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        there = {name: x.untyped_storage().cuda() for name, x in tensors.items()}
        moved = {
            name: x.new_empty(0, device="cuda").set_(there[name], x.storage_offset(), x.shape, x.stride())
            for name, x in tensors.items()
        }
        start(kernel, programs, tile, arguments | moved)
        for name, x in tensors.items():
            x.untyped_storage().copy_(there[name])

    return carry
