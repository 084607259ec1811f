"""The private PyTorch APIs that only `gl.map` uses. tests/autobatch fails when one changes."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

# Whether the running backward pass has `retain_graph=True`.
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
# The torch function modes that are on, the innermost last.
function_modes = torch.overrides._get_current_function_mode_stack
# The function in `torch.utils.checkpoint` that saves the arguments of a checkpoint with `use_reentrant=False`.
START_CHECKPOINT = "_checkpoint_without_reentrant_generator"


@contextlib.contextmanager
def only_modes(modes: Sequence[Any]) -> Iterator[None]:
    """Inside, exactly these torch function modes are on, subclasses see calls, and no `torch.func` transform does."""

    def replace(stack: Sequence[Any]) -> None:
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        for mode in stack:
            torch._C._push_on_torch_function_stack(mode)

    before = function_modes()
    try:
        replace(modes)
        with torch._C._EnableTorchFunction(), temporarily_clear_interpreter_stack():
            yield
    finally:
        replace(before)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For trial calls: no mode sees them, and no hook gets what they save for backward."""
    autograd: Any = torch._C._autograd
    has_hooks = autograd._top_saved_tensors_default_hooks(True) is not None
    if has_hooks:
        autograd._push_saved_tensors_default_hooks(lambda x: None, lambda x: None)
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield
    finally:
        if has_hooks:
            autograd._pop_saved_tensors_default_hooks()


def tensor_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """What `register_hook` has added. A change to the dict takes effect."""
    return tensor._backward_hooks or {}


def function_of(node: Any) -> type:
    """The custom autograd function that made a node."""
    return node._forward_cls


def skip_backward_if(node: Any, is_skipped: Callable[[], bool]) -> None:
    """A custom autograd function's node then gives no gradients, and does not run, whenever the condition holds."""
    reference = weakref.ref(node)

    def guarded(name: str) -> Callable[..., Any]:
        def apply(*grads: Any) -> Any:
            ctx: Any = reference()
            if is_skipped():
                return (None,) * len(ctx.needs_input_grad)
            return getattr(type(ctx), name)(ctx, *grads)

        return apply

    for name in ("apply", "apply_boxed"):
        if hasattr(node, name):
            setattr(node, name, guarded(name))
