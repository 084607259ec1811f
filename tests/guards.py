"""Puts every buffer of every CPU kernel against forbidden pages, so that a stray access ends the process."""

import ctypes
import functools
import importlib
import mmap

import torch

from gapless.jit import CACHE_LINE, Builder, Kernel, Launch, Pointer, round_up, threads

PAGE = mmap.PAGESIZE
SIDES = ("start", "end")
_kernels = {side: {} for side in SIDES}


class _Address(int):
    """Remembers its tensor's extent."""

    stop: int


def install(monkeypatch, side):
    """Each tensor and each piece of scratch memory then has a guard page at that `side`. Returns the kernels run."""
    module, ran = importlib.import_module("gapless.jit.kernel"), set()
    address, scratch, write, init = Kernel.address_of, Builder.scratch, module.Generator._write, Kernel.__init__
    written = []

    def spanning(kernel, name, dtype, tensor):
        found = _Address(address(kernel, name, dtype, tensor))
        found.stop = int(found)
        if tensor is not None and tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            found.stop += (last + 1) * dtype.itemsize
        return found

    def fenced(k, dtype, count):
        size, whole = round_up(count * dtype.itemsize, CACHE_LINE), round_up(count * dtype.itemsize, PAGE)
        k.fences = [*getattr(k, "fences", []), k.scratch_bytes + whole]
        return Pointer(k, (scratch(k, torch.uint8, whole + PAGE) + (whole - size) * (side == "end")).ir, dtype)

    def remembering(generator, target, constants):
        written.append(k := write(generator, target, constants))
        return k

    def with_fences(kernel, *arguments):
        init(kernel, *arguments)
        kernel.fences = getattr(written.pop(), "fences", [])

    def start(kernel, tasks, work, slots):
        ran.add(kernel.name.partition("(")[0])
        _run(kernel, tasks, slots, side)

    monkeypatch.setattr(Launch, "__call__", _unbound)
    monkeypatch.setattr(module, "_kernels", _kernels[side])
    monkeypatch.setattr(module, "source_digest", lambda _: "")  # else the cache would give code with no fences
    monkeypatch.setattr(module.Generator, "_write", remembering)
    monkeypatch.setattr(Builder, "scratch", fenced)
    for name, method in (("address_of", spanning), ("__init__", with_fences), ("_start", start)):
        monkeypatch.setattr(Kernel, name, method)
    return ran


def _unbound(launch, *tensors):
    changing = {name: tensor for (_, name, _), tensor in zip(launch.changing, tensors, strict=True)}
    launch.code.launch(launch.tasks, launch.work, **launch._fixed | changing)


def _run(kernel, tasks, slots, side):
    """On copies. Tensors that overlap are copied as one."""
    extents = []
    for found in sorted(slot for slot in slots if isinstance(slot, _Address) and slot):
        if extents and found < extents[-1][1]:
            extents[-1][1] = max(extents[-1][1], found.stop)
        else:
            extents.append([int(found), found.stop])
    copies = [(start, stop, *_guarded(stop - start, side)) for start, stop in extents]
    moved = list(slots)
    for start, stop, _, copy in copies:
        ctypes.memmove(copy, start, stop - start)
        for at, slot in enumerate(slots):
            if isinstance(slot, _Address) and start <= slot <= slot.stop <= stop:
                moved[at] = copy + slot - start
    before = [ctypes.string_at(start, stop - start) for start, stop in extents]
    team = min(torch.get_num_threads(), tasks)
    memory, scratch = _guarded(team * kernel.scratch_bytes, "start")
    ctypes.memset(scratch, 0xFF, team * kernel.scratch_bytes)  # NaN, wherever it is read before it is written
    for thread in range(team):
        for fence in getattr(kernel, "fences", []):
            _forbid(scratch + thread * kernel.scratch_bytes + fence)
    block = kernel._block()
    kernel._layout.pack_into(block, 0, 0, 0, tasks, scratch, kernel.scratch_bytes, *moved)
    kernel.launches += 1
    threads.run(kernel.entry, block, team)
    for (start, stop, _, copy), old in zip(copies, before, strict=True):
        if ctypes.string_at(copy, stop - start) != old:
            ctypes.memmove(start, copy, stop - start)
    del memory


def _guarded(size, side):
    whole = round_up(size, PAGE)
    memory = mmap.mmap(-1, whole + 2 * PAGE)
    first = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    _forbid(first)
    _forbid(first + PAGE + whole)
    return memory, first + PAGE + (whole - size) * (side == "end")


def _forbid(page):
    assert _libc().mprotect(ctypes.c_void_p(page), ctypes.c_size_t(PAGE), 0) == 0


@functools.cache
def _libc():
    return ctypes.CDLL(None)
