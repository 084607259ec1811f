"""`python -m benchmarks.spills`: what each CPU kernel's inner loops spill on AVX2, AVX-512 and NEON."""

import dataclasses
import importlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import networkx as nx

from gapless.jit import Target, target

TARGETS = {
    "AVX2": target.describe("avx2", "x86_64-linux-gnu"),
    "AVX-512": target.describe("avx512", "x86_64-linux-gnu"),
    "NEON": target.describe("neon", "aarch64-linux-gnu"),
}
_FMA = re.compile(r"^\s+(vfn?m(add|sub)\w+p[sd]|vdpbf16ps|fml[as]\s+v)", re.M)
_SPILL = re.compile(r"[xyz]mm\d+.*\(%rsp\)|\(%rsp\).*[xyz]mm\d+|\b[qds]\d+, \[(sp|x29)")
_BRANCH, _LEAVES = re.compile(r"\s(\.LBB\w+)$"), re.compile(r"\s+(jmpq?|retq?|br?)\b(?!\.)")


class Loop(NamedTuple):
    routine: str
    fmas: int
    spills: int  # instructions that move vector registers to or from the stack


def inner_loops(assembly: str) -> Iterator[Loop]:
    """The loops that multiply and add, and hold no other that does."""
    for routine, body in re.findall(r"^([A-Za-z_][\w.]*):(.*?)^\.Lfunc_end", assembly, re.S | re.M):
        lines = [line for line in body.splitlines() if not line.lstrip().startswith(("#", "//"))]
        for loop in _innermost(_flow(lines), {n for n, line in enumerate(lines) if _FMA.match(line)}):
            fmas, spills = (sum(bool(pattern.search(lines[n])) for n in loop) for pattern in (_FMA, _SPILL))
            yield Loop(routine.partition(".")[0], fmas, spills)


def _flow(lines: list[str]) -> nx.DiGraph:
    """From each line's number to those of the lines that can run next."""
    labels = {line.partition(":")[0]: n for n, line in enumerate(lines) if line.startswith(".LBB")}
    graph = nx.DiGraph((n, n + 1) for n, line in enumerate(lines[:-1]) if not _LEAVES.match(line))
    graph.add_edges_from((n, labels[to[1]]) for n, line in enumerate(lines) if (to := _BRANCH.search(line)))
    return graph


def _innermost(graph: nx.DiGraph, fmas: set[int]) -> Iterator[set[int]]:
    for loop in nx.strongly_connected_components(graph):
        if len(loop) > 1 and loop & fmas:
            entries = {n for n in loop if not loop.issuperset(graph.pred[n])} or {min(loop)}
            inside = graph.subgraph(loop).copy()
            inside.remove_edges_from(list(inside.in_edges(entries)))
            yield from list(_innermost(inside, fmas)) or [loop]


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
