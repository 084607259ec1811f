"""Reads the masks that padded code passes to attention, and keeps only what the lengths don't already say."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..kernels.devices import Recent, on_device, on_gpu, rehearsal
from ..kernels.offsets import Integers
from ..torch_private import PLAIN, is_transformed
from .align import expanded, require_form
from .form import BATCH, STATIC, Form
from .layout import Layout, require_same_lengths
from .sizes import Length
from .tensor import RaggedTensor

_read = Recent(8, "an attention mask", "Pass none, and use is_causal.")


class Restriction(NamedTuple):
    """The attention kernel's `window` and `bias`."""

    window: tuple[int | None, int | None] = (None, None)
    bias: torch.Tensor | None = None


def additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mask as a bias. In a boolean one, True takes part."""
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)
    if not mask.is_floating_point():
        raise TypeError(f"an attention mask must be boolean or floating, not {mask.dtype}.")
    return mask


def read_masks(masks: list[torch.Tensor], queries: Integers, keys: Integers, dtype: torch.dtype) -> Restriction:
    """Masks broadcast to `(batch, heads, queries, keys)`. A padding mask vanishes, and a band becomes a window."""
    window, biases = Restriction().window, []
    for mask in needed_masks(masks, queries, keys):
        if window == (None, None) and (band := _once(_band, mask)):
            window = band
        else:
            biases.append(additive(mask, dtype))
    if not biases:
        return Restriction(window)
    if len(biases) == 1 and not isinstance(biases[0], RaggedTensor):
        return Restriction(window, biases[0])
    pairs = Form(Layout.of(queries, keys), (BATCH, STATIC, 0, 1))
    for bias in biases:
        if isinstance(bias, RaggedTensor):
            require_form("mask", pairs, bias)
    first, *others = (expanded("mask", bias, pairs) for bias in biases)
    return Restriction(window, sum(others, first))


def needed_masks(masks: list[torch.Tensor], queries: Integers, keys: Integers) -> list[torch.Tensor]:
    """The masks with four dims and cut to the longest item, less those that only repeat the lengths."""
    needed = []
    for mask in masks:
        if mask.dim() > 4:
            raise ValueError(f"an attention mask has at most 4 dims, not shape {tuple(mask.shape)}.")
        mask = mask[(None,) * (4 - mask.dim())]
        _require_fit(mask, queries, keys)
        if not _once(_is_padding, mask, keys):
            rows, columns = (lengths.max(initial=1) for lengths in (queries, keys))
            needed.append(mask if isinstance(mask, RaggedTensor) else _unexpanded(mask[:, :, :rows, :columns]))
    return needed


def _unexpanded(mask: torch.Tensor) -> torch.Tensor:
    """A band may come expanded over the items or the heads."""
    if type(mask) is not torch.Tensor or mask.requires_grad or is_transformed() or rehearsal.device is not None:
        return mask
    items, heads = (None if stride else 1 for stride in mask.stride()[:2])
    return mask[:items, :heads]


def _once(read: Callable[..., Any], mask: torch.Tensor, *lengths: Integers) -> Any:
    """Reading a GPU's mask waits for the device several times, so a network's layers share what the first found."""
    if rehearsal.device is not None and mask.size(0) == 1:  # it can't be a padding mask, and a bias is always right
        return None
    if not on_gpu(mask) or type(mask) not in PLAIN or mask.requires_grad or is_transformed():
        return read(mask, *lengths)
    return _read.get([mask], (read, *(each.tobytes() for each in lengths)), lambda: read(mask, *lengths))


def _require_fit(mask: torch.Tensor, queries: Integers, keys: Integers) -> None:
    if mask.size(0) not in (1, len(keys)):
        raise ValueError(f"the attention mask is for {mask.size(0)} items, but the batch has {len(keys)}.")
    for name, size, lengths in (("queries", mask.size(2), queries), ("keys", mask.size(3), keys)):
        if isinstance(size, Length):
            require_same_lengths("mask", lengths, size.each)
        elif size != 1 and size < lengths.max(initial=0):
            raise ValueError(
                f"the attention mask covers {size} {name}, but item {lengths.argmax()} has {lengths.max()}. "
                "Build it for the longest item, or pass no mask: a ragged batch needs none for its padding."
            )


def _has_derivative(mask: torch.Tensor) -> bool:
    return mask.requires_grad or torch.autograd.forward_ad.unpack_dual(mask).tangent is not None


def _is_padding(mask: torch.Tensor, keys: Integers) -> bool:
    """Whether the mask hides just the padding, on either side. Refuses left padding that comes with more."""
    if _has_derivative(mask):
        return False
    clear = mask if mask.dtype == torch.bool else mask == 0
    if isinstance(mask, RaggedTensor) or mask.size(0) != len(keys) or mask.size(3) == 1:
        return bool(clear.all())
    at, lengths = (
        torch.arange(mask.size(3), device=mask.device),
        on_device(keys.copy(), mask.device).view(-1, 1, 1, 1),
    )
    if (clear | (at >= lengths)).all():
        return True
    # Padded code hides keys with -inf, the dtype's minimum or a large constant such as -1e4.
    hidden, left = ~mask if mask.dtype == torch.bool else mask <= -1e3, at < mask.size(3) - lengths
    if not (hidden | ~left).all() or (hidden | (at < lengths)).all():
        return False
    if (clear | left).all():
        return True
    raise ValueError(
        "the attention mask is left-padded and also hides or biases real positions, which a ragged batch counts "
        "from each item's start. Pass the mask for right padding, or leave the padding out of it."
    )


def _band(mask: torch.Tensor) -> tuple[int | None, int | None] | None:
    """`(before, after)` if the mask lets query `i` see exactly keys `i - before` to `i + after`."""
    if isinstance(mask, RaggedTensor) or _has_derivative(mask) or mask.shape[:2] != (1, 1) or 1 in mask.shape[2:]:
        return None
    seen = mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0
    rows, columns = seen.shape
    before, after = int(seen[:, 0].sum()) - 1, int(seen[0].sum()) - 1
    if before < 0 or not torch.equal(seen, torch.ones_like(seen).tril_(after).triu_(-before)):
        return None
    if mask.dtype != torch.bool and not (seen | mask[0, 0].isneginf()).all():
        return None
    return None if before == rows - 1 else before, None if after == columns - 1 else after
