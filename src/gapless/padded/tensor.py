"""`PaddedTensor`: a tensor of the stock shape, some of whose values were not computed."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from ..kernels.batched_gradients import takes_batched_gradients
from ..torch_private import (
    DISTRIBUTED_SINK,
    as_plain_tensors,
    can_nest_backward,
    never_compiled,
    swap_contents,
    with_no_memory,
)
from .recipe import Need, Recipe
from .values import Deferred, Dense, Packed, Value, at_rows, data_of, harmless, is_tracked, settled, unpacked

_NO_NODE = object()


class PaddedTensor(torch.Tensor):
    """It has no memory, so nothing can read it by accident. Its ops run on its `Value`, and so does autograd.

    For code that works below `__torch_function__`, such as an `autograd.Function`, it has a `grad_fn` of its own.
    """

    _value: Value
    _recipe: Recipe | None = None  # for an output, or something made from one
    _node: Any = _NO_NODE  # the `grad_fn` that leads to the value's data
    _alias: Any = None  # how it shares memory with others
    _first: Value | None = None  # its value before its padding was read, which is what gradients have gone through
    _call: ClassVar[Callable[..., Any]]
    _call_below: ClassVar[Callable[..., Any]]

    @classmethod
    @never_compiled
    def __torch_function__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return cls._call(op, args, kwargs or {})

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls._call_below(op, args, kwargs or {})

    # Models ask for these several times in each layer.
    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._value.shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._value.dtype

    def size(self, dim: int | None = None) -> Any:
        return self._value.shape if dim is None else self._value.shape[dim]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return read_all(self).detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(read_all(self), memo)


def read_all(x: PaddedTensor) -> torch.Tensor:
    """A plain copy, padding and all."""
    return x._call(_with_no_rule, (x,), {})


def _with_no_rule(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def wrap(value: Value, recipe: Recipe | None = None) -> PaddedTensor:
    is_linked = torch.is_grad_enabled()
    if is_linked and value.data.requires_grad:
        x = _Link.apply(value.data, value, recipe)
    elif is_linked and isinstance(value, Deferred) and value.operands:
        x = _LinkUnread.apply(value, recipe, *value.operands)
    else:
        x, is_linked = with_no_memory(PaddedTensor, value.shape, value.data), False
    if is_linked:
        with as_plain_tensors():
            x._node = x.grad_fn
    x._value, x._recipe = value, recipe
    return x


def replace(x: torch.Tensor, other: torch.Tensor) -> None:
    """Makes the object `x` be `other`, which must not be used afterwards. Autograd keeps the old `x` if it saved it."""
    alias = vars(x).get("_alias")
    swap_contents(x, other)
    if isinstance(x, PaddedTensor):
        x._alias = alias


def is_unread(value: Value) -> bool:
    """Whether it is an output that has yet to be computed."""
    return isinstance(value, Deferred) and value.tokens is None


def own_value(x: PaddedTensor) -> Value:
    """The value, tied to any `grad_fn` that `x` was given from outside, as the result of an `autograd.Function` is."""
    value = x._value
    if is_unread(value):
        value = x._value = settled(value)
    if torch.is_grad_enabled():
        with as_plain_tensors():
            is_foreign = x.requires_grad and x.grad_fn is not x._node
            if is_foreign:
                x._node = x.grad_fn
        if is_foreign:
            return _follow_foreign_node(x)
    elif isinstance(value, Deferred) and value.is_tracked and value.tokens and not value.operands:
        value.tokens.stop("an autograd.Function takes attention's scores, or a tensor that was written through a view")
    return value


def _follow_foreign_node(x: PaddedTensor) -> Value:
    old = settled(x._value)
    x._value = old.with_data(_Unlink.apply(x, old))
    x._value.tokens = old.tokens
    if x._recipe is not None and not old.is_known:
        modes = x._recipe.modes._replace(is_inference=False, has_grad=True)
        if type(x._node).__name__ == DISTRIBUTED_SINK:  # it changes no gradient, and allows no nested backward pass
            x._recipe.modes = modes
            return x._value
        zeros = _Unlink.apply(x, Dense(old.data.new_zeros(()).expand(old.shape)))  # they lead the gradient to `x`
        x._recipe = Recipe(lambda padding: padding.detach() + zeros, [Need(x._recipe, None)], modes)
    return x._value


def dense_gradient(grad: torch.Tensor, value: Value) -> torch.Tensor:
    """The gradient of a value's data, in the stock shape. Nothing depends on the unknown cells, so they get zeros."""
    return unpacked(value.with_data(grad)).contiguous() if isinstance(value, Packed) else grad


def data_gradient(grad: Any, value: Any) -> torch.Tensor:
    """The reverse of `dense_gradient`."""
    if isinstance(grad, PaddedTensor):
        grad = grad._value
    if not isinstance(value, Packed):
        return harmless(Dense(harmless(grad, 0), value.unknown), 0)
    found = at_rows(grad, value.rows, value.dims, value.dim())
    if found is None:
        found = at_rows(harmless(grad, 0), value.rows, value.dims, value.dim())
    return found.expand(value.data.shape)  # type: ignore[union-attr]


class _Link(torch.autograd.Function):
    """From a value's data to its `PaddedTensor`."""

    @staticmethod
    def forward(ctx: Any, data: torch.Tensor, value: Value, recipe: Recipe | None) -> Any:
        ctx.value, ctx.recipe = value, recipe
        return with_no_memory(PaddedTensor, value.shape, data)

    @staticmethod
    @takes_batched_gradients
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        if ctx.recipe is not None and not ctx.value.is_known:
            send_to_padding(grad, ctx.value, ctx.recipe)
        return data_gradient(grad, ctx.value), None, None


class _LinkUnread(torch.autograd.Function):
    """From the operands of a value that has yet to be computed to its `PaddedTensor`."""

    @staticmethod
    def forward(ctx: Any, value: Deferred, recipe: Recipe | None, *operands: torch.Tensor) -> Any:
        ctx.value, ctx.recipe = value, recipe
        return with_no_memory(PaddedTensor, value.shape, value.data)

    @staticmethod
    @takes_batched_gradients
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        result = settled(ctx.value)
        if ctx.recipe is not None and not result.is_known:
            send_to_padding(grad, result, ctx.recipe)
        options = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
        return None, None, *torch.autograd.grad(result.data, ctx.value.operands, data_gradient(grad, result), **options)


def send_to_padding(grad: Any, value: Any, recipe: Recipe) -> None:
    """A function that read an output's padding may give it a gradient, which belongs to the call that computed it."""
    if isinstance(grad, PaddedTensor):
        grad = harmless(grad._value, 0) if grad._recipe is None else read_all(grad)
    of_padding = grad.masked_fill(~value.unknown, 0)
    if not of_padding.any() or not is_tracked(padding := recipe.follow()):
        return
    if not can_nest_backward():
        raise RuntimeError(
            "an autograd.Function or a hook gave a gradient to the padding of an accelerated model's output, which "
            "only .backward() can pass on. Run the step again: such calls now run as stock."
        )
    torch.autograd.backward(padding, of_padding, retain_graph=True)


class _Unlink(torch.autograd.Function):
    """From a `PaddedTensor` to its value's data."""

    @staticmethod
    def forward(ctx: Any, x: PaddedTensor, value: Value) -> torch.Tensor:
        ctx.value = value
        return data_of(value).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return dense_gradient(grad, ctx.value), None
