"""Autograd's graph is that of the packed values. These rules give gradients their ragged form."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from ...torch_private import as_plain_tensors, is_transform_wrapper, make_dual, unpack_dual
from ..align import expanded, require_form
from ..dispatch import Op, getters, mixes_items, name_of, rule, setters
from ..flattened import View
from ..form import Form
from ..stand_ins import Prefix
from ..tensor import RaggedTensor, mark, marked, stored
from ..trees import listed

_PACKED = (RaggedTensor, View, Prefix)


def _like(grad: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor | None:
    """The packed gradient of `x` in the form of `x`."""
    return mark(stored(grad), x._form) if grad is not None and isinstance(x, RaggedTensor) else grad


def _packed(grad: torch.Tensor | None, form: Form | None) -> torch.Tensor | None:
    """A gradient that is ragged, padded or packed already, as a packed one."""
    if form is None or grad is None:
        return grad
    if isinstance(grad, RaggedTensor):
        require_form("use as gradients", form, grad)
    return expanded("use as a gradient", grad, form) if grad.dim() == len(form.dims) else grad


def _roots(outputs: Any, grads: Any) -> tuple[list[Any], list[Any]]:
    """Plain stand-ins. Disabling the subclass instead would also disable it in hooks and recomputation."""
    outputs = listed(outputs)
    pairs = zip(outputs, listed(grads, len(outputs)), strict=True)
    packed = [_packed(grad, getattr(out, "_form", None)) for out, grad in pairs]
    with torch.enable_grad():
        return [stored(out) if isinstance(out, _PACKED) else out for out in outputs], packed


def _edges(inputs: Any) -> list[Any]:
    with as_plain_tensors():
        return [get_gradient_edge(x) if isinstance(x, _PACKED) else x for x in listed(inputs)]


@rule(torch.autograd.backward, torch.Tensor.backward)
def backward(
    op: Op, tensors: Any, gradient: Any = None, grad_tensors: Any = None, inputs: Any = None, **kwargs: Any
) -> None:
    roots = _roots(tensors, grad_tensors if gradient is None else gradient)
    for x in listed(inputs):
        if isinstance(x, _PACKED) and not x.is_leaf:
            x.retain_grad()
    torch.autograd.backward(*roots, inputs=None if inputs is None else _edges(inputs), **kwargs)


@rule(torch.autograd.grad)
def grad(op: Op, outputs: Any, inputs: Any, grad_outputs: Any = None, **kwargs: Any) -> tuple[Any, ...]:
    if kwargs.get("is_grads_batched"):
        raise mixes_items("is_grads_batched", "needs dense inputs and outputs, though ragged ones may lie between")
    zeros = kwargs.pop("materialize_grads", False)
    roots, seeds = _roots(outputs, grad_outputs)
    if any(isinstance(x, _PACKED) and is_transform_wrapper(x) for x in listed(inputs)):
        with as_plain_tensors():  # these have no edges once their transform has returned, and no recomputation
            grads = op(listed(outputs), inputs, seeds, **kwargs)
    else:
        grads = op(roots, _edges(inputs), seeds, **kwargs)
    pairs = zip(grads, listed(inputs), strict=True)
    return tuple(torch.zeros_like(x) if found is None and zeros else _like(found, x) for found, x in pairs)


@rule(*getters("grad _grad"))
def read_grad(op: Op, x: RaggedTensor) -> torch.Tensor | None:
    with as_plain_tensors():
        return _like(op(x), x)


@rule(*setters("grad _grad data"))
def assign(op: Op, x: torch.Tensor, value: torch.Tensor | None) -> None:
    if not isinstance(x, RaggedTensor):
        raise TypeError("a dense tensor can't hold a ragged one as its data or gradient. Use .padded().")
    packed = _packed(value, x._form)
    with as_plain_tensors():
        if packed is not None and (packed.dim(), len(packed)) != (x.dim(), len(x)):
            raise ValueError(f"cannot assign packed values of shape {tuple(packed.shape)} to ones of {tuple(x.shape)}.")
        op(x, packed)
    if name_of(op) == "data":
        x._link = x._strides = None


@rule("register_hook")
def register_hook(op: Op, x: RaggedTensor, hook: Callable[[Any], Any]) -> Any:
    form = x._form  # not `x`, which its own hook would keep alive

    def on_packed(grad: torch.Tensor | None) -> torch.Tensor | None:
        return _packed(hook(None if grad is None else mark(stored(grad), form)), form)

    with as_plain_tensors():
        return op(x, on_packed)


@rule("requires_grad_ retain_grad detach_ share_memory_ register_post_accumulate_grad_hook")
def on_itself(op: Op, *args: Any, **kwargs: Any) -> Any:
    with as_plain_tensors():
        return op(*args, **kwargs)


@rule(make_dual)
def with_tangent(op: Op, x: torch.Tensor, tangent: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    if not isinstance(x, RaggedTensor):
        raise TypeError("a dense tensor can't have a ragged tangent. Use .padded().")
    return mark(op(stored(x), _packed(tangent, x._form), **kwargs), x._form)


@rule(unpack_dual)
def without_tangent(op: Op, x: RaggedTensor, *args: Any, **kwargs: Any) -> Any:
    return marked(op(stored(x), *args, **kwargs), x._form)
