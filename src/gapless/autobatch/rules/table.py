"""The table of rules, what a rule is given, and which constants calls may differ in and still run together."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch

from ...kernels.offsets import Integers
from ...ragged.dispatch import Op, named, spelled_out
from ..calls import Call
from ..weights import Weights

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[Op, Callable[..., Any]] = {}
RESHAPES = set(named("view reshape flatten unflatten squeeze unsqueeze ravel"))  # the result's shape says it all
ARITHMETIC = set(named("add sub mul div true_divide __add__ __sub__ __mul__ __truediv__ __radd__ __rmul__ __rsub__"))


class Unbatchable(Exception):
    pass


class Each:
    """An operand that each call has its own of. Any other tensor that a rule gets is shared by all."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def dim(self) -> int:
        return self.tensor.dim() - 1

    def with_rank(self, rank: int) -> torch.Tensor:
        """With dims of size 1 after the batch, as broadcasting would put in front."""
        return self.tensor if rank <= self.dim() else self.tensor[(slice(None), *[None] * (rank - self.dim()))]


class Group:
    """`keep` has the calls' dropout masks, if those are drawn already."""

    keep: torch.Tensor | None = None

    def __init__(self, calls: list[Call], is_uniform: bool, weights: Weights) -> None:
        self.weights = weights
        self.calls, self.first, self.size, self.is_uniform = calls, calls[0], len(calls), is_uniform

    def shapes(self, output: int) -> Integers:
        """`(calls, rank)`"""
        return np.array([call.metas[output].shape for call in self.calls], dtype=np.int64).reshape(
            self.size, -1 if self.first.metas[output].shape else 0
        )

    def every(self, x: Each | torch.Tensor) -> torch.Tensor:
        return x.tensor if isinstance(x, Each) else x.expand(self.size, *x.shape)


def rule(*ops: Op | str) -> Callable[[Rule], Rule]:
    """A rule takes the op, the group, and the first call's arguments."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(spelled_out(ops), function))
        return function

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unbatchable(reason)


def require_shared(*operands: Any) -> None:
    require(not any(isinstance(x, Each) for x in operands), "each call has its own weights")


def lifted_number(call: Call) -> int | float | None:
    """The number in `x * 0.5`, such as a length, which may differ from call to call."""
    if call.op in ARITHMETIC and len(call.args) == 2 and not call.kwargs and type(call.args[1]) in (int, float):
        return call.args[1] if call.inputs[0].dtype in (torch.float32, torch.float64) else None
    return None


def signature_of(call: Call) -> Hashable:
    """All of a call but its sizes, and the constants that mostly follow from them."""
    constants: Hashable = call.constants
    if call.first_entry is not None or lifted_number(call) is not None or call.op in RESHAPES:
        constants = None
    operands = tuple((len(meta.shape), meta.dtype, meta.device) for meta in call.inputs)
    outputs = tuple((len(meta.shape), meta.dtype, meta.requires_grad) for meta in call.metas)
    return call.op, constants, call.state, call.randomness, operands, outputs
