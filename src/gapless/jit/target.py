"""The CPU that code is generated for: instruction set, vector registers and caches."""

import functools
import itertools
import os
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm
import torch

_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")
_BF16 = ("avx512bf16", "amx-tile", "amx-bf16")  # each joins AVX-512 where the CPU has it and those before it
_INT8 = {"avx512": "avx512vnni", "avx2": "avxvnni", "neon": "dotprod"}  # each joins its target where the CPU has it
_ARM = {"dotprod": "dot", "bf16": "bf16", "fullfp16": "fp16_arith"}  # LLVM's name, and torch's

# name: (features it needs, bytes in a vector, vector registers), widest first
_INSTRUCTION_SETS: dict[str, tuple[tuple[str, ...], int, int]] = {
    "avx512": (_AVX512, 64, 32),
    "avx2": (_AVX2, 32, 16),
    "neon": (("neon",), 16, 32),
    "generic": ((), 16, 16),
}


@dataclass(frozen=True)
class Target:
    """Everything that generated code may assume about the machine."""

    name: str
    triple: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    tuned_for: str
    l1_bytes: int
    l2_bytes: int

    @property
    def converts_half(self) -> bool:
        """Whether fp16 conversion is an instruction. Elsewhere LLVM calls a library that may be absent."""
        return self.name != "generic"

    @property
    def is_zen(self) -> bool:
        """Whether it is one of AMD's CPUs, whose caches want other sizes and prefetches than Intel's."""
        return self.tuned_for.startswith("znver")

    @property
    def is_intel_avx512(self) -> bool:
        return self.name == "avx512" and not self.is_zen

    @property
    def multiplies_pairs(self) -> bool:
        """Whether one instruction multiplies two bf16 in each lane."""
        return "avx512bf16" in self.features


def describe(name: str, triple: str | None = None) -> Target:
    """The target called `name`, on this machine or, given `triple`, for cross-compilation."""
    features, vector_bytes, registers = _INSTRUCTION_SETS[name]
    native = triple is None and name != "generic"
    if native and name == "avx512":
        features += tuple(itertools.takewhile(host_features().__contains__, _BF16))
    if native and _INT8[name] in host_features():
        features += (_INT8[name],)
    return Target(
        name=name,
        triple=triple or llvm.get_process_triple(),
        features=features,
        vector_bytes=vector_bytes,
        registers=registers,
        tuned_for=llvm.get_host_cpu_name() if native else "generic",
        l1_bytes=_cache_bytes(level=1, default=32 << 10),
        l2_bytes=_cache_bytes(level=2, default=512 << 10),
    )


@functools.cache
def host_features() -> frozenset[str]:
    """This CPU's instruction sets by LLVM's names, whether or not generated code uses them."""
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):  # where LLVM lists few of them, or none
        found = torch.cpu.get_capabilities()
        return frozenset({"neon", *(name for name, key in _ARM.items() if found.get(key))})
    try:
        return frozenset(name for name, enabled in llvm.get_host_cpu_features().items() if enabled)
    except RuntimeError:  # LLVM can't list features on every system
        return frozenset()


@functools.cache
def runnable_targets() -> tuple[str, ...]:
    """The names of the targets that this machine can run, widest first."""
    return tuple(name for name, (needs, _, _) in _INSTRUCTION_SETS.items() if host_features().issuperset(needs))


@functools.cache
def current_target() -> Target:
    """The widest target that the machine runs, unless `GAPLESS_CPU` lowers it."""
    runnable = runnable_targets()
    name = os.environ.get("GAPLESS_CPU", "").strip().lower() or runnable[0]
    if name not in runnable:
        cause = "this CPU can't run it" if name in _INSTRUCTION_SETS else "there is no such target"
        raise ValueError(f"GAPLESS_CPU is {name!r}, but {cause}. Unset it, or use {' or '.join(runnable)}.")
    return describe(name)


def _cache_bytes(level: int, default: int) -> int:
    """The size of one core's data cache, where Linux reports it."""
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            found, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if int(found) == level and kind != "Instruction":
                return int(size[:-1]) << {"K": 10, "M": 20}[size[-1]] or default
        except (OSError, ValueError, KeyError, IndexError):
            continue
    return default
