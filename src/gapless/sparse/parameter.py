"""The parameter of a sparse layer. Code that takes it for the dense weight gets that one's result, or an error."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .optimisers import REMEDY, after_step, before_step

_DATA: Any = torch.Tensor.data


class Nonzeros(nn.Parameter):
    """`(nonzeros, 1, ...)`, with the weight's rank, since training code tells weights from biases by that."""

    _writes = 0
    _exposed: tuple[weakref.ref[torch.Tensor], ...] = ()

    @staticmethod
    def of(values: torch.Tensor, rank: int, requires_grad: bool) -> nn.Parameter:
        return Nonzeros.adopt(nn.Parameter(values.detach(), requires_grad), rank)

    @staticmethod
    def adopt(parameter: nn.Parameter, rank: int) -> nn.Parameter:
        """Changes it in place, since layers and optimisers may share it."""
        if type(parameter) is nn.Parameter:
            parameter.data = parameter.data.view(-1, *[1] * (rank - 1))
            parameter.__class__ = Nonzeros
        _watch_optimisers()
        return parameter

    def size(self, dim: int | None = None) -> Any:
        """`nn.init` reads a weight's fans in this way."""
        if dim is not None:
            raise TypeError(
                f"this parameter holds a sparse layer's nonzeros, so its size({dim}) is not the weight's. {REMEDY}"
            )
        return self.shape

    @property
    def data(self) -> torch.Tensor:
        data = _DATA.__get__(self)
        self._exposed = (*(held for held in self._exposed if held() is not None), weakref.ref(data))
        return data

    @data.setter
    def data(self, data: torch.Tensor) -> None:
        _DATA.__set__(self, data)
        self._writes += 1

    def unseen_writes(self) -> int:
        """It grows whenever there may have been a write through `.data`, which torch does not count."""
        if self._exposed:
            self._exposed = tuple(held for held in self._exposed if held() is not None)
            self._writes += 1
        return self._writes

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("_writes", "_exposed")}


@functools.cache
def _watch_optimisers() -> None:
    register_optimizer_step_pre_hook(lambda optimiser, *_: before_step(optimiser, Nonzeros))
    register_optimizer_step_post_hook(after_step)
    register_optimizer_step_pre_hook(_reshape_old_state)


def _reshape_old_state(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    """A checkpoint from gapless 0.1 has a vector for each of the parameter's moments."""
    for parameter, state in optimiser.state.items():
        if type(parameter) is Nonzeros:
            for name, x in state.items():
                if isinstance(x, torch.Tensor) and x.shape == (len(parameter),):
                    state[name] = x.view(parameter.shape)
