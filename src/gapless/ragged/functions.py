"""A custom `autograd.Function` on ragged batches. Left alone, its `backward` would see the packed values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..torch_private import never_compiled
from .align import expanded, require_form
from .dispatch import mixes_items
from .entry import OURS
from .flattened import Flattened, flattened
from .form import Form
from .stand_ins import Separate
from .tensor import RaggedTensor, mark, stored
from .watch import inside

# Makes a plain tensor of packed values into what a tensor was.
Dress = Callable[[torch.Tensor], torch.Tensor]


def _dress_of(x: torch.Tensor) -> Dress | None:
    if type(x) is RaggedTensor:
        return functools.partial(mark, form=x._form)
    if type(x) is Flattened:
        return functools.partial(flattened, layout=x._layout, time_major=x._time_major)
    return None


def _dressed(tensors: Sequence[Any], dresses: Sequence[Dress | None]) -> tuple[Any, ...]:
    pairs = zip(tensors, dresses, strict=True)
    return tuple(x if dress is None or x is None or type(x) in OURS else dress(stored(x)) for x, dress in pairs)


def _packed(grad: torch.Tensor | None, form: Form | None, name: str) -> torch.Tensor | None:
    """A gradient as the engine takes it for an input of this form, or for a dense one."""
    if not isinstance(grad, torch.Tensor):
        return grad
    with inside():
        if getattr(grad, "_link", None) is not None:
            grad._link.refresh()  # type: ignore[attr-defined]
        if isinstance(grad, Separate) or (form is None and isinstance(grad, RaggedTensor)):
            raise mixes_items(name, "gives a dense input a gradient for each item. Sum it over the batch")
        if form is None:
            return grad
        if isinstance(grad, RaggedTensor):
            require_form("use as gradients", form, grad)
        elif grad.dim() != len(form.dims):
            raise mixes_items(name, f"gives a ragged input a dense gradient of shape {tuple(grad.shape)}")
        return expanded("use as a gradient", grad, form)


@functools.cache
def _ragged_node(kind: type) -> type:
    """The class of a Function's node, with ragged gradients and saved tensors."""
    base: Any = kind

    def of_inputs(node: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
        forms = [*node._input_forms, *[None] * len(grads)]
        return tuple(_packed(grad, form, kind.__name__) for grad, form in zip(grads, forms, strict=False))

    def apply(node: Any, *grads: Any) -> Any:
        results = base.apply(node, *_dressed(grads, node._outputs))
        return of_inputs(node, results if isinstance(results, tuple) else (results,))

    def saved_tensors(node: Any) -> tuple[Any, ...]:
        saved = base.saved_tensors.__get__(node)
        return _dressed(saved, getattr(node, "_saved", [None] * len(saved)))

    def register_hook(node: Any, hook: Callable[..., Any]) -> Any:
        """A module's backward hooks are the hooks of a Function whose inputs are its outputs."""
        outputs, forms = node._outputs, node._tensor_forms  # not the node, which its own hook would keep alive
        inputs = [None if form is None else functools.partial(mark, form=form) for form in forms]

        def on_packed(of_inputs: Any, of_outputs: Any) -> Any:
            changed = hook(_dressed(of_inputs, inputs), _dressed(of_outputs, outputs))
            if changed is None:
                return None
            return tuple(_packed(grad, form, "a hook") for grad, form in zip(changed, forms, strict=True))

        return base.register_hook(node, on_packed)

    return type(
        kind.__name__,
        (kind,),
        {"apply": apply, "saved_tensors": property(saved_tensors), "register_hook": register_hook},
    )


@never_compiled
def apply_function(apply: Callable[..., Any], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Every `Function.apply` comes here."""
    is_ours = not OURS.isdisjoint(map(type, args))
    links = [(x, x._link) for x in args if getattr(x, "_link", None) is not None] if is_ours else []
    for _, link in links:
        with inside():
            link.refresh()
    result = apply(*args, **kwargs)
    outputs = result if type(result) is tuple else (result,)
    if not is_ours and OURS.isdisjoint(map(type, outputs)):
        return result
    is_tracked = torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in args)
    if is_tracked and any(
        type(x) is Separate and (x.requires_grad or (x.is_floating_point() and any(x is y for y in outputs)))
        for x in (*args, *outputs)
    ):
        raise mixes_items(function.__name__, "can't differentiate a tensor that was made from a ragged size")
    for x, link in links:
        if is_tracked and any(x is output for output in outputs):  # it was changed in place, and has a new history
            with inside():
                link.require_writable(apply, True)
                link.write_back(True, True)
    nodes = (x.grad_fn for x in outputs if isinstance(x, torch.Tensor) and not isinstance(x, Separate))
    node: Any = next((node for node in nodes if getattr(node, "_forward_cls", None) is function), None)
    if node is not None and is_tracked:
        kind: type = type(node)
        node.__class__ = _ragged_node(kind)
        node._outputs = list(map(_dress_of, outputs))
        node._input_forms = [x._form if type(x) is RaggedTensor else None for x in args]
        node._tensor_forms = [getattr(x, "_form", None) for x in args if isinstance(x, torch.Tensor)]
    return result


def note_saved(ctx: Any, tensors: tuple[Any, ...]) -> None:
    """Every `save_for_backward` comes here. torch gives back outputs, and all under checkpointing, as plain tensors."""
    if not OURS.isdisjoint(map(type, tensors)):
        ctx._saved = list(map(_dress_of, tensors))
