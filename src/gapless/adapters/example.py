"""Calls a model on the user's own example, and compares what it gives before and after a change."""

import contextlib
from typing import Any

import torch
from torch import nn

from ..calls import Batch, evaluating, tensors_of
from ..ragged import RaggedTensor
from .compare import difference, tolerance
from .pipelines import zeros_at_padding


class ExampleInput(Batch):
    def outputs(self, model: nn.Module, zeros: bool = True) -> list[torch.Tensor]:
        """Copies of the tensors that the model gives in evaluation mode. Reading padding would change later calls."""
        with evaluating(model), zeros_at_padding() if zeros else contextlib.nullcontext():
            found = tensors_of(self.run(model))
            return [(x.values() if isinstance(x, RaggedTensor) else x).detach().clone() for x in found]

    def differences(self, model: nn.Module, expected: list[torch.Tensor], zeros: bool = True) -> list[float]:
        """Of each output, at the real positions, over the norm that is expected."""
        found, masks = self.outputs(model, zeros), self.masks(model)
        if len(found) != len(expected):
            raise ValueError(f"the model now gives {len(found)} tensors, not {len(expected)}.")
        return [difference(ours, theirs, masks) for ours, theirs in zip(found, expected, strict=True)]


class Example:
    def __init__(self, model: nn.Module, example: Any, zeros: bool = True) -> None:
        """With `zeros`, the padding of a Hugging Face model's outputs is not computed."""
        self._model, self._call, self._zeros = model, ExampleInput.of(example), zeros
        self._expected = self._call.outputs(model, zeros)
        if not self._expected:
            raise ValueError("the model gave no tensor for the example, so there is nothing to check. Leave it out.")

    def check(self, other: nn.Module | None = None) -> float:
        """The largest difference, in the model or in another. Raises if that is more than rounding."""
        errors = self._call.differences(self._model if other is None else other, self._expected, self._zeros)
        for n, (error, x) in enumerate(zip(errors, self._expected, strict=True)):
            if not error <= tolerance(x.dtype):
                raise ValueError(
                    f"output {n} for the example, of shape {tuple(x.shape)}, moved by {error:.1e} of its norm."
                )
        return max(errors)
