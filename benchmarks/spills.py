"""`python -m benchmarks.spills`: what each CPU kernel's inner loops spill on AVX2, AVX-512 and NEON."""

import dataclasses
import importlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from gapless.jit import Target, target

TARGETS = {
    "AVX2": target.describe("avx2", "x86_64-linux-gnu"),
    "AVX-512": target.describe("avx512", "x86_64-linux-gnu"),
    "NEON": target.describe("neon", "aarch64-linux-gnu"),
}
_FMA = re.compile(r"^\s+(vfn?m(add|sub)\w+p[sd]|vdpbf16ps|fml[as]\s+v)", re.M)
_SPILL = re.compile(r"[xyz]mm\d+.*\(%rsp\)|\(%rsp\).*[xyz]mm\d+|\b[qds]\d+, \[(sp|x29)")


class Loop(NamedTuple):
    routine: str
    fmas: int
    spills: int  # instructions that move vector registers to or from the stack


def inner_loops(assembly: str) -> Iterator[Loop]:
    """The loops of a single block that multiply and add."""
    for routine, body in re.findall(r"^([A-Za-z_][\w.]*):(.*?)^\.Lfunc_end", assembly, re.S | re.M):
        for label, block in re.findall(r"^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", body, re.S | re.M):
            if (back := re.search(rf"\s{re.escape(label)}$", block, re.M)) and _FMA.search(block[: back.end()]):
                loop = block[: back.end()]
                spills = sum(bool(_SPILL.search(line)) for line in loop.splitlines())
                yield Loop(routine.partition(".")[0], len(_FMA.findall(loop)), spills)


def kernels_of(make: Any) -> list[tuple[Any, tuple[Any, ...]]]:
    """The generators that a workload runs, each with its constants."""
    module, found = importlib.import_module("gapless.jit.kernel"), {}
    with mock.patch.object(module, "_kernels", found):
        importlib.import_module("gapless.kernels.contraction.cpu")._plan.cache_clear()
        make().run()
    return [(generator, constants) for generator, _, constants in found]


def on(machine: Target, constant: Any) -> Any:
    """A contraction's schedule is made for a number of lanes."""
    if not hasattr(constant, "settings"):
        return constant
    return type(constant)(constant.contraction, constant.settings._replace(lanes=machine.vector_bytes // 4))


def main() -> None:
    from .workloads import IN_BF16, WORKLOADS

    paired = dataclasses.replace(TARGETS["AVX-512"], features=(*TARGETS["AVX-512"].features, "avx512bf16"))
    print("| Call | Target | Inner loops | That spill | Stack moves for each FMA | In |\n" + "|---" * 6 + "|")
    for calls, machines in ((WORKLOADS, TARGETS), (IN_BF16, {"AVX-512 BF16": paired})):
        for name, make in calls.items():
            kernels = kernels_of(make)
            for label, machine in machines.items():
                texts = (g.assembly(*(on(machine, c) for c in constants), target=machine) for g, constants in kernels)
                if loops := [loop for text in texts for loop in inner_loops(text)]:
                    spilling = [loop for loop in loops if loop.spills]
                    ratio = sum(loop.spills for loop in loops) / sum(loop.fmas for loop in loops)
                    where = ", ".join(sorted({loop.routine for loop in spilling}))
                    print(f"| {name} | {label} | {len(loops)} | {len(spilling)} | {ratio:.2f} | {where} |", flush=True)


if __name__ == "__main__":
    main()
