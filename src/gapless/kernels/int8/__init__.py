"""Linear layers in int8, dense and sparse, for inference on a CPU. `reference.py` says how numbers are rounded."""

import functools
from collections.abc import Callable

import torch

from ..epilogue import Epilogue
from ..memory import new_result
from .weights import Format, Int8Weights

__all__ = ["Int8Weights", "multiply"]


def multiply(x: torch.Tensor, weights: Int8Weights, bias: torch.Tensor | None) -> torch.Tensor:
    """For plain CPU tensors of the weights' dtype. `x` is `(..., inputs)`."""
    outputs = weights.shape.outputs
    if x.shape[-1:] != (weights.shape.depth,) or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(f"a linear layer of {weights.shape.depth} -> {outputs} features got shape {tuple(x.shape)}.")
    out = new_result((*x.shape[:-1], outputs), x.dtype)
    launch = _launch(weights.format, weights.panels, x.shape[:-1].numel(), outputs, torch.get_num_threads())
    launch(x.contiguous(), weights.data, None if bias is None else bias.contiguous(), out)
    return out


@functools.lru_cache(maxsize=1024)
def _launch(format: Format, panels: torch.Tensor, tokens: int, outputs: int, _threads: int) -> Callable[..., None]:
    from . import cpu

    return cpu.product_launch(format, Epilogue(), panels, tokens, scale=None, x_stride=format.depth, out_stride=outputs)
