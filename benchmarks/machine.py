"""The machine's FMA peak and its bandwidth, measured."""

import functools
from collections.abc import Callable

import torch

from gapless.jit import Builder, current_target, kernel
from gapless.kernels.memory import new_result
from gapless.measure import interleave

_STEPS, _CHUNK, _STREAMED = 1 << 20, 1 << 18, 1 << 26


@kernel
def _multiply_add(k: Builder) -> None:
    data, lanes = k.pointer("data", torch.float32), k.lanes(torch.float32)
    with k.tasks() as task:
        factor, sums = data.load(), [k.variable(data.load(n * lanes)) for n in range(k.target.registers * 3 // 4)]
        with k.loop(0, _STEPS):
            for total in sums:
                total.fma(factor, total)
        data.store((task + k.target.registers) * lanes, sum(sums[1:], sums[0].get()))


@kernel
def _stream(k: Builder, writes: bool) -> None:
    data, out = k.pointer("data", torch.float32), k.pointer("out", torch.float32)
    with k.tasks() as task:
        total = k.variable(k.vector(0, torch.float32))
        with k.loop(task * _CHUNK, (task + 1) * _CHUNK, k.lanes(torch.float32), unroll=4) as at:
            if writes:
                out.store(at, data.load(at))
            else:
                total.set(total + data.load(at))
        out.store(task * _CHUNK, total)


@functools.cache
def limits() -> tuple[float, float]:
    """FLOP and bytes a second on all cores. The bandwidth is the better of a read and a copy, of mapped memory."""
    target, tasks = current_target(), 8 * torch.get_num_threads()
    data, out = (new_result((_STREAMED,), torch.float32).zero_() for _ in range(2))
    runs = {"fma": functools.partial(_multiply_add().launch, tasks, 1e9, data=data)}
    for name in ("read", "copy"):
        runs[name] = functools.partial(_stream(name == "copy").launch, _STREAMED // _CHUNK, 1e9, data=data, out=out)
    best = {name: min(times) for name, times in interleave(runs, 7).items()}
    flops = tasks * _STEPS * (target.registers * 3 // 4) * target.vector_bytes // 2
    return flops / best["fma"], max(data.nbytes / best["read"], 2 * data.nbytes / best["copy"])


def reading(size: int, times: int) -> Callable[[], object]:
    """A run that only reads so many bytes, so many times."""
    data, out = (new_result((size // 4,), torch.float32).zero_() for _ in range(2))
    read = functools.partial(_stream(False).launch, len(data) // _CHUNK, 1e9, data=data, out=out)
    return lambda: [read() for _ in range(times)]


def seconds_at_best(flops: int, moved: int) -> float:
    peak, bandwidth = limits()
    return max(flops / peak, moved / bandwidth)
