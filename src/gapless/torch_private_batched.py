"""The private PyTorch APIs that batched gradients need. tests/kernels/test_batched_gradients.py fails when one changes.

torch has two vmaps. `is_grads_batched` and `vectorize` use the old one, and `torch.func.vmap` is the new one. In both,
a batched tensor has the shape of one row and no memory, and a *level* numbers the vmaps that are nested.
"""

from typing import Any

import torch
from torch._functorch import pyfunctorch

_functorch = torch._C._functorch

# Whether a tensor is batched by the old vmap.
is_old_batched = _functorch.is_legacy_batchedtensor
# Whether the caller is inside a `torch.func` transform.
is_in_transform = torch._C._are_functorch_transforms_active
# Inside this context, the innermost `torch.func` transform is set aside.
outside_transform = pyfunctorch.temporarily_pop_interpreter_stack


def outside_old_vmap() -> Any:
    """Inside this context, random ops are allowed again."""
    return torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode")))


def old_level(x: torch.Tensor) -> int:
    """That of the innermost old vmap that batches `x`, or 0. torch can't be asked, so levels are removed in turn."""
    level = 0
    while is_old_batched(x):
        level += 1
        x = torch._remove_batch_dim(x, level, 1, 0)
    return level


def old_rows(x: torch.Tensor, level: int) -> torch.Tensor | None:
    """`(rows, *x.shape)`, or None if the old vmap of this level, the innermost, does not batch `x`."""
    return torch._remove_batch_dim(x, level, 1, 0) if old_level(x) == level else None


def old_batched(rows: torch.Tensor, level: int) -> torch.Tensor:
    """The reverse of `old_rows`."""
    return torch._add_batch_dim(rows, 0, level)


def new_level() -> int:
    """That of the innermost `torch.func` transform if it is a vmap, or 0."""
    transform = _functorch.peek_interpreter_stack()
    if transform is None or transform.key() != _functorch.TransformType.Vmap:
        return 0
    return transform.level()


def new_rows(x: torch.Tensor, level: int) -> torch.Tensor | None:
    """`(rows, *x.shape)`, or None if the new vmap of this level, the innermost, does not batch `x`."""
    values, dim = _functorch._unwrap_batched(x, level)
    return None if dim is None else values.movedim(dim, 0)


def new_batched(rows: torch.Tensor, level: int) -> torch.Tensor:
    """The reverse of `new_rows`."""
    return _functorch._add_batch_dim(rows, 0, level)
