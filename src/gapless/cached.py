"""A cached property that survives a fork."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")


def cached_property(compute: Callable[[Any], Value]) -> "functools.cached_property[Value]":
    """Python 3.11's has one lock for all instances. A child forked while a thread holds it would wait for ever."""
    found = functools.cached_property(compute)
    vars(found)["lock"] = contextlib.nullcontext()
    return found
