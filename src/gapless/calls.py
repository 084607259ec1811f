"""A call of a model as users give it: a tuple of arguments, a mapping of keyword arguments, or one argument."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

MASKS = ("attention_mask", "decoder_attention_mask")


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, example: Any) -> Self:
        if isinstance(example, Mapping):
            return cls((), dict(example))
        return cls(example if type(example) is tuple else (example,), {})

    def run(self, model: nn.Module) -> Any:
        """Each call has containers of its own, since potentials write their results into them."""
        args, kwargs = _fresh(self.args), _fresh(self.kwargs)
        return model(*args, **kwargs)

    def masks(self, model: nn.Module) -> list[torch.Tensor]:
        """Hugging Face's masks of the real positions, wherever they are among the arguments."""
        names = list(inspect.signature(model.forward).parameters)
        places: list[Mapping[str, Any]] = [dict(zip(names, self.args, strict=False)), self.kwargs]
        places += [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, Mapping)]
        found = (place.get(name) for place in places for name in MASKS)
        return [mask.bool() for mask in found if type(mask) is torch.Tensor and mask.dim() == 2]

    @property
    def examples(self) -> int:
        """The length of its first tensor."""
        return next((len(x) for x in tensors_of(tuple(self)) if x.dim()), 0)


class OneByOne(TorchFunctionMode):
    """While any such mode is on, torch's Transformer layers call their ops one by one."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


def batches_of(data: Any, most: int) -> list[Batch]:
    """The first of an iterable of calls."""
    if isinstance(data, torch.Tensor | Mapping | str) or not hasattr(data, "__iter__"):
        raise TypeError(f"data must be an iterable of batches, not a {type(data).__name__}. Put one batch in a list.")
    batches = [Batch.of(example) for _, example in zip(range(most), data, strict=False)]
    if not batches:
        raise ValueError("data has no batch. Pass some of the model's usual inputs; they need no labels.")
    for number, batch in enumerate(batches):
        if not batch.examples:
            raise ValueError(f"batch {number} of data has no tensor, or is empty. Pass what the model is called with.")
    return batches


def real_rows(x: torch.Tensor, masks: list[torch.Tensor]) -> torch.Tensor:
    """`(positions, the last dim)` of a dense or ragged tensor, less the padding of the first mask that fits it."""
    if hasattr(x, "max_length"):
        x = x.values()
    for mask in masks:
        if x.shape[:-1] in (mask.shape, (mask.numel(),)):
            return x[mask.view(x.shape[:-1])]
    return x.reshape(-1, x.size(-1) if x.dim() else 1)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, leaving no trace in the model's modes or the random generator."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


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
