"""An epilogue inside a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from ....jit import Builder, Index, Matrix, Value, exp, fma, gelu, maximum
from ...epilogue import Epilogue

ACTIVATIONS: dict[str | None, Callable[[Value], Value]] = {
    None: lambda x: x,
    "relu": lambda x: maximum(0, x),
    "gelu": gelu,
    "gelu_tanh": lambda x: x / (1 + exp(x * fma(x * x, -0.0713548162726, -1.5957691216057308))),
    "silu": lambda x: x / (1 + exp(-x)),
}


class Finish(NamedTuple):
    """An epilogue with its operands, which are `(tokens, outputs)`."""

    epilogue: Epilogue
    operands: tuple[Matrix, ...]

    @staticmethod
    def declare(k: Builder, epilogue: Epilogue, dtype: torch.dtype) -> Finish:
        matrices = [Matrix(k.pointer(name, dtype), k.integer(f"{name}_stride")) for name in epilogue.operands]
        return Finish(epilogue, tuple(matrices))

    def at(self, token: Index, output: Index = 0) -> Finish:
        return Finish(self.epilogue, tuple(operand.at(token, output) for operand in self.operands))

    def activate(self, sums: Value) -> Value:
        """The first step, which reads no operand. The lanes may be tokens or outputs."""
        return ACTIVATIONS[self.epilogue.activation](sums)

    def combine(self, activated: Value, output: Index, count: Index | None) -> Value:
        """The other steps, for a vector of the first token's outputs."""
        result, loaded = activated, [x.data.load(output, count, activated.lanes) for x in self.operands]
        if self.epilogue.gate:
            result = result * loaded[0]
        if self.epilogue.residual:
            result = result + loaded[-1]
        return ACTIVATIONS[self.epilogue.last](result)
