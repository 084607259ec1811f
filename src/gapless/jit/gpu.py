"""Launches Triton kernels, and picks tiles and routes by timing. Only GPU back ends import it: it needs Triton."""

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
_choices: dict[Hashable, int] = {}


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
                kind = (*tiles, *map(arguments.get, self._constants), *(x is None for x in arguments.values()))
                first = fastest(self.name, kind, work, like, [functools.partial(run, tile) for tile in tiles])
            *wanted, last = (tiles[(first + n) % len(tiles)] for n in range(len(tiles)))
            for tile in wanted:
                with contextlib.suppress(triton.OutOfResources):
                    return run(tile)
            run(last)

    def start(self, programs: int, tile: Tile, arguments: dict[str, Any]) -> None:
        self.function[(programs,)](**arguments, num_warps=tile.warps, num_stages=tile.stages)


gpu_kernel = GpuKernel  # as a decorator


def fastest(
    name: str, kind: Hashable, work: int, like: torch.Tensor, runs: Sequence[Callable[[], Any]], guess: int = 0
) -> int:
    """Which of these ways to one result is the fastest on `like`'s device. It is `guess` if they can't be timed.

    One choice serves all calls of a kind within a factor of 16 in `work`, in this process and in later ones.
    """
    if len(runs) == 1 or work < _LEAST_TUNED or _forced.get() is not None:
        return guess
    problem = (name, kind, work.bit_length() // 4, like.dtype, _precision(like.dtype))
    if (problem, like.device) not in _choices:
        if not can_time(like):
            return guess
        key = cache.key_for(repr(problem), describe(like.device))
        stored = cache.read(key)
        if not stored:
            with torch.cuda.device(like.get_device()):
                times = [_milliseconds(run) for run in runs]
            cache.write(key, stored := bytes([times.index(min(times))]))
        _choices[problem, like.device] = stored[0]
    return _choices[problem, like.device]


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


@functools.cache
def lacks_tensor_cores(device: torch.device) -> bool:
    """Triton uses none before Ampere, as on a T4. Its products then keep whole tiles in registers, in fp32."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0)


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


def _milliseconds(run: Callable[[], Any]) -> float:
    try:
        return triton.testing.do_bench(run, warmup=2, rep=10, return_mode="median")
    except (triton.OutOfResources, torch.OutOfMemoryError):
        return math.inf


def _precision(dtype: torch.dtype) -> str:
    """Three TF32 products are as accurate as one in fp32, and NVIDIA's tensor cores have no fp32. AMD's have."""
    if dtype != torch.float32 or torch.version.hip:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"
