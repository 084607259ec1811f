"""Ops that ask about a padded tensor and its gradient, and read none of its values."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..ragged.dispatch import Op, Rule, getters, name_of, setters, spelled_out
from ..ragged.trees import listed
from ..torch_private import TENSOR_ATTRIBUTES, TENSOR_QUESTIONS, as_plain_tensors, ignoring_overrides
from .aliases import make_plain, set_value, value_of
from .calls import any_padding, whole
from .hooks import GradientHook
from .tensor import PaddedTensor, data_gradient, dense_gradient, wrap
from .values import Dense, is_tracked, settled

# Each takes the op and its arguments as they were given.
QUERIES: dict[Op, Callable[..., Any]] = {}


def query(*ops: Op | str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        QUERIES.update(dict.fromkeys(spelled_out(ops), function))
        return function

    return register


@query(
    "size dim ndimension numel nelement element_size stride storage_offset is_contiguous is_floating_point is_complex "
    "is_signed is_inference is_conj is_neg get_device is_same_size result_type __len__ __hash__ __dir__",
    TENSOR_QUESTIONS,
    *getters("shape dtype device ndim layout itemsize nbytes names grad_fn is_leaf retains_grad output_nr"),
    *getters("is_cpu is_cuda is_xpu is_mps is_meta is_nested is_sparse is_sparse_csr is_quantized is_mkldnn"),
    *getters(TENSOR_ATTRIBUTES),
)
def about_itself(op: Op, *args: Any, **kwargs: Any) -> Any:
    with as_plain_tensors():
        return op(*args, **kwargs)


@query(
    "zeros_like ones_like empty_like full_like rand_like randn_like randint_like new_zeros new_ones new_empty new_full "
    "new_tensor new"
)
def make_like(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Inside a call the result is a padded tensor too, so that unknowns can be written to it."""
    result = op(_stand_in(x), *map(whole, args), **{name: whole(other) for name, other in kwargs.items()})
    if type(x) is not PaddedTensor or x._value.tokens is None or not result.is_floating_point():
        return result
    value = Dense(result)
    value.tokens = x._value.tokens
    return wrap(value)


def _stand_in(x: PaddedTensor) -> torch.Tensor:
    return x._value.data.new_empty(()).expand(x.shape) if type(x) is PaddedTensor else x


@query("view_as reshape_as expand_as")
def shaped_as(op: Op, x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return getattr(x, name_of(op).removesuffix("_as"))(other.shape)


@query("type_as")
def type_as(op: Op, x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return x.to(other.device, other.dtype)


@query(F.multi_head_attention_forward)
def by_its_steps(op: Op, *args: Any, **kwargs: Any) -> Any:
    return ignoring_overrides(op)(*args, **kwargs)


@query(*getters("requires_grad"))
def requires_grad(op: Op, x: PaddedTensor) -> bool:
    return about_itself(op, x) or is_tracked(x._value)


@query("requires_grad_", *setters("requires_grad"))
def set_requires_grad(op: Op, x: PaddedTensor, requires_grad: bool = True) -> Any:
    """An output that becomes a leaf becomes a plain tensor, which an optimiser can hold."""
    if requires_grad and x.requires_grad:
        return x
    if x._value.tokens is None:
        data = whole(x)
        if data.requires_grad and not data.is_leaf:
            return op(data, requires_grad)  # for its error
        base = None if x._alias is None else x._alias.base
        if base is not None and not base.requires_grad:  # `nn.Parameter` wants `x.detach()` to have the type of `x`
            make_plain(base, whole(base).clone())
        make_plain(x, data.detach().clone())
        return op(x, requires_grad)
    return about_itself(op, x, requires_grad)


@query("detach_")
def detach_(op: Op, x: PaddedTensor) -> PaddedTensor:
    set_value(x, x.detach())
    return x


@query(*setters("data"))
def set_data(op: Op, x: torch.Tensor, data: torch.Tensor) -> None:
    if type(x) is PaddedTensor:
        make_plain(x, whole(x).clone())
    op(x, whole(data))


def _tracked_value(x: PaddedTensor) -> Any:
    """The value through whose data the gradient of `x` flows."""
    with torch.enable_grad():
        value = settled(value_of(x))
    return x._first or value


def _padding_of(x: PaddedTensor) -> torch.Tensor | None:
    """What the stock call gave for `x`, if its padding was read, since a part of the gradient then flows there."""
    padding = None if x._recipe is None else x._recipe.result
    return padding if is_tracked(padding) else None


def _also_for_padding(x: PaddedTensor, watch: Callable[[torch.Tensor], Any]) -> None:
    if (padding := _padding_of(x)) is not None:
        watch(padding)
    elif x._recipe is not None:
        x._recipe.watchers.append(lambda padding: padding.requires_grad and watch(padding))


@query("retain_grad")
def retain_grad(op: Op, x: PaddedTensor) -> None:
    op(_tracked_value(x).data)
    _also_for_padding(x, op)


@query(*getters("grad"))
def read_grad(op: Op, x: PaddedTensor) -> torch.Tensor | None:
    if x.is_leaf:
        return about_itself(op, x)
    value, padding = _tracked_value(x), _padding_of(x)
    return _total(value.data.grad, value, padding.grad if padding is not None and padding.retains_grad else None)


@query(*setters("grad"))
def write_grad(op: Op, x: torch.Tensor, grad: torch.Tensor | None) -> None:
    about_itself(op, x, any_padding(grad))


def _total(of_data: torch.Tensor | None, value: Any, of_padding: torch.Tensor | None) -> torch.Tensor | None:
    if of_data is None:
        return of_padding
    grad = dense_gradient(of_data, value)
    return grad if of_padding is None else grad + of_padding


@query("register_hook")
def register_hook(op: Op, x: PaddedTensor, hook: Callable[[torch.Tensor], Any]) -> Any:
    value = _tracked_value(x)
    on_data = GradientHook(hook, value, x._recipe)
    keep = on_data.of_padding.append  # unlike the hook, it does not refer to the recipe, which holds the padding
    _also_for_padding(x, lambda padding: op(padding, keep))
    return op(value.data, on_data)


def _roots(outputs: Any, grads: Any) -> tuple[list[Any], list[Any]]:
    """Where a backward pass starts. Inside a call, as under reentrant checkpointing, the padding has no gradient."""
    roots, seeds = [], []
    for x, grad in zip(listed(outputs), listed(grads, len(listed(outputs))), strict=True):
        if type(x) is PaddedTensor and x._value.tokens is not None and grad is not None:
            value = _tracked_value(x)
            x, grad = value.data, data_gradient(grad, value)
        with torch.enable_grad():
            roots.append(whole(x))
        seeds.append(any_padding(grad))
    return roots, seeds


@query(torch.autograd.backward, torch.Tensor.backward)
def backward(
    op: Op, tensors: Any, gradient: Any = None, grad_tensors: Any = None, inputs: Any = None, **kwargs: Any
) -> None:
    roots, seeds = _roots(tensors, grad_tensors if gradient is None else gradient)
    if inputs is not None:
        inputs = [part for x in listed(inputs) for part in _parts(x) if part is not None]
    torch.autograd.backward(roots, seeds, inputs=inputs, **kwargs)


def _parts(x: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (_tracked_value(x).data, _padding_of(x)) if type(x) is PaddedTensor else (x, None)


@query(torch.autograd.grad)
def grad(op: Op, outputs: Any, inputs: Any, grad_outputs: Any = None, **kwargs: Any) -> tuple[Any, ...]:
    roots, seeds = _roots(outputs, grad_outputs)
    parts = [_parts(x) for x in listed(inputs)]
    if any(padding is not None for _, padding in parts):
        kwargs["allow_unused"] = True
    grads = iter(op(roots, [part for pair in parts for part in pair if part is not None], seeds, **kwargs))
    found = []
    for x, (_, padding) in zip(listed(inputs), parts, strict=True):
        of_data, of_padding = next(grads), None if padding is None else next(grads)
        if type(x) is not PaddedTensor:
            found.append(of_data)
        elif kwargs.get("is_grads_batched") and of_data is not None:
            rows = torch.stack([dense_gradient(row, _tracked_value(x)) for row in of_data])
            found.append(rows if of_padding is None else rows + of_padding)
        else:
            found.append(_total(of_data, _tracked_value(x), of_padding))
    return tuple(found)
