"""One sparse weight of a model: its pattern, and the layers that share it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..kernels import spmm
from ..kernels.spmm import Pattern
from ..torch_private import is_transformed, own_parameters, version_of, without_torch_function
from .parameter import Nonzeros


class Frame(NamedTuple):
    """The shape of a stock weight. Its matrix has a row for each output, so GPT-2's is `transposed`."""

    shape: tuple[int, ...]
    transposed: bool = False

    @property
    def matrix_shape(self) -> tuple[int, int]:
        rows, columns = self.shape[0], torch.Size(self.shape[1:]).numel()
        return (columns, rows) if self.transposed else (rows, columns)

    def matrix(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.T if self.transposed else weight.flatten(1)

    def weight(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix.T if self.transposed else matrix.view(self.shape)


class Slot:
    """The values are a parameter of each user, under the weight's own name, where torch's tools expect to find it."""

    def __init__(self, frame: Frame, pattern: Pattern) -> None:
        self.frame, self.pattern = frame, pattern
        self.users: list[tuple[nn.Module, str]] = []
        self._cleared: tuple[int, ...] | None = None

    def values(self, module: nn.Module, name: str) -> torch.Tensor:
        """Where zeros are stored, this first undoes what an optimiser may have added to them."""
        values, pattern = own_parameters(module)[name], self.pattern
        if pattern.density <= spmm.MOST_COMPACT_DENSITY or torch.compiler.is_compiling() or is_transformed():
            return values
        if type(values) is not Nonzeros or not pattern.count < values.numel() == pattern.rows * pattern.columns:
            return values
        if (state := (id(values), version_of(values), values.unseen_writes())) != self._cleared and not values.is_meta:
            with torch.inference_mode(values.is_inference()), without_torch_function():
                values.view(-1).data.masked_fill_(~spmm.mask_of(pattern, values.device, self._cleared is not None), 0)
            self._cleared = state
        return values

    def fill(self, pattern: Pattern, values: nn.Parameter) -> None:
        """Gives every user a new pattern and a new parameter."""
        old = [own_parameters(module).get(name) for module, name in self.users]
        self.pattern, self._cleared = pattern, None
        for module, name in self.users:
            own_parameters(module)[name] = values
        retire(old)


def new_parameter(compact: torch.Tensor, pattern: Pattern, frame: Frame, requires_grad: bool) -> nn.Parameter:
    with torch.inference_mode(False), torch.no_grad():
        return Nonzeros.of(spmm.stored(compact.detach().clone(), pattern), len(frame.shape), requires_grad)


def nonzeros(matrix: torch.Tensor, mask: torch.Tensor | None = None) -> tuple[Pattern, torch.Tensor]:
    """The pattern of a dense matrix, or of its mask, and its compact values."""
    pattern = Pattern.of(matrix.detach() if mask is None else mask)
    return pattern, spmm.compact(matrix.detach().reshape(-1), pattern)


class Retired(nn.Parameter):
    """A parameter that its layer no longer uses. An optimiser that holds it would train nothing, so it must fail."""

    @property
    def grad(self) -> Any:
        raise RuntimeError(
            "this parameter was replaced when its layer was made sparse or pruned, so updating it would train "
            "nothing. Create the optimiser after gapless.sparse.prune and load, or pass it to prune."
        )

    @grad.setter
    def grad(self, value: Any) -> None:
        self.grad  # noqa: B018  (raises)


def retire(parameters: Sequence[torch.Tensor | None]) -> None:
    for parameter in parameters:
        if parameter is not None and type(parameter) in (nn.Parameter, Nonzeros):
            parameter.grad = None
            parameter.__class__ = Retired
