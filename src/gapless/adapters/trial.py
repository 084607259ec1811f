"""Tries a Hugging Face model on a tiny padded batch, stock and packed, to see whether the answers agree."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from ..kernels.devices import SlowPathWarning
from ..quiet import filtering, no_warnings
from .compare import difference, evaluating, tolerance
from .padded_call import MASKS, Arguments, Route, call_packed, replace_tensors


class Unsupported(Exception):
    """Why a model can't be adapted."""


class Padding(NamedTuple):
    """The kinds of padded input that a model may answer differently."""

    left: bool
    foreign: bool  # the padding holds ids other than the model's own pad token


# The widths are unlike any other dim of a model, so that a dim with such a size is the padded one.
_LENGTHS, _TARGET_LENGTHS = (11, 3, 6), (2, 13, 5)


def sample_for(model: Any, padding: Padding) -> Arguments:
    generator, pad = torch.Generator().manual_seed(0), getattr(model.config, "pad_token_id", None)
    try:
        words, device = model.get_input_embeddings().num_embeddings, model.device
    except (AttributeError, NotImplementedError):
        raise Unsupported("it has no table of input embeddings to draw a trial batch from") from None

    def side(lengths: tuple[int, ...], left: bool) -> tuple[torch.Tensor, torch.Tensor]:
        mask = torch.tensor([[at < n for at in range(max(lengths))] for n in lengths], device="cpu").long()
        mask, ids = mask.flip(1) if left else mask, torch.randint(words, mask.shape, generator=generator, device="cpu")
        if pad is not None:
            ids = ids.masked_fill(ids == pad, (pad + 1) % words).masked_fill((mask == 0) & (not padding.foreign), pad)
        return ids.to(device), mask.to(device)

    sample = dict(zip(("input_ids", "attention_mask"), side(_LENGTHS, padding.left), strict=True))
    if model.config.is_encoder_decoder:
        sample.update(zip(("decoder_input_ids", "decoder_attention_mask"), side(_TARGET_LENGTHS, False), strict=True))
    return sample


def fault(forward: Callable[..., Any], sample: Arguments, route: Route) -> str | None:
    """What goes wrong when the sample takes this route, if anything."""
    target = sample["decoder_attention_mask"].bool() if "decoder_attention_mask" in sample else None
    try:
        expected = _tensors(forward(**sample))
        found = _tensors(call_packed(forward, sample, route, target, "labels" in sample))
    except Exception as error:
        return f"a trial on a ragged batch raised {type(error).__name__}: {str(error).rstrip('.')}"
    masks = [sample[name].bool() for name in MASKS if name in sample]
    if len(found) == len(expected) and all(
        difference(ours, theirs, masks) <= tolerance(ours.dtype) for ours, theirs in zip(found, expected, strict=True)
    ):
        return None
    return "its answer on a padded batch depends on the padding"


def _tensors(output: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    replace_tensors(output, lambda x: found.append(x) or x)  # type: ignore[func-returns-value]
    return found


@contextmanager
def quietly(model: nn.Module) -> Iterator[None]:
    """Evaluation mode with no gradients and no warnings. A slow path raises."""
    with evaluating(model), torch.no_grad(), no_warnings(), filtering("error", SlowPathWarning):
        yield
