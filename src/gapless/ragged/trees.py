"""The tensors and sizes inside an op's arguments and results."""

from collections.abc import Callable, Iterator
from typing import Any

_SEQUENCES = (list, tuple)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    elif isinstance(tree, slice):
        tree = (tree.start, tree.stop, tree.step)
    if isinstance(tree, _SEQUENCES):
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    """The same containers around `change(leaf)`, in the order of `leaves`."""
    if isinstance(tree, dict):
        return {name: mapped(change, branch) for name, branch in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped(change, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, _SEQUENCES):
        return getattr(type(tree), "_make", type(tree))([mapped(change, branch) for branch in tree])
    return change(tree)


def listed(tensors: Any, count: int = 1) -> list[Any]:
    """An argument of autograd's, which is a sequence or one thing that stands for `count`."""
    return list(tensors) if isinstance(tensors, _SEQUENCES) else [tensors] * count
