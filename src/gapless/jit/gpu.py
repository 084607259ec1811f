"""Launches Triton kernels and picks their tiles by timing. Only GPU back ends import it, since it needs Triton."""

import contextlib
import contextvars
import functools
import inspect
import linecache
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from . import cache

MOST_TILES = 3  # of one kernel
_LEAST_TUNED = 1 << 24  # operations: with fewer, the launch takes longer than any tile
_forced = contextvars.ContextVar[int | None]("forced", default=None)


class Tile(NamedTuple):
    """A kernel gets the first three as `ROWS`, `COLUMNS` and `DEPTH`, if it has such parameters."""

    rows: int = 1
    columns: int = 1
    depth: int = 1
    warps: int = 4
    stages: int = 2


class GpuKernel:
    """A Triton kernel on a grid of one dim. It must only write its results, so that it can be timed on them.

    No integer specialises the code, unless its name ends in `_stride`: then the compiler knows if 16 divides it.
    A parameter `PRECISION` gets the way in which `tl.dot` keeps the accuracy that torch is set to.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        parameters = inspect.signature(body).parameters
        integers = [name for name, p in parameters.items() if p.annotation is tl.int32 or p.annotation is tl.int64]
        self.name, self._names = body.__name__, set(parameters)
        self.function = triton.jit(body, do_not_specialize=[name for name in integers if not name.endswith("_stride")])
        self._constants = [name for name, p in parameters.items() if p.annotation is tl.constexpr]
        self._fastest: dict[Hashable, int] = {}

    def launch(self, tiles: Sequence[Tile], work: int, programs: Callable[[Tile], int], **arguments: Any) -> None:
        """On the current stream of the first tensor's device. An argument that is callable takes the tile."""
        like = next(x for x in arguments.values() if isinstance(x, torch.Tensor))

        def run(tile: Tile) -> None:
            if count := programs(tile):
                given = {name: x(tile) if callable(x) else x for name, x in arguments.items()}
                given |= dict(zip(("ROWS", "COLUMNS", "DEPTH"), tile[:3], strict=True))
                given |= {"PRECISION": _precision(like.dtype)} if "PRECISION" in self._names else {}
                self.start(count, tile, {name: x for name, x in given.items() if name in self._names})

        with torch.cuda.device(like.get_device()):
            first = _forced.get()
            if first is None:
                first = self._tuned(tiles, work, like, arguments, run) if tiles[1:] and work >= _LEAST_TUNED else 0
            *wanted, last = (tiles[(first + n) % len(tiles)] for n in range(len(tiles)))
            for tile in wanted:
                with contextlib.suppress(triton.OutOfResources):
                    return run(tile)
            run(last)

    def start(self, programs: int, tile: Tile, arguments: dict[str, Any]) -> None:
        self.function[(programs,)](**arguments, num_warps=tile.warps, num_stages=tile.stages)

    def _tuned(
        self, tiles: Sequence[Tile], work: int, like: torch.Tensor, given: dict[str, Any], run: Callable[[Tile], None]
    ) -> int:
        """One choice serves all batches within a factor of 16 in size, in this process and in later ones."""
        if not can_time(like):
            return 0
        constants = (*map(given.get, self._constants), *(x is None for x in given.values()))
        kind = (*tiles, work.bit_length() // 4, like.dtype, *constants)
        if (kind, like.device) not in self._fastest:
            key = cache.key_for(self.name, repr(kind), describe(like.device))
            stored = cache.read(key)
            if not stored:
                times = [_milliseconds(functools.partial(run, tile)) for tile in tiles]
                cache.write(key, stored := bytes([times.index(min(times))]))
            self._fastest[kind, like.device] = stored[0]
        return self._fastest[kind, like.device]


gpu_kernel = GpuKernel  # as a decorator


@contextlib.contextmanager
def using_tile(number: int) -> Iterator[None]:
    """Inside, each kernel runs with this one of its tiles, and none is timed."""
    token = _forced.set(number)
    try:
        yield
    finally:
        _forced.reset(token)


def generated(source: str, name: str) -> GpuKernel:
    """The function `name` of a module's text. Triton reads source through `linecache`, so it needs no file."""
    digest = cache.key_for(source)
    file, names = f"gapless-{digest}.py", {"__name__": f"gapless_{digest}", "triton": triton, "tl": tl}
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), names)
    kernel = GpuKernel(names[name])
    kernel.name = f"{name}_{digest[:8]}"
    return kernel


def describe(device: torch.device) -> str:
    """All that a timing or a check on this device depends on, beside the kernel."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{name}, Triton {triton.__version__}, torch {torch.__version__}"


def can_time(like: torch.Tensor) -> bool:
    return like.is_cuda and not torch.cuda.is_current_stream_capturing()


def power_of_two(size: int, least: int = 1, most: int = 1 << 30) -> int:
    """The side of a tile that covers `size`, within limits."""
    return min(max(1 << max(size - 1, 0).bit_length(), least), most)


def tiles_in(size: int, side: int) -> int:
    return -(-size // side)


def wide(dtype: torch.dtype) -> Any:
    """The Triton type that sums of this dtype are kept in."""
    return tl.float64 if dtype == torch.float64 else tl.float32


def _milliseconds(run: Callable[[], None]) -> float:
    try:
        return triton.testing.do_bench(run, warmup=2, rep=10, return_mode="median")
    except triton.OutOfResources:
        return math.inf


def _precision(dtype: torch.dtype) -> str:
    """Three TF32 products are as accurate as one in fp32, and NVIDIA's tensor cores have no fp32. AMD's have."""
    if dtype != torch.float32 or torch.version.hip:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"
