"""`map` itself."""

import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ..torch_private import is_transformed, never_compiled
from .collector import seldom_collected
from .crew import Crew
from .graph import current
from .intercept import intercepted
from .items import Items
from .loop import Loop
from .report import MapReport
from .tape import Tape

Result = TypeVar("Result")


@never_compiled
def map(
    fn: Callable[..., Result], *iterables: Iterable[Any], interleave: bool = False, report: MapReport | None = None
) -> list[Result]:
    """`[fn(x) for x in items]`, with the same values and gradients, but with like calls of all items run as one.

    `fn` is plain PyTorch for one example, and takes an argument from each iterable. Calls on different lengths join in
    a ragged batch. A `MapReport` tells what was batched.

    Python runs in the loop's order, so an item that needs a value, as for `.item()` or `if`, computes it alone.
    `interleave=True` declares that the items share no state that changes, and need no order among their random numbers.
    Such an item then waits while the others catch up, and their calls stay batched.
    """
    if not callable(fn) or not iterables:
        raise TypeError("gapless.map takes a function and at least one iterable, as map does.")
    if current.recorder or is_transformed():  # inside a `map`, these calls join the others
        return [fn(*arguments) for arguments in zip(*iterables, strict=False)]
    items, tape, start = Items(fn, iterables), Tape(report or MapReport()), time.perf_counter()
    elsewhere = tape.report.scheduling + tape.report.running
    with seldom_collected():
        try:
            with intercepted():
                if interleave:
                    Crew(items, tape).run()
                else:
                    Loop(items, tape).run()
        finally:
            elsewhere = tape.report.scheduling + tape.report.running - elsewhere
            tape.report.recording += time.perf_counter() - start - elsewhere
    if tape.failure:
        raise tape.failure.error
    return items.results
