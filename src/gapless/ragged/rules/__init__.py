"""The rules, one family to a file. Importing a file registers its rules."""

from . import (
    attention,
    autograd,
    factory,
    index,
    join,
    loss,
    matmul,
    metadata,
    multihead,
    per_token,
    pointwise,
    reduction,
    reshape,
    scan,
    shape,
    slices,
)

__all__ = [
    "attention", "autograd", "factory", "index", "join", "loss", "matmul", "metadata", "multihead", "per_token",
    "pointwise", "reduction", "reshape", "scan", "shape", "slices",
]  # fmt: skip
