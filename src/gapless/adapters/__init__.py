"""`accelerate`: finds the parts of a model that gapless can speed up, and changes them in place."""

import warnings
from typing import TypeVar

from torch import nn

from . import transformers
from .trial import Unsupported

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Makes the Hugging Face models in `model` skip their padding. Changes it in place, and returns it.

    Calls, outputs and `state_dict` stay as they were, except that outputs are zero at padded positions.
    Each model is first tried on a tiny batch. One that gives a different answer is left as it was,
    with a warning that says why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate needs a torch.nn.Module, not a {type(model).__name__}.")
    found = list(transformers.find(model))
    if not found:
        _explain(model, "it holds no Hugging Face model. Pass it a batch from gapless.pack instead of a padded one")
    for part in found:
        try:
            transformers.adapt(part)
        except Unsupported as reason:
            _explain(part, str(reason))
    return model


def _explain(model: nn.Module, reason: str) -> None:
    warnings.warn(f"gapless left {type(model).__name__} as it was: {reason}.", stacklevel=3)
