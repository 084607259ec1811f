"""A dense linear layer for inference on a CPU. On a GPU, and wherever a gradient is needed, torch's product runs.

The specification is `epilogue.apply(F.linear(x, weight, bias), *operands)`.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from ...torch_private import is_plain_inference
from ..epilogue import Epilogue
from ..memory import LARGE_BYTES, new_result
from .weights import Allocate, Format, Shape, Weights, format_for

__all__ = ["DTYPES", "LEAST_WEIGHTS", "Allocate", "Format", "Shape", "Weights", "has_matrix_unit", "linear", "multiply"]
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LEAST_WEIGHTS = 1 << 15  # with fewer, torch's shorter call wins
FEW_FOR_BLAS = 64  # tokens, up to which BLAS spends most of its time packing the weights
_NOTHING = Epilogue()
_MATRIX_UNITS = {torch.bfloat16: "amx-bf16", torch.float16: "amx-fp16"}
_HALF_INSTRUCTIONS = {torch.bfloat16: {"avx512bf16", "bf16"}, torch.float16: {"avx512fp16", "fullfp16"}}


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear`, by our kernel where that is faster. It reads the weight in place, so no copy can go stale."""
    if torch.compiler.is_compiling() or not is_plain_inference(x, weight, bias) or not weight.is_contiguous():
        return F.linear(x, weight, bias)
    of_bias = None if bias is None else (bias.shape, bias.stride(), bias.dtype)
    route = _route(x.shape, x.dtype, weight.shape, weight.dtype, of_bias, torch.get_num_threads())
    return F.linear(x, weight, bias) if route is None else route(x, weight, bias)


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
