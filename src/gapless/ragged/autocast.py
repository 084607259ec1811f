"""A GPU's autocast runs sums and norms in fp32. It can't see the kernels that their rules call, so this casts."""

from typing import Any

import torch

from ..kernels.devices import rehearsal
from .dispatch import named

_NAMES = (
    "sum prod cumsum cumprod logsumexp softmax softmin log_softmax norm normalize cosine_similarity pairwise_distance "
    "layer_norm group_norm"
)
IN_FP32 = frozenset((*named(_NAMES), torch.linalg.vector_norm, torch.linalg.norm))
_HALVES = (torch.float16, torch.bfloat16)


def widened(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of one of those ops, as autocast would give them to it. A `dtype` or an `out` overrules that."""
    given = (*args, *kwargs.values())
    device = rehearsal.device or next(x.device for x in given if isinstance(x, torch.Tensor))
    if device.type == "cpu" or not torch.amp.is_autocast_available(device.type):
        return args, kwargs
    if not torch.is_autocast_enabled(device.type) or any(isinstance(x, torch.dtype) for x in given):
        return args, kwargs
    if kwargs.get("out") is not None:
        return args, kwargs
    return tuple(map(_as_fp32, args)), {name: _as_fp32(x) for name, x in kwargs.items()}


def _as_fp32(x: Any) -> Any:
    return x.float() if isinstance(x, torch.Tensor) and x.dtype in _HALVES else x
