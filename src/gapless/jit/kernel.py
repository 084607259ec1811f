"""From a Python function that describes a kernel to something that can be launched."""

import ctypes
import functools
import json
import struct
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..quiet import no_collection
from . import cache, compiler, threads
from .builder import CACHE_LINE, HEADER, SCRATCH, Argument, Builder, round_up
from .target import Target, current_target

_CPU = torch.device("cpu")
_PARALLEL_WORK = 1 << 17  # under this many operations, waking the threads costs more than they save
_SMALL_SCRATCH = 1 << 14  # bytes: ctypes allocates this much several times faster than torch


class _Built(NamedTuple):
    symbol: str
    arguments: list[Argument]
    scratch_bytes: int
    code: bytes


class Kernel:
    """Machine code for one specialisation. It trusts its arguments: the operator checks them first."""

    def __init__(self, name: str, target: Target, built: _Built) -> None:
        self.name, self.target = name, target
        self.launches = 0
        self._arguments, self.scratch_bytes = built.arguments, built.scratch_bytes
        codes = "".join("d" if a.dtype.is_floating_point and not a.is_pointer else "q" for a in built.arguments)
        self._layout = struct.Struct("q" * len(HEADER) + codes)
        self._block = ctypes.c_int64 * (len(HEADER) + len(codes))
        self.address = compiler.load(built.symbol, built.code, target)
        self.entry = threads.Entry(self.address)

    def launch(self, tasks: int, work: float, /, **arguments: Any) -> None:
        """Runs `tasks` tasks, of about `work` arithmetic operations in all, with arguments by name."""
        if tasks > 0:
            self._start(tasks, work, self._slots(arguments))

    def _slots(self, arguments: dict[str, Any]) -> list[Any]:
        return [
            self.address_of(name, dtype, arguments[name]) if is_pointer else arguments[name]
            for name, dtype, is_pointer in self._arguments
        ]

    def address_of(self, name: str, dtype: torch.dtype, tensor: torch.Tensor | None) -> int:
        if tensor is None:
            return 0
        if tensor.dtype != dtype or not tensor.is_cpu:
            raise TypeError(f"{self.name} needs {name} as {dtype} on the CPU, not {tensor.dtype} on {tensor.device}.")
        address = tensor.data_ptr()
        if not address and tensor.numel():
            raise ValueError(f"{self.name} got {name} without memory. Was its storage freed?")
        return address

    def _start(self, tasks: int, work: float, slots: list[Any]) -> None:
        team, block = team_for(tasks, work), self._block()
        _scratch, start = _new_scratch(team * self.scratch_bytes)
        self._layout.pack_into(block, 0, 0, 0, tasks, start, self.scratch_bytes, *slots)
        self.launches += 1
        threads.run(self.entry, block, team)


def team_for(tasks: int, work: float) -> int:
    """One thread or all: libgomp ends and restarts its threads whenever the team's size changes."""
    return torch.get_num_threads() if tasks > 1 and work >= _PARALLEL_WORK else 1


class Launch:
    """A launch that is repeated with other tensors. The arguments that stay are packed once, and kept alive."""

    def __init__(self, code: Kernel, tasks: int, work: float, changing: tuple[str, ...], /, **fixed: Any) -> None:
        self.code, self.tasks, self.work, self._fixed = code, tasks, work, fixed
        slots = code._slots(fixed | dict.fromkeys(changing))
        self.packed = code._layout.pack(0, 0, tasks, 0, code.scratch_bytes, *slots)
        places = {a.name: (len(HEADER) + at, a.name, a.dtype) for at, a in enumerate(code._arguments)}
        self.changing = [places[name] for name in changing]

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        """Takes the changing tensors, in the order in which they were named."""
        code, team = self.code, team_for(self.tasks, self.work)
        block = code._block.from_buffer_copy(self.packed)
        for (at, name, dtype), tensor in zip(self.changing, tensors, strict=True):
            if tensor is not None:
                is_sound = tensor.dtype is dtype and tensor.is_cpu
                block[at] = (is_sound and tensor.data_ptr()) or code.address_of(name, dtype, tensor)
        _scratch, block[SCRATCH] = _new_scratch(team * code.scratch_bytes)
        if self.tasks > 0:
            code.launches += 1
            threads.run(code.entry, block, team)


def _new_scratch(size: int) -> tuple[object, int]:
    """What owns the memory, and its address."""
    if not size:
        return None, 0
    if size + CACHE_LINE <= _SMALL_SCRATCH:
        small = (ctypes.c_char * (size + CACHE_LINE))()
        return small, round_up(ctypes.addressof(small), CACHE_LINE)
    large = torch.empty(size + CACHE_LINE, dtype=torch.uint8, device=_CPU)
    return large, round_up(large.data_ptr(), CACHE_LINE)


class Generator:
    """A function `body(k, *constants)` that writes a kernel. Calling it with constants compiles, once."""

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self.__doc__ = body.__doc__

    def __call__(self, *constants: Hashable) -> Kernel:
        key = (self, current_target().name, constants)
        if key not in _kernels:
            with compiler.lock, no_collection():
                if key not in _kernels:
                    name = f"{self._body.__name__}({', '.join(map(str, constants))})"
                    _kernels[key] = Kernel(name, current_target(), self._build(current_target(), constants))
        return _kernels[key]

    def assembly(self, *constants: Hashable, target: Target | None = None) -> str:
        """The generated assembly, for this machine or any other target."""
        k = self._write(target or current_target(), constants)
        return compiler.assembly(k.finish(), k.target)

    def _build(self, target: Target, constants: tuple[Hashable, ...]) -> _Built:
        k = self._write(target, constants)
        return _Built(k.module.name, k.arguments, k.scratch_bytes, compiler.object_code(k.finish(), target))

    def _write(self, target: Target, constants: tuple[Hashable, ...]) -> Builder:
        k = Builder(f"gapless_{self._body.__name__}", target)
        self._body(k, *constants)
        return k


class DescribedGenerator(Generator):
    """For a kernel whose IR takes long to write. The cache finds it by its constants and by the source of gapless's
    generators, so the constants' `repr` must tell all that the code depends on."""

    def _build(self, target: Target, constants: tuple[Hashable, ...]) -> _Built:
        sources = source_digest(Path(__file__).parents[1] / "kernels")
        if not sources:
            return super()._build(target, constants)
        key = compiler.cache_key(f"{self._body.__name__}{constants!r}{sources}", target)
        if entry := cache.read(key):
            header, _, code = entry.partition(b"\n")
            symbol, described, scratch_bytes = json.loads(header)
            arguments = [Argument(name, getattr(torch, dtype), is_pointer) for name, dtype, is_pointer in described]
            return _Built(symbol, arguments, scratch_bytes, code)
        k = self._write(target, constants)
        built = _Built(k.module.name, k.arguments, k.scratch_bytes, compiler.compiled(k.finish(), target))
        header_text = json.dumps(built[:-1], default=lambda dtype: str(dtype).removeprefix("torch."))
        cache.write(key, header_text.encode() + b"\n" + built.code)
        return built


@functools.cache
def source_digest(generators: Path) -> str:
    """Of the generators' folder and of this one; empty where there is no source, as in a zip file."""
    try:
        texts = [
            [file.read_text("utf-8") for file in sorted(f.rglob("*.py"))] for f in (generators, Path(__file__).parent)
        ]
    except (OSError, UnicodeError):
        return ""
    return cache.key_for(*texts[0], *texts[1]) if all(texts) else ""


_kernels: dict[tuple[Generator, str, tuple[Hashable, ...]], Kernel] = {}
kernel, described_kernel = Generator, DescribedGenerator  # as decorators


def loaded_kernels() -> list[Kernel]:
    """Every kernel that this process has compiled or read from the cache."""
    return list(_kernels.values())
