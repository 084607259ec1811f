"""Peak memory, counted by torch's own allocator so that it does not depend on what malloc holds back."""

import gc
import itertools
import os
from collections.abc import Callable
from typing import TypeVar

import torch

from ..torch_private import allocation_events

Result = TypeVar("Result")


def peak_bytes(run: Callable[[], Result], device: str = "cpu") -> tuple[int, Result]:
    """The most tensor memory that a call holds at once, above what existed before it; and what it returns."""
    gc.collect()
    if torch.device(device).type != "cpu":
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats(device)
        before, result = module.memory_allocated(device), run()
        return module.max_memory_allocated(device) - before, result
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler otherwise announces its start and stop
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True, acc_events=True) as profile:
        result = run()
    changes = (change for _, change in sorted(allocation_events(profile), key=lambda event: event[0]))
    return max(itertools.accumulate(changes, initial=0)), result
