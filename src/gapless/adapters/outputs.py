"""Walks the tensors in a model's output: in tuples, output objects and caches."""

import types
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import nn

Path = tuple[Any, ...]  # the keys that lead to a tensor
_OPAQUE = (nn.Module, type, types.FunctionType, types.MethodType, types.ModuleType)


def replace_tensors(output: Any, change: Callable[[Path, torch.Tensor], torch.Tensor]) -> Any:
    """Changes each tensor, in place where its container allows that. The caller may hold the cache already."""
    return _walk(output, (), change, set())


def _walk(x: Any, path: Path, change: Callable[[Path, torch.Tensor], torch.Tensor], visited: set[int]) -> Any:
    if isinstance(x, torch.Tensor):
        return change(path, x)
    if isinstance(x, tuple):
        parts = [_walk(part, (*path, n), change, visited) for n, part in enumerate(x)]
        is_same = all(new is old for new, old in zip(parts, x, strict=True))
        return x if is_same else getattr(type(x), "_make", type(x))(parts)
    if id(x) in visited or isinstance(x, _OPAQUE):
        return x
    visited.add(id(x))
    table: Any = x if isinstance(x, list | MutableMapping) else getattr(x, "__dict__", {})
    for key, part in list(enumerate(table) if isinstance(table, list) else table.items()):
        if (new := _walk(part, (*path, key), change, visited)) is not part:
            table[key] = new
    return x


def tensors_by_path(output: Any) -> dict[Path, torch.Tensor]:
    found: dict[Path, torch.Tensor] = {}
    replace_tensors(output, found.setdefault)
    return found
