"""`accelerate`: finds the parts of a model that gapless can speed up, and changes them in place."""

import warnings
from typing import TypeVar

from torch import nn

from ..sparse.convert import sparsify
from . import transformers
from .trial import Unsupported

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Makes `model` skip its pruned weights and, if it is a Hugging Face model, its padding. Works in place.

    Calls, outputs and `state_dict` stay as they were, except that outputs are zero at padded positions.
    Pruned layers get new parameters, so create the optimiser afterwards.
    Each Hugging Face model is first tried on a tiny batch. One that gives a different answer keeps its padding,
    with a warning that says why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate needs a torch.nn.Module, not a {type(model).__name__}.")
    pruned, found = sparsify(model), list(transformers.find(model))
    if not found and not pruned:
        _explain(
            model,
            "it holds no Hugging Face model and no pruned layer. To skip padding, pass it a batch from gapless.pack",
        )
    for part in found:
        try:
            transformers.adapt(part)
        except Unsupported as reason:
            if not pruned:
                _explain(part, str(reason))
            elif transformers.takes_padding(part):
                warnings.warn(f"gapless left the padding of {type(part).__name__} as it was: {reason}.", stacklevel=2)
    return model


def _explain(model: nn.Module, reason: str) -> None:
    warnings.warn(f"gapless left {type(model).__name__} as it was: {reason}.", stacklevel=3)
