"""The tensors and sizes inside an op's arguments and results."""

from collections.abc import Callable, Iterable
from typing import Any

_SEQUENCES = (list, tuple)
_CONTAINERS = (tuple, list, dict, slice)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    _add_leaves((tree,), found)
    return found


def _add_leaves(branches: Iterable[Any], found: list[Any]) -> None:
    for branch in branches:
        kind = type(branch)
        if not issubclass(kind, _CONTAINERS):
            found.append(branch)
        elif kind is slice:
            _add_leaves((branch.start, branch.stop, branch.step), found)
        else:
            _add_leaves(branch.values() if issubclass(kind, dict) else branch, found)


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    """The same containers around `change(leaf)`, in the order of `leaves`."""
    kind: Any = type(tree)
    if not issubclass(kind, _CONTAINERS):
        return change(tree)
    if kind is slice:
        return slice(*mapped(change, (tree.start, tree.stop, tree.step)))
    if issubclass(kind, dict):
        return {name: mapped(change, branch) for name, branch in tree.items()}
    branches = [mapped(change, x) if issubclass(type(x), _CONTAINERS) else change(x) for x in tree]
    return tuple(branches) if kind is tuple else getattr(kind, "_make", kind)(branches)


def listed(tensors: Any, count: int = 1) -> list[Any]:
    """An argument of autograd's, which is a sequence or one thing that stands for `count`."""
    return list(tensors) if isinstance(tensors, _SEQUENCES) else [tensors] * count
