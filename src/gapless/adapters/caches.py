"""Hugging Face's key-value caches, whose padding is unknown after a packed call."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ..padded import PaddedTensor
from ..padded.outputs import final_value, finite_data, moved_into

KEYS_AND_VALUES = ("keys", "values")  # a layer's attributes, each `(batch, heads, length, dim)`
_APPENDING = ("DynamicLayer.update", "DynamicSlidingWindowLayer.update")


def is_cache(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def is_empty(cache: Any) -> bool:
    """Whether no call has filled it, and it has set no memory aside."""
    layers = getattr(cache, "layers", None)
    if not layers and hasattr(cache, "self_attention_cache"):
        return is_empty(cache.self_attention_cache) and is_empty(cache.cross_attention_cache)
    return layers is not None and not any(map(_holds_tokens, layers))


def _holds_tokens(layer: Any) -> bool:
    held = [x for part in vars(layer).values() for x in (part.values() if isinstance(part, dict) else [part])]
    return hasattr(layer, "max_cache_len") or any(isinstance(x, torch.Tensor) and x.dim() > 1 for x in held)


def fill_when_read(cache: Any, fill: Callable[[], None]) -> Any:
    """Until then it is of a subclass. Most callers never look at the cache that `generate` returns."""
    vars(cache)["gapless_fill"] = fill
    cache.__class__ = _unfilled(cache.__class__)
    return cache


@functools.cache
def _unfilled(kind: type) -> type:
    def attribute(cache: Any, name: str) -> Any:
        if name == "__class__":
            return kind
        unfilled, cache.__class__ = type(cache), kind
        fill = vars(cache).pop("gapless_fill")
        empty = copy.deepcopy(vars(cache))
        try:
            fill()
        except BaseException:
            cache.__dict__, cache.__class__ = empty | {"gapless_fill": fill}, unfilled
            raise
        return getattr(cache, name)

    return type(kind.__name__, (kind,), {"__getattribute__": attribute, "__module__": kind.__module__})


@contextlib.contextmanager
def continuing(cache: Any, mask: torch.Tensor, obeys_mask: Callable[[Callable[[float], Any]], bool]) -> Iterator[None]:
    """Lets a stock call that hides the cache's padding work on plain tensors. Afterwards that is unknown again.

    `obeys_mask` is given a function that copies the cache, with a number of its choice in the padding.
    """
    held = [
        (layer, name, x)
        for layer in getattr(cache, "layers", ())
        for name in KEYS_AND_VALUES
        if type(x := getattr(layer, name, None)) is PaddedTensor and type(layer).update.__qualname__ in _APPENDING
    ]
    taken, is_hidden = [], dict[int, bool]()  # the layers share their masks, so each is checked once
    for layer, name, x in held:
        unknown, past = final_value(x).unknown, int(layer.get_seq_length())
        if unknown is None or not x.size(2) <= past < mask.size(1) or x.size(0) != len(mask):
            continue
        if id(unknown) not in is_hidden:
            seen = mask[:, None, past - x.size(2) : past, None].to(x.device) != 0
            is_hidden[id(unknown)] = not (unknown & seen).any()
        if is_hidden[id(unknown)]:
            taken.append((layer, name, x, unknown, past))

    def filled(number: float) -> Any:
        plain = {id(x): finite_data(x).detach().masked_fill(unknown, number) for _, _, x, unknown, _ in taken}
        return copy.deepcopy(cache, plain)

    if taken and not obeys_mask(filled):
        taken = []
    for layer, name, x, _, _ in taken:
        setattr(layer, name, finite_data(x))
    try:
        yield
    finally:
        _mark_unknown_again(taken)


def _mark_unknown_again(taken: list[tuple[Any, str, PaddedTensor, torch.Tensor, int]]) -> None:
    masks: dict[tuple[int, ...], torch.Tensor | None] = {}
    for layer, name, x, unknown, past in taken:
        data = getattr(layer, name)
        move = functools.partial(_appended, int(layer.get_seq_length()) - past, data.size(2))
        key = (id(unknown), *move.args)
        if key not in masks:
            moved = move(unknown.expand(-1, -1, x.size(2), -1))
            masks[key] = moved if moved.any() else None  # a sliding window leaves the padding behind
        if (mask := masks[key]) is not None:
            setattr(layer, name, moved_into(data, x, move, mask))


def _appended(added: int, length: int, old: torch.Tensor) -> torch.Tensor:
    return F.pad(old, (0, 0, length - added - old.size(2), added))
