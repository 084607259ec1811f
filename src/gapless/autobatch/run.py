"""`map` itself."""

import builtins
import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from ..quiet import no_collection
from ..torch_private import is_transformed, never_compiled
from .calls import current_state, in_state
from .graph import current
from .intercept import intercepted
from .items import Crew, Worker
from .purity import keeps_state
from .recorder import Recorder
from .report import MapReport
from .tape import Tape

Result = TypeVar("Result")


@never_compiled
def map(fn: Callable[..., Result], *iterables: Iterable[Any], report: MapReport | None = None) -> list[Result]:
    """`list(map(fn, *iterables))`, with the same values and gradients, but with like calls of all items run as one.

    `fn` is plain PyTorch for one example. Calls on different lengths join in a ragged batch. An item that needs a
    value, as for `.item()` or `if`, waits while the others catch up. A `MapReport` tells what was batched.
    """
    if not callable(fn) or not iterables:
        raise TypeError("gapless.map takes a function and at least one iterable, as map does.")
    if current.recorder or is_transformed():  # inside a `map`, these calls join the others
        return list(builtins.map(fn, *iterables))
    items = list(zip(*iterables, strict=False))
    results: list[Any] = [None] * len(items)
    tape, start = Tape(report or MapReport()), time.perf_counter()
    elsewhere = tape.report.scheduling + tape.report.running
    state, is_inference, device = current_state(), torch.is_inference_mode_enabled(), torch.get_default_device()

    def body(worker: Worker) -> None:
        current.recorder = Recorder(tape, crew, worker)
        with torch.inference_mode(is_inference), in_state(state), contextlib.ExitStack() as modes:
            if device.type != "cpu":
                modes.enter_context(device)
            with current.recorder:
                while (item := worker.next_item()) is not None:
                    results[item] = fn(*items[item])

    crew = Crew(len(items), body, tape.flush)
    crew.is_serial = keeps_state(fn)
    with no_collection():
        try:
            with intercepted():
                crew.run()
            tape.finish()
        except Exception:
            with contextlib.suppress(Exception):
                tape.finish()  # what escaped before the failure keeps its value
            raise
        finally:
            del crew.body  # a cycle, which would keep the results alive
            elsewhere = tape.report.scheduling + tape.report.running - elsewhere
            tape.report.recording += time.perf_counter() - start - elsewhere
    return results
