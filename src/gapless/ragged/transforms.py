"""`torch.func` on ragged batches. Left alone, its transforms would silently see the packed values."""

import functools
from collections.abc import Callable
from typing import Any

from ..torch_private import intercept_transforms
from .dispatch import mixes_items
from .tensor import RaggedTensor, mark, stored


def _enter(wrap: Callable[..., Any], x: Any, *args: Any) -> Any:
    return mark(wrap(x, *args), x._form) if isinstance(x, RaggedTensor) else wrap(x, *args)


def _leave(unwrap: Callable[..., Any], x: Any, *args: Any) -> Any:
    return mark(stored(unwrap(x, *args)), x._form) if isinstance(x, RaggedTensor) else unwrap(x, *args)


def _refuse(wrap: Callable[..., Any], x: Any, *args: Any) -> Any:
    if isinstance(x, RaggedTensor):
        raise mixes_items("torch.func.vmap", "can't map over a ragged batch or return one, nor can jacrev and jacfwd")
    return wrap(x, *args)


@functools.cache
def watch_transforms() -> None:
    """Runs when the first ragged batch is made, so that importing gapless changes nothing in torch."""
    intercept_transforms(_enter, _leave, _refuse)
