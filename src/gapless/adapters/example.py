"""Calls a model on the user's own example, and compares what it gives before and after a change."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..ragged import RaggedTensor
from .compare import difference, evaluating, tolerance
from .pipelines import zeros_at_padding
from .sides import MASKS


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(example: Any) -> "Call":
        if isinstance(example, Mapping):
            return Call((), dict(example))
        return Call(example if type(example) is tuple else (example,), {})

    def run(self, model: nn.Module) -> Any:
        """Each call has containers of its own, since potentials write their results into them."""
        args, kwargs = _fresh(self.args), _fresh(self.kwargs)
        return model(*args, **kwargs)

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

    def masks(self, model: nn.Module) -> list[torch.Tensor]:
        """Hugging Face's masks of the real positions, wherever they are among the arguments."""
        names = list(inspect.signature(model.forward).parameters)
        places: list[Mapping[str, Any]] = [dict(zip(names, self.args, strict=False)), self.kwargs]
        places += [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, Mapping)]
        found = (place.get(name) for place in places for name in MASKS)
        return [mask.bool() for mask in found if type(mask) is torch.Tensor and mask.dim() == 2]


class Example:
    def __init__(self, model: nn.Module, example: Any, zeros: bool = True) -> None:
        """With `zeros`, the padding of a Hugging Face model's outputs is not computed."""
        self._model, self._call, self._zeros = model, Call.of(example), zeros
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


def tensors_of(tree: Any) -> Iterator[torch.Tensor]:
    """In sequences, mappings, dataclasses, and graphs that have `to_dict`, as PyTorch Geometric's do."""
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, Mapping | list | tuple):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from tensors_of(branch)
    elif dataclasses.is_dataclass(tree):
        yield from tensors_of(vars(tree))
    elif hasattr(tree, "to_dict"):
        yield from tensors_of(tree.to_dict())


def _fresh(tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)(map(_fresh, tree))
    if type(tree) is dict:
        return {name: _fresh(branch) for name, branch in tree.items()}
    if not isinstance(tree, torch.Tensor):
        with contextlib.suppress(Exception):
            return copy.deepcopy(tree)
    return tree
