"""Which back end a tensor gets, and how what is planned on the host reaches its device."""

import functools
import importlib.util
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from ..torch_private import is_observed, is_transformed

Found = TypeVar("Found")
# The device types whose tensors go to the Triton kernels. torch calls AMD's GPUs "cuda" too.
GPUS = {"cuda"} if importlib.util.find_spec("triton") else set()
_warned: set[str] = set()
_CPU = torch.device("cpu")


class _Rehearsal(threading.local):
    device: torch.device | None = None  # that meta tensors stand for, while an op is recorded for `torch.compile`


rehearsal = _Rehearsal()


class SlowPathWarning(UserWarning):
    """An op gave the right answer by a slow route, such as one item at a time."""


def warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, SlowPathWarning, stacklevel=3)
        _warned.add(message)


def on_gpu(tensor: torch.Tensor) -> bool:
    return ("cpu" if tensor.is_cpu else tensor.device.type) in GPUS  # `device.type` alone takes a microsecond


def backend(package: str, tensor: torch.Tensor) -> Any:
    """An operator's `cpu` or `gpu` module. Each is imported when it is first needed, and with it LLVM or Triton."""
    return _imported(package, "gpu" if on_gpu(tensor) else "cpu")


@functools.cache
def _imported(package: str, name: str) -> Any:
    return importlib.import_module(f"{package}.{name}")


def has_kernels(tensor: torch.Tensor) -> bool:
    if tensor.is_cpu or on_gpu(tensor):
        return True
    return rehearsal.device is not None and rehearsal.device.type in ("cpu", *GPUS)


def needs_reference(tensor: torch.Tensor) -> bool:
    """Whether an operator must run as plain torch. Warns once if no kernels exist for the device."""
    if has_kernels(tensor):
        return not torch.compiler.is_compiling() and is_transformed()
    if not torch.compiler.is_compiling():
        remedy = " Install Triton to get them." * tensor.is_cuda
        warn_once(f"gapless has no kernels for {tensor.device.type} tensors, and uses plain torch instead.{remedy}")
    return True


def host_tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """A tensor on the array's memory that may be cached: one made in inference mode would break training."""
    if not torch.is_inference_mode_enabled():
        return torch.from_numpy(np.ascontiguousarray(array))
    with torch.inference_mode(False):
        return torch.from_numpy(np.ascontiguousarray(array))


def on_device(array: np.ndarray[Any, Any], device: torch.device) -> torch.Tensor:
    """It goes up through pinned memory, since a plain copy would wait for all the work that the GPU has queued."""
    if device == _CPU:
        return host_tensor(array)
    with torch.inference_mode(False):
        if device.type == "cuda" and not is_observed():
            return host_tensor(array).pin_memory().to(device, non_blocking=True)
        return host_tensor(array).to(device)


def resident(array: np.ndarray[Any, Any], device: torch.device) -> torch.Tensor:
    """For what lasts as long as a model. This waits for the copy, so that any stream or CUDA graph may read it."""
    with torch.inference_mode(False):
        return host_tensor(array).to(device)


def is_capturing(device: torch.device) -> bool:
    """Whether the work on this device is being recorded in a CUDA graph, and not run."""
    return device.type == "cuda" and not is_observed() and torch.cuda.is_current_stream_capturing()


def queue_of(device: torch.device) -> Hashable:
    """The key for what is cached on a device. Each stream has its own copies, so none reads one that is on its way.

    A CUDA graph shares none: a cache may drop its copy while the graph lives, and the graph's own are filled at replay.
    """
    if is_capturing(device):
        return object()
    return torch.cuda.current_stream(device) if device.type == "cuda" and not is_observed() else device


class Recent:
    """What was worked out from some tensors on a device, kept with copies of them.

    Only the values can tell that a tensor is unchanged: torch counts no write through `.data` or by another library.
    """

    def __init__(self, most: int, what: str, remedy: str) -> None:
        self._what, self._remedy = what, remedy
        self._most, self._entries = most, dict[Hashable, tuple[Any, torch.Tensor]]()

    def get(self, tensors: Sequence[torch.Tensor], extra: Hashable, read: Callable[[], Found]) -> Found:
        """It waits for the device once, to compare."""
        if is_capturing(tensors[0].device):
            raise RuntimeError(f"a CUDA graph can't hold this call, which reads {self._what}. {self._remedy}")
        key = (extra, queue_of(tensors[0].device), *((x.dtype, x.shape) for x in tensors))
        values, entry = torch.cat([x.flatten() for x in tensors]), self._entries.get(key)
        if entry is None or not torch.equal(entry[1], values):
            entry = read(), values
        self._entries = dict([*(pair for pair in self._entries.items() if pair[0] != key), (key, entry)][-self._most :])
        return entry[0]
