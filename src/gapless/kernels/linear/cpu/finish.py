"""An epilogue inside a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from ....jit import Builder, Index, Matrix, Pointer, Value, Variable, exp, fma, gelu, maximum
from ...epilogue import Epilogue

ACTIVATIONS: dict[str | None, Callable[[Value], Value]] = {
    None: lambda x: x,
    "relu": lambda x: maximum(0, x),
    "gelu": gelu,
    "gelu_tanh": lambda x: x / (1 + exp(x * fma(x * x, -0.0713548162726, -1.5957691216057308))),
    "silu": lambda x: x / (1 + exp(-x)),
}


class Affine(NamedTuple):
    """The scales and the biases of a panel that starts at `output`. Either pointer may be missing."""

    scale: Pointer
    bias: Pointer
    output: Value

    def load(self, k: Builder, starts: list[Index], count: Value | None) -> tuple[list[Variable], list[Variable]]:
        """A vector of each for each of the starts."""
        scales, biases = ([k.variable(k.vector(n, self.scale.dtype)) for _ in starts] for n in (1, 0))
        for pointer, found in ((self.scale, scales), (self.bias, biases)):
            with k.when(pointer.is_given()):
                for at, variable in zip(starts, found, strict=True):
                    variable.set(pointer.load(self.output + at, count))
        return scales, biases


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
