"""From a Python function that describes a kernel to something that can be launched."""

import ctypes
import struct
from collections.abc import Callable, Hashable
from typing import Any

import torch

from . import compiler, threads
from .builder import CACHE_LINE, HEADER, Builder
from .target import Target, current_target

_PARALLEL_WORK = 1 << 17  # under this many operations, waking the threads costs more than they save


class Kernel:
    """Machine code for one specialisation. It trusts its arguments: the operator checks them first."""

    def __init__(self, name: str, k: Builder) -> None:
        self.name, self.target = name, k.target
        self.launches = 0
        self._arguments, self._scratch_bytes = k.arguments, k.scratch_bytes
        codes = "".join("d" if a.dtype.is_floating_point and not a.is_pointer else "q" for a in k.arguments)
        self._layout = struct.Struct("q" * len(HEADER) + codes)
        self._block = ctypes.c_int64 * (len(HEADER) + len(codes))
        self._entry = threads.Entry(compiler.load(k.module.name, k.finish(), k.target))

    def launch(self, tasks: int, work: float, /, **arguments: Any) -> None:
        """Runs `tasks` tasks, of about `work` arithmetic operations in all, with arguments by name."""
        if tasks <= 0:
            return
        slots = []
        for name, dtype, is_pointer in self._arguments:
            value = arguments[name]
            if is_pointer:
                if value.dtype != dtype or not value.is_cpu:
                    raise TypeError(
                        f"{self.name} needs {name} as {dtype} on the CPU, not {value.dtype} on {value.device}."
                    )
                tensor, value = value, value.data_ptr()
                if not value and tensor.numel():
                    raise ValueError(f"{self.name} got {name} without memory. Was its storage freed?")
            slots.append(value)
        # One thread or all: libgomp ends and restarts its threads whenever the team's size changes.
        team = torch.get_num_threads() if tasks > 1 and work >= _PARALLEL_WORK else 1
        start = 0
        if self._scratch_bytes:
            scratch = torch.empty(team * self._scratch_bytes + CACHE_LINE, dtype=torch.uint8, device="cpu")
            start = scratch.data_ptr() + -scratch.data_ptr() % CACHE_LINE
        block = self._block()
        self._layout.pack_into(block, 0, 0, 0, tasks, start, self._scratch_bytes, *slots)
        self.launches += 1
        threads.run(self._entry, block, team)


class Generator:
    """A function `body(k, *constants)` that writes a kernel. Calling it with constants compiles, once."""

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self.__doc__ = body.__doc__

    def __call__(self, *constants: Hashable) -> Kernel:
        key = (self, current_target().name, constants)
        if key not in _kernels:
            with compiler.lock:
                if key not in _kernels:
                    name = f"{self._body.__name__}({', '.join(map(str, constants))})"
                    _kernels[key] = Kernel(name, self._write(current_target(), constants))
        return _kernels[key]

    def assembly(self, *constants: Hashable, target: Target | None = None) -> str:
        """The generated assembly, for this machine or any other target."""
        k = self._write(target or current_target(), constants)
        return compiler.assembly(k.finish(), k.target)

    def _write(self, target: Target, constants: tuple[Hashable, ...]) -> Builder:
        k = Builder(f"gapless_{self._body.__name__}", target)
        self._body(k, *constants)
        return k


_kernels: dict[tuple[Generator, str, tuple[Hashable, ...]], Kernel] = {}
kernel = Generator  # as a decorator


def loaded_kernels() -> list[Kernel]:
    """Every kernel that this process has compiled or read from the cache."""
    return list(_kernels.values())
