"""`python -m benchmarks.gpu_resources`: compiles every Triton kernel ahead of time, and lists what each one takes.

It needs no GPU. It fails if a kernel does not compile, or needs more shared memory than its device has.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from gapless.jit import gpu
from gapless.kernels import contraction, devices, first_run
from gapless.kernels.contraction.gpu import run as contract

from . import products

# Each target, and the shared memory that one program may have there.
TARGETS = {
    "sm_75": (GPUTarget("cuda", 75, 32), 64 << 10),
    "sm_80": (GPUTarget("cuda", 80, 32), 163 << 10),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 << 10),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10),
}


class Usage(NamedTuple):
    kernel: str
    variant: str
    tile: str
    target: str
    registers: int
    spilled: int  # bytes of a thread's stack
    shared: int


class _Driver(NamedTuple):
    """All that Triton asks of a driver in order to compile, with the specialisations of a real launch."""

    target: str

    def get_current_device(self) -> str:
        return self.target

    def get_current_stream(self, device: str) -> None:
        return None

    def get_current_target(self) -> GPUTarget:
        return TARGETS[self.target][0]


def compile_all(kinds: list[tuple[first_run.Guarded, Any]], targets: list[str], tiles: int) -> Iterator[Usage]:
    """Runs each kind's sample on the host, with a compile in the place of each launch."""
    found: dict[str, Usage] = {}

    def start(kernel: gpu.GpuKernel, programs: int, tile: gpu.Tile, arguments: Any) -> None:
        built = kernel.function.warmup(grid=(1,), **arguments, num_warps=tile.warps, num_stages=tile.stages)
        if built.hash not in found:
            shown = "x".join(map(str, tile[:3])) + f", {tile.warps} warps"
            counts = *_registers(built), built.metadata.shared
            found[built.hash] = Usage(kernel.name, _variant(arguments), shown, target, *counts)

    for target in targets:
        triton.runtime.driver.set_active(_Driver(target))
        with (
            mock.patch.object(gpu.GpuKernel, "start", start),
            mock.patch.object(first_run.Guarded, "is_sound", lambda *_: True),
            mock.patch.object(gpu, "lacks_tensor_cores", return_value=target == "sm_75"),
            mock.patch.object(devices, "GPUS", {"cpu"}),
            mock.patch.object(torch.version, "hip", "any" if target.startswith("gfx") else None),
        ):
            for guarded, kind in kinds:
                before = len(found)
                for number in range(tiles):
                    with gpu.using_tile(number):
                        guarded.run(*guarded.sample(first_run.Draw(torch.device("cpu")), *kind))
                yield from list(found.values())[before:]


def _variant(arguments: dict[str, Any]) -> str:
    like = next(x for x in arguments.values() if isinstance(x, torch.Tensor))
    hidden = ("ROWS", "COLUMNS", "DEPTH", "WIDE", "PRECISION")
    constants = [f"{name.lower()}={x}" for name, x in arguments.items() if name.isupper() and name not in hidden and x]
    return ", ".join([str(like.dtype).removeprefix("torch."), *constants])


def _registers(built: Any) -> tuple[int, int]:
    if "cubin" in built.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(built.asm["cubin"])
            text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    else:
        text, patterns = built.asm["amdgcn"], (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    registers, spilled = (int(re.findall(pattern, text)[0]) for pattern in patterns)
    return registers, spilled


def _published(data: Path, name: str) -> list[tuple[first_run.Guarded, Any]]:
    """A published convolution, and its first and second derivatives."""
    first = contraction.parse(products.problem(data, "channelwise", name)._compiled_main_left_right._graph_text)
    second = first.derivative([True], [True] * 3)
    return [(contract, (each, torch.float32)) for each in (first, second, second.derivative([True] * 3, [True] * 4))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--only", default="", help="only the operators whose name contains this")
    parser.add_argument("--tiles", type=int, default=gpu.MOST_TILES, help="how many of each kernel's tiles to compile")
    parser.add_argument("--problem", choices=products.CHANNELWISE + products.DEGREES, help="its convolution instead")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    arguments, fits = parser.parse_args(), True
    kinds = [(each, kind) for each in first_run.everything() if arguments.only in each.name for kind in each.examples]
    kinds = _published(arguments.data, arguments.problem) if arguments.problem else kinds
    print("| Kernel | Variant | Tile | Target | Registers | Spilled bytes | Shared bytes |\n" + "|---" * 7 + "|")
    for usage in compile_all(kinds, arguments.targets, arguments.tiles):
        is_over = usage.shared > TARGETS[usage.target][1]
        fits = fits and not is_over
        print(f"| {' | '.join(map(str, usage))}{', TOO MANY' * is_over} |", flush=True)
    return 0 if fits else 1


if __name__ == "__main__":
    sys.exit(main())
