"""A dense linear layer on a CPU, with its gradients. On a GPU, and where it is faster, torch's product runs.

The specification is `epilogue.apply(F.linear(x, weight, bias), *operands)`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ...torch_private import are_plain, is_any_autocast_enabled, is_old_batched, is_tracked, needed_gradients
from ..epilogue import Epilogue
from ..memory import LARGE_BYTES, new_result
from ..operator import cast_as_autocast
from .weights import Allocate, Format, Shape, Weights, format_for

__all__ = [
    "DTYPES", "LEAST_WEIGHTS", "Allocate", "Format", "Shape", "Weights", "has_matrix_unit", "linear", "matmul",
    "multiply",
]  # fmt: skip
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LEAST_WEIGHTS = 1 << 15  # with fewer, torch's shorter call wins
FEW_FOR_BLAS = 64  # tokens, up to which BLAS spends most of its time packing the weights
_MANY = 96  # tokens, from which it pays to copy a plain weight and the tokens in large blocks
_NOTHING = Epilogue()
_MATRIX_UNITS = {torch.bfloat16: "amx-bf16", torch.float16: "amx-fp16"}
_HALF_INSTRUCTIONS = {torch.bfloat16: {"avx512bf16", "bf16"}, torch.float16: {"avx512fp16", "fullfp16"}}


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear`, by our kernel where that is faster. It reads the weight in place, so no copy can go stale."""
    if torch.compiler.is_compiling() or not are_plain(x, weight, bias) or not weight.is_contiguous():
        return F.linear(x, weight, bias)
    if is_any_autocast_enabled():
        dtype = cast_as_autocast(x.new_empty(0))[0].dtype
        if dtype not in _HALF_INSTRUCTIONS or weight.numel() < LEAST_WEIGHTS or not _is_faster(dtype, _MANY):
            return F.linear(x, weight, bias)  # which keeps the weight's cast for its next use
        x, weight, bias = cast_as_autocast(x, weight, bias)
    of_bias = None if bias is None else (bias.shape, bias.stride(), bias.dtype)
    route = _route(x.shape, x.dtype, weight.shape, weight.dtype, of_bias, torch.get_num_threads())
    if route is None:
        return F.linear(x, weight, bias)
    return _Linear.apply(route, x, weight, bias) if is_tracked(x, weight, bias) else route(x, weight, bias)


def matmul(a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None = None) -> torch.Tensor:
    """`a @ b` for matrices with any strides, by our kernel where that is faster and no gradient is needed."""
    sizes = sorted((*a.shape, b.size(1)))
    is_suited = a.dtype == b.dtype and a.dtype in DTYPES and a.size(1) == len(b) and sizes[0] > 0
    is_plain = are_plain(a, b) and not (is_tracked(a, b) or is_old_batched(a) or is_old_batched(b))
    if is_suited and is_plain and sizes[1] * sizes[2] >= LEAST_WEIGHTS and _is_faster(a.dtype, _MANY):
        return _general(a, b, None, (len(a), b.size(1)), out_dtype or a.dtype)
    return (a @ b).to(out_dtype or a.dtype)


def _general(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    from .cpu import general

    out = new_result(shape, dtype)
    general.launch(a, b, bias, out)
    return out


class _Linear(torch.autograd.Function):
    """It saves only what torch's would: the input is not kept for a frozen weight."""

    handles_no_gradient = True

    @staticmethod
    def forward(ctx: Any, route: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.tensors = x.shape, 2 + (bias is not None)
        return route(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (x, weight), rows = ctx.saved_tensors, grad.reshape(-1, grad.size(-1))
        needs_x, needs_weight, *needs_bias = needed_gradients(ctx, ctx.tensors)
        return (
            None,
            matmul(rows, weight).reshape(ctx.shape) if needs_x else None,
            matmul(rows.T, x.reshape(-1, x.size(-1))) if needs_weight else None,
            rows.sum(0) if any(needs_bias) else None,
        )


def multiply(
    x: torch.Tensor, weights: Weights, bias: torch.Tensor | None, epilogue: Epilogue = _NOTHING, *operands: torch.Tensor
) -> torch.Tensor:
    """For plain CPU tensors that fit the format. `x` is `(..., depth)`, and the operands have the result's shape."""
    shape = (*x.shape[:-1], weights.shape.outputs)
    fits = x.shape[-1:] == (weights.shape.depth,) and (bias is None or bias.shape == shape[-1:])
    if not fits or any(operand.shape != shape for operand in operands):
        found = ", ".join(str(tuple(each.shape)) for each in (x, bias, *operands) if each is not None)
        raise ValueError(f"a linear layer of {weights.shape.depth} -> {shape[-1]} features got shapes {found}.")
    route = _prepared(x.shape, weights.shape, weights.format, epilogue, torch.get_num_threads())
    return route(x, weights.data, bias if bias is None else bias.contiguous(), *(y.contiguous() for y in operands))


def has_matrix_unit(dtype: torch.dtype) -> bool:
    """Whether torch's product has hardware for this dtype that ours doesn't use."""
    from ...jit.target import host_features

    return _MATRIX_UNITS.get(dtype) in host_features()


def _is_faster(dtype: torch.dtype, tokens: int) -> bool:
    from ...jit.target import current_target, host_features

    target = current_target()
    if target.name == "generic" or has_matrix_unit(dtype):
        return dtype == torch.float32 and tokens <= FEW_FOR_BLAS
    if tokens <= FEW_FOR_BLAS:
        return True
    if dtype == torch.float32:
        return target.is_zen  # MKL, which torch calls, is at its best on Intel's CPUs only
    return not host_features() & _HALF_INSTRUCTIONS[dtype]


@functools.lru_cache(maxsize=1024)
def _route(
    size: torch.Size, dtype: torch.dtype, weight: torch.Size, weight_dtype: torch.dtype, of_bias: object, threads: int
) -> Callable[..., torch.Tensor] | None:
    if len(weight) != 2 or weight.numel() < LEAST_WEIGHTS or size[-1:] != weight[1:] or not size.numel():
        return None
    if dtype != weight_dtype or dtype not in DTYPES or of_bias not in (None, (weight[:1], (1,), dtype)):
        return None
    if not _is_faster(dtype, size[:-1].numel()):
        return None
    if size[:-1].numel() >= _MANY:
        return lambda x, w, bias: _general(x.reshape(-1, size[-1]), w.T, bias, (*size[:-1], len(w)), dtype)
    shape = Shape(1, weight[0], 1, weight[1])
    return _prepared(size, shape, format_for(shape, dtype, is_packed=False), _NOTHING, threads)


@functools.lru_cache(maxsize=1024)
def _prepared(
    size: torch.Size, shape: Shape, format: Format, epilogue: Epilogue, _threads: int
) -> Callable[..., torch.Tensor]:
    from .cpu import launch_of

    tokens, result = size[:-1].numel(), (*size[:-1], shape.outputs)
    strides = {f"{name}_stride": shape.outputs for name in ("out", *epilogue.operands)}
    launch = launch_of(shape, format, epilogue, tokens, x_stride=shape.depth, **strides)
    is_large = tokens * shape.outputs * format.activations.itemsize >= LARGE_BYTES

    def run(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *operands: torch.Tensor) -> torch.Tensor:
        out = new_result(result, x.dtype) if is_large else x.new_empty(result)
        launch(x.contiguous(), weight, bias, out, *operands)
        return out

    return run
