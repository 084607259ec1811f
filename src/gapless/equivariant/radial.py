"""A row for each edge times a small matrix: the layers of a potential's radial network.

Once the convolution is fused, they take most of a step. BLAS is slow on such tall and thin products, and writes them to
memory that is faulted in 4 KiB at a time.
"""

import functools

import torch

from ..kernels.contraction import SAMPLE, SHARED, Block, Contraction, Factor, Operand, Path, Terms, contract
from ..torch_private import PLAIN, is_transformed

_LEAST_WORK = 1 << 22  # multiplications, under which the call costs more than it saves


def tall_product(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """`x @ matrix`"""
    if torch.compiler.is_compiling() or not _gains(x, matrix):
        return x @ matrix
    return contract(_text(*matrix.shape), [x, matrix.flatten()])[0]


def _gains(x: torch.Tensor, matrix: torch.Tensor) -> bool:
    return (
        type(x) in PLAIN
        and x.is_cpu
        and x.shape[1:] == matrix.shape[:1]
        and x.dtype == matrix.dtype in (torch.float32, torch.float64)
        and x.size(0) * matrix.numel() >= _LEAST_WORK
        and not (torch.is_autocast_enabled("cpu") or torch.jit.is_tracing() or is_transformed())
    )


@functools.cache
def _text(inputs: int, outputs: int) -> str:
    x, matrix, out = Block(0, 1, 1, 1), Block(0, 1, 1, outputs, mixed=1), Block(0, 1, 1, mixed=1)
    factors = Factor(x, 0, None), Factor(matrix, 1, None), Factor(out, None, 0)
    path = Path(factors, Terms((1.0,), ((0,),) * 3), inputs, mixed=outputs)
    operands = Operand(SAMPLE, inputs), Operand(SHARED, inputs * outputs)
    return Contraction(operands, (Operand(SAMPLE, outputs),), (path,)).text
