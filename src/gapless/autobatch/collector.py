"""Makes Python's cyclic garbage collector run seldom while calls are recorded.

A record is many small objects that stay alive. At the usual thresholds they set off full collections, each of which
takes a tenth of a second over torch's heap.
"""

import contextlib
import gc
import time
from collections.abc import Iterator

_MOST_OBJECTS = 200_000  # between two collections
_MOST_SECONDS = 0.25  # likewise, since a few objects may hold large tensors


@contextlib.contextmanager
def seldom_collected() -> Iterator[None]:
    before = gc.get_threshold()
    if not 0 < before[0] < _MOST_OBJECTS:  # whoever set it, perhaps on another thread, puts it back
        yield
        return
    try:
        gc.set_threshold(_MOST_OBJECTS)
        yield
    finally:
        if gc.get_threshold()[0] == _MOST_OBJECTS:
            gc.set_threshold(before[0])


class Collector:
    def __init__(self) -> None:
        self._last = time.monotonic()

    def collect_if_due(self) -> None:
        if time.monotonic() - self._last > _MOST_SECONDS and gc.isenabled() and gc.get_threshold()[0]:
            _, young, old = gc.get_count()  # collections of each generation since the last of the next
            gc.collect(2 if old >= 10 else 1 if young >= 10 else 0)
            self._last = time.monotonic()
