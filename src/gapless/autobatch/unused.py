"""Keeps a backward pass from acting on the parts of a shared graph that only unused results lead to.

Autograd runs every node that it can reach. torch's own nodes turn no gradient into no gradient, but a custom function
is given zeros instead, and a hook is called with None. In the loop neither would run.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from ..torch_private import backward_pass_id, function_of, skip_backward_if, tensor_hooks

_MARK = "gapless.map skips it when unused"


def skip_unused_nodes(start: Any) -> None:
    """For all the nodes that the node `start` leads to."""
    stack = [start]
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is None:
                continue
            if isinstance(node, BackwardCFunction):
                if _MARK in vars(node):
                    continue
                vars(node)[_MARK] = True
                _skip_function(node)
            elif hasattr(node, "variable"):
                skip_unused_hooks(node.variable)
            elif _MARK in node.metadata:
                continue
            else:
                node.metadata[_MARK] = True
            stack.append(node)


class SkippingHook:
    """A tensor's hook that is not called when there is no gradient."""

    def __init__(self, hook: Callable[[torch.Tensor], Any]) -> None:
        functools.update_wrapper(self, hook)
        self._hook = hook

    def __call__(self, grad: torch.Tensor | None) -> Any:
        return None if grad is None else self._hook(grad)


def skip_unused_hooks(x: torch.Tensor) -> None:
    hooks = tensor_hooks(x)
    for key, hook in list(hooks.items()):
        if type(hook) is not SkippingHook:
            hooks[key] = SkippingHook(hook)


def _skip_function(node: Any) -> None:
    """With the hooks of its node, which is where a module's backward hooks are."""
    if getattr(function_of(node), "handles_no_gradient", False):
        return
    unused_in: set[int] = set()  # backward passes

    def note(grads: Sequence[torch.Tensor | None]) -> None:
        if all(grad is None for grad in grads):
            unused_in.add(backward_pass_id())

    def is_unused() -> bool:
        return backward_pass_id() in unused_in

    def skipping(hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *grads: None if is_unused() else hook(*grads)

    node.register_prehook(note)
    skip_backward_if(node, is_unused)
    hooks = node.register_hook(lambda *grads: None).hooks_dict_ref()
    hooks.update({key: skipping(hook) for key, hook in hooks.items()})
