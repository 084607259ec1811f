"""Pauses warnings and garbage collection, in ways that threads can share."""

import contextlib
import gc
import re
import warnings
from collections.abc import Iterator
from typing import Any

_IGNORE = ("ignore", re.compile(""), Warning, None, 0)  # equal to no filter that `warnings` makes


@contextlib.contextmanager
def no_warnings() -> Iterator[None]:
    """`catch_warnings` puts back the filters that it found, so threads that overlap in it leave one on for good."""
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # the filters were reset meanwhile
            filters.remove(_IGNORE)


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """Many new objects set off full collections, each of which takes a tenth of a second over torch's heap."""
    if not gc.isenabled():  # whoever turned it off, perhaps on another thread, turns it on
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
