"""The sparse operators: checks and gradients. Each one's derivative is another, so gradients go to any order."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..devices import backend
from ..epilogue import ACTIVATIONS, Epilogue
from ..operator import Operator, require_alike
from .call import Product
from .pattern import LARGEST, Pattern
from .window import Window


def _check(pattern: Pattern, window: Window | None, inputs: Sequence[int], outputs: Sequence[int]) -> None:
    """Raises unless a tensor of shape `inputs` can give one of shape `outputs`."""
    if window is None:
        sound = (*inputs[-1:], *outputs[-1:]) == pattern.shape[::-1] and tuple(inputs[:-1]) == tuple(outputs[:-1])
    else:
        sound = (
            len(inputs) == len(outputs) == 4
            and min(*window.size, *window.stride, *window.dilation, window.groups, *inputs[2:], *outputs[2:]) > 0
            and (outputs[0], outputs[1], outputs[1] % window.groups) == (inputs[0], pattern.rows, 0)
            and inputs[1] * window.taps == pattern.columns * window.groups
            and max(math.prod(inputs[2:]), math.prod(outputs[2:])) < LARGEST // 2
            and all(
                cells + windows * stride + abs(padding) + size * dilation < LARGEST
                for cells, windows, size, stride, padding, dilation in zip(
                    inputs[2:], outputs[2:], *window[:4], strict=True
                )
            )
        )
    if not sound:
        raise ValueError(
            f"a sparse matrix of {pattern.shape}{f' and {window}' if window else ''} can't map a tensor of shape "
            f"{tuple(inputs)} to one of {tuple(outputs)}."
        )


def _require_vector(name: str, tensor: torch.Tensor, size: int) -> torch.Tensor:
    if tensor.shape != (size,):
        raise ValueError(f"a sparse matrix needs its {name} to have shape ({size},), not {tuple(tensor.shape)}.")
    return tensor.contiguous()


def _run_product(
    x: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    code: torch.Tensor,
    numbers: list[int],
    shape: list[int],
    adjoint: bool,
    channels_last: bool,
    activation: str | None,
) -> torch.Tensor:
    pattern, window = Pattern.decode(code), Window.of(numbers)
    require_alike("a sparse product", input=x, weight=values, **({} if bias is None else {"bias": bias}))
    _check(pattern, window, *((shape, x.shape) if adjoint else (x.shape, shape)))
    if activation not in ACTIVATIONS or (activation and x.dtype == torch.float64):
        raise ValueError(f"a sparse product in {x.dtype} can't apply the activation {activation!r}.")
    values = _require_vector("values", values, pattern.count)
    bias = None if bias is None else _require_vector("bias", bias, shape[1 if window else -1])
    call = Product(x, values, bias, pattern, window, shape, adjoint, channels_last, Epilogue(activation))
    return backend(__package__, x).multiply(call)


def _fake_product(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    order = torch.channels_last if rest[3] and rest[6] else torch.contiguous_format
    return torch.empty(rest[4], dtype=x.dtype, device=x.device, memory_format=order)


def _run_sampled(
    grad: torch.Tensor, x: torch.Tensor, code: torch.Tensor, numbers: list[int], count: int
) -> torch.Tensor:
    pattern, window = Pattern.decode(code), Window.of(numbers)
    require_alike("a sampled product", gradient=grad, input=x)
    _check(pattern, window, x.shape, grad.shape)
    out = backend(__package__, x).sampled(grad, x, pattern, window)
    return _require_vector("values", out, count)


def _run_move(source: torch.Tensor, code: torch.Tensor, size: int, to_dense: bool) -> torch.Tensor:
    pattern = Pattern.decode(code)
    require_alike("a sparse matrix", values=source)
    source = _require_vector("values", source, pattern.count if to_dense else pattern.rows * pattern.columns)
    return _require_vector("values", backend(__package__, source).move(source, pattern, to_dense), size)


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, values, _, code, ctx.numbers, _, ctx.adjoint, ctx.channels_last, ctx.activation = inputs
    ctx.shape = list(x.shape)
    ctx.save_for_backward(x if values.requires_grad else None, values, code)


def _differentiate_product(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    if ctx.activation:
        raise NotImplementedError("a fused activation has no gradient. Apply it after the product instead.")
    (x, values, code), grads = ctx.saved_tensors, list[torch.Tensor | None]([None] * 9)
    if ctx.needs_input_grad[0]:
        grads[0] = product(grad, values, None, code, ctx.numbers, ctx.shape, not ctx.adjoint, ctx.channels_last, None)
    if ctx.needs_input_grad[1]:
        grads[1] = sampled(*((x, grad) if ctx.adjoint else (grad, x)), code, ctx.numbers, values.size(0))
    if ctx.needs_input_grad[2]:
        grads[2] = grad.sum((0, 2, 3)) if ctx.numbers else grad.unsqueeze(0).flatten(0, -2).sum(0)
    return tuple(grads)


def _save_sampled(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.numbers = inputs[3]
    ctx.save_for_backward(*inputs[:3])


def _differentiate_sampled(ctx: Any, weights: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    grad, x, code = ctx.saved_tensors
    of_grad = product(x, weights, None, code, ctx.numbers, list(grad.shape), False, False, None)
    return of_grad, product(grad, weights, None, code, ctx.numbers, list(x.shape), True, False, None), None, None, None


def _save_move(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.size, ctx.to_dense = inputs[0].size(0), inputs[3]
    ctx.save_for_backward(inputs[1])


product = Operator(
    "sparse_product(Tensor x, Tensor values, Tensor? bias, Tensor code, int[] window, SymInt[] shape, bool adjoint, "
    "bool channels_last, str? activation) -> Tensor",
    _run_product,
    _fake_product,
)
sampled = Operator(
    "sparse_sampled(Tensor grad, Tensor x, Tensor code, int[] window, SymInt count) -> Tensor",
    _run_sampled,
    lambda grad, x, code, numbers, count: x.new_empty(count),
)
move = Operator(
    "sparse_move(Tensor source, Tensor code, SymInt size, bool to_dense) -> Tensor",
    _run_move,
    lambda source, code, size, to_dense: source.new_empty(size),
)
product.differentiate(_save_product, _differentiate_product)
sampled.differentiate(_save_sampled, _differentiate_sampled)
move.differentiate(
    _save_move, lambda ctx, grad: (move(grad, *ctx.saved_tensors, ctx.size, not ctx.to_dense), None, None, None)
)
