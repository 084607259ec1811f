"""A sparse matrix times dense activations, as a linear layer or a convolution.

`values` is a vector: the nonzeros in row-major order, or all of a matrix that is too full to gain from leaving out
its zeros. Either form runs sparse or dense, whichever is faster, and only the nonzeros get a gradient.
The two products also take it with trailing dims of size 1, as a layer's parameter has them.
"""

import math
import weakref
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F

from ...torch_private import is_plain_inference, is_transformed, overrides_ops
from ..devices import backend, has_kernels, needs_reference, on_device, on_gpu, queue_of
from ..epilogue import ACTIVATIONS, Epilogue
from ..operator import FLOATS, cast_as_autocast, per_token
from . import operators, reference
from .call import grouped
from .cost import MOST_COMPACT_DENSITY, prefers_dense, prefers_own_dense
from .pattern import Pattern
from .window import Window

__all__ = [
    "ACTIVATIONS",
    "MOST_COMPACT_DENSITY",
    "Pattern",
    "Window",
    "compact",
    "conv2d",
    "dense",
    "mask_of",
    "sparse_linear",
    "stored",
]
_general: Any = object()  # the route of a call that needs every check


def stored(values: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    """Compact values in the form in which a layer holds them."""
    return values if pattern.density <= MOST_COMPACT_DENSITY else dense(values, pattern).flatten()


def compact(values: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    """The nonzeros, from either form."""
    if values.size(0) == pattern.count:
        return values
    if not has_kernels(values) or needs_reference(values):
        return reference.gather(values, pattern)
    return operators.move(values, pattern.code, pattern.count, False)


def dense(values: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    """The `(rows, columns)` matrix, from either form. It may share the values' memory."""
    cells = pattern.rows * pattern.columns
    if values.size(0) == cells and pattern.count < cells:
        is_tracked = values.requires_grad and torch.is_grad_enabled()
        if torch.compiler.is_compiling():
            values = compact(values, pattern) if is_tracked else values
        elif is_transformed():  # `requires_grad` knows nothing of tangents, nor of what a vmap hides
            values = compact(values, pattern)
        elif is_tracked:
            values = _masking_gradient(values, pattern)
    if values.size(0) != cells:
        plain = not has_kernels(values) or needs_reference(values)
        values = reference.scatter(values, pattern) if plain else operators.move(values, pattern.code, cells, True)
    return values.view(pattern.shape)


def mask_of(pattern: Pattern, device: torch.device, keep: bool = False) -> torch.Tensor:
    """The pattern as flat booleans. `keep` caches them, for what needs them at every step of training."""
    if keep:
        return pattern.derive(("mask", queue_of(device)), lambda: mask_of(pattern, device))
    with torch.inference_mode(False):
        mask = torch.zeros(pattern.rows * pattern.columns, dtype=torch.bool, device=device)
        return mask.index_fill_(0, on_device(pattern.places().numpy(), device), True)


@per_token
def sparse_linear(
    x: torch.Tensor, values: torch.Tensor, pattern: Pattern, bias: torch.Tensor | None, activation: str | None
) -> torch.Tensor:
    """`activation(F.linear(x, matrix, bias))`"""
    values = values.view(-1) if values.dim() > 1 else values
    if key := inference_form(x, values, bias, activation):
        route = pattern.recall(key) or pattern.remember(
            key, lambda: inference_route(x, values, pattern, bias, activation) or _general
        )
        if route is not _general:
            return route(x, values, bias)
    if not x.is_nested and (not x.dim() or x.size(-1) != pattern.columns):
        raise ValueError(
            f"a sparse layer of {pattern.columns} -> {pattern.rows} features got an input of shape {tuple(x.shape)}. "
            f"Its last dim must be {pattern.columns}."
        )
    _require_one_device(x, values)
    x, values, bias = cast_as_autocast(x, values, bias)
    if _needs_dense(x) or _runs_dense(x, math.prod(x.shape[:-1]), values, pattern):
        return ACTIVATIONS[activation](F.linear(x, dense(values, pattern), bias))
    return _product(x, values, bias, pattern, [], [*x.shape[:-1], pattern.rows], False, activation)


def conv2d(
    x: torch.Tensor,
    values: torch.Tensor,
    pattern: Pattern,
    bias: torch.Tensor | None,
    window: Window,
    after: tuple[int, int],
    activation: str | None = None,
) -> torch.Tensor:
    """The matrix is the weight, flattened after its first dim. `after` is the padding that follows the last cell."""
    values = values.view(-1) if values.dim() > 1 else values
    key = inference_form(x, values, bias, activation, window, after)
    if key and (route := pattern.recall(key)):
        return route(x, values, bias)
    channels = pattern.columns // window.taps * window.groups
    if x.dim() not in (3, 4) or x.size(-3) != channels:
        raise ValueError(
            f"a sparse convolution of {channels} -> {pattern.rows} channels got an input of shape {tuple(x.shape)}. "
            f"It must be (images, {channels}, height, width)."
        )
    _require_one_device(x, values)
    if x.dim() == 3:
        return conv2d(x[None], values, pattern, bias, window, after, activation)[0]
    if not (_needs_dense(x) or (type(x) is not torch.Tensor and overrides_ops(x))):
        x, values, bias = cast_as_autocast(x, values, bias)
        height, width = (
            (x.size(2 + n) + window.padding[n] + after[n] - window.dilation[n] * (window.size[n] - 1) - 1)
            // window.stride[n]
            + 1
            for n in (0, 1)
        )
        channels_last = x.stride(1) == 1 and channels > 1
        tokens = height * width * (x.size(0) if channels_last else 1)
        fits = height > 0 and width > 0 and x.numel() > 0  # else torch has the right error, or the empty result
        if fits and not _runs_dense(x, tokens, values, pattern, window.groups):
            shape = [x.size(0), pattern.rows, height, width]
            out = _product(x, values, bias, pattern, window.numbers(), shape, channels_last, activation)
            if key and _needs_no_copy(values, pattern, bias, activation):
                call = (
                    weakref.proxy(grouped(pattern, window)),
                    window,
                    shape,
                    False,
                    channels_last,
                    Epilogue(activation),
                )
                convolve = backend(__name__, x).convolve
                pattern.remember(key, lambda: lambda *tensors: convolve(*tensors, *call))
            return out
    return ACTIVATIONS[activation](reference.conv2d(x, dense(values, pattern), bias, window, after))


def inference_form(x: torch.Tensor, values: torch.Tensor, bias: torch.Tensor | None, *settings: Hashable) -> Hashable:
    """All that checks and choices depend on, if this is eager inference on a CPU; else None.

    Such calls are checked once for each form, and then go straight to the kernel: one token takes microseconds.
    """
    if torch.compiler.is_compiling() or not is_plain_inference(x, values, bias) or on_gpu(x):
        return None
    of_bias = None if bias is None else (bias.shape, bias.dtype, bias.is_contiguous())
    of_values = (values.shape, values.dtype, values.is_contiguous())
    return x.shape, x.stride(), x.dtype, of_values, of_bias, settings, torch.get_num_threads()


def inference_route(
    x: torch.Tensor, values: torch.Tensor, pattern: Pattern, bias: torch.Tensor | None, activation: str | None
) -> Any:
    """The function of `x`, the values and the bias for eager inference on tensors of these forms, if there is one."""
    is_sound = (
        x.dtype in FLOATS
        and x.dtype == values.dtype
        and x.shape[-1:] == (pattern.columns,)
        and pattern.columns > 0
        and values.is_contiguous()
        and values.shape in ((pattern.count,), (pattern.rows * pattern.columns,))
        and (bias is None or (bias.dtype == x.dtype and bias.shape == (pattern.rows,) and bias.is_contiguous()))
    )
    if not is_sound or (activation and x.dtype == torch.float64):
        return None
    tokens, full, cpu = x.numel() // pattern.columns, values.numel() > pattern.count, backend(__name__, x)
    owner = weakref.proxy(pattern)  # which keeps the function
    if not (full and x.dtype == torch.float32 and prefers_own_dense(pattern, tokens)):
        if _runs_dense(x, tokens, values, pattern):
            return lambda x, values, bias: ACTIVATIONS[activation](F.linear(x, dense(values, owner), bias))
        if full:
            return lambda x, values, bias: cpu.linear(x, compact(values, owner), bias, owner, Epilogue(activation))
    return cpu.prepared_linear(x, values, owner, Epilogue(activation))


def _needs_no_copy(values: torch.Tensor, pattern: Pattern, bias: torch.Tensor | None, activation: str | None) -> bool:
    """Whether a kernel needs no copy of the values or the bias, and can apply the activation."""
    is_contiguous = values.is_contiguous() and (bias is None or bias.is_contiguous())
    return is_contiguous and values.size(0) == pattern.count and not (activation and values.dtype == torch.float64)


def _require_one_device(x: torch.Tensor, values: torch.Tensor) -> None:
    if x.device != values.device:
        raise TypeError(f"a sparse layer on {values.device} got an input on {x.device}. Move one of them with .to().")


def _needs_dense(x: torch.Tensor) -> bool:
    return x.is_meta or x.is_nested or x.layout != torch.strided or needs_reference(x)


def _runs_dense(x: torch.Tensor, tokens: int, values: torch.Tensor, pattern: Pattern, groups: int = 1) -> bool:
    stored_dense = values.size(0) == pattern.rows * pattern.columns
    if torch.compiler.is_compiling() or on_gpu(x):  # one graph serves every token count, and the GPU's operator chooses
        return stored_dense
    key = (tokens, x.dtype, stored_dense, groups)
    return pattern.remember(key, lambda: prefers_dense(pattern, *key))


def _product(
    x: torch.Tensor,
    values: torch.Tensor,
    bias: torch.Tensor | None,
    pattern: Pattern,
    numbers: list[int],
    shape: list[int],
    channels_last: bool,
    activation: str | None,
) -> torch.Tensor:
    tracked = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, values, bias))
    fused, after = (None, activation) if tracked or x.dtype == torch.float64 else (activation, None)
    out = operators.product(
        x, compact(values, pattern), bias, pattern.code, numbers, shape, False, channels_last, fused
    )
    return ACTIVATIONS[after](out)


def _masking_gradient(values: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    """The same values, whose zeros get no gradient."""
    mask = mask_of(pattern, values.device, keep=True)
    values = values.view_as(values)
    values.register_hook(lambda grad: None if grad is None else grad.where(mask, 0))
    return values
