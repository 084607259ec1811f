"""`accelerate`: finds the parts of a model that gapless can speed up, and changes them in place."""

import warnings
from typing import TypeVar

from torch import nn

from ..sparse.convert import sparsify
from . import e3nn, mace, nequip, sevennet, transformers
from .trial import Unsupported

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Makes `model` skip its pruned weights, the zeros of its e3nn tensor products, and a Hugging Face model's
    padding. Works in place.

    Calls, outputs and `state_dict` stay as they were, except that outputs are zero at padded positions.
    Pruned layers get new parameters, so create the optimiser afterwards.
    Each Hugging Face model is first tried on a tiny batch. One that gives a different answer keeps its padding,
    with a warning that says why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate needs a torch.nn.Module, not a {type(model).__name__}.")
    changed, found = sparsify(model) + e3nn.adapt(model), list(transformers.find(model))
    for potential in (mace, nequip, sevennet):
        potential.adapt(model)
    if not found and not changed:
        _explain(
            model,
            "it holds no Hugging Face model, pruned layer or e3nn tensor product to speed up. To skip padding, pass it "
            "a batch from gapless.pack",
        )
    for part in found:
        try:
            transformers.adapt(part)
        except Unsupported as reason:
            if not changed:
                _explain(part, str(reason))
            elif transformers.takes_padding(part):
                warnings.warn(f"gapless left the padding of {type(part).__name__} as it was: {reason}.", stacklevel=2)
    return model


def _explain(model: nn.Module, reason: str) -> None:
    warnings.warn(f"gapless left {type(model).__name__} as it was: {reason}.", stacklevel=3)
