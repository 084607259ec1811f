"""Reads from a Hugging Face call's arguments which of its tokens are real, and which embeddings are for them."""

from typing import Any

import numpy as np
import torch

from ..padded import Side
from ..padded.rows import Booleans

IGNORED = -100  # the label that Hugging Face's losses skip

Arguments = dict[str, Any]


def source_side(model: Any, arguments: Arguments) -> Side:
    """Padding is computed too where a label counts its prediction, and where an encoder pools position 0."""
    real = kept = _on_host(arguments["attention_mask"] != 0)
    counted = None if model.config.is_encoder_decoder else _counted(arguments, real.shape)
    if counted is not None:
        kept = kept | (np.pad(counted[:, 1:], ((0, 0), (0, 1))) if model.can_generate() else counted)
    if not real[:, 0].all() and _is_encoder(model):
        kept = kept | (np.arange(real.shape[1]) == 0)
    return Side(real, real if (kept == real).all() else kept)


def _is_encoder(model: Any) -> bool:
    return not model.can_generate() and not any(getattr(module, "is_causal", False) for module in model.modules())


def target_side(arguments: Arguments) -> Side:
    """A decoder's positions: those of its mask, or with no mask, those up to each item's last label."""
    given = (arguments.get(name) for name in ("decoder_input_ids", "decoder_inputs_embeds", "labels"))
    shape = next((tuple(x.shape[:2]) for x in given if isinstance(x, torch.Tensor) and x.dim() > 1), None)
    shape = shape or tuple(arguments["attention_mask"].shape)  # BART's classifiers decode their own input
    mask, counted = arguments.get("decoder_attention_mask"), _counted(arguments, shape)
    if isinstance(mask, torch.Tensor) and mask.shape == shape:
        real = _on_host(mask != 0)
        return Side(real, real if counted is None or (real | ~counted).all() else real | counted)
    if counted is None:
        counted = np.ones(shape, dtype=bool)
    real = np.logical_or.accumulate(counted[:, ::-1], axis=1)[:, ::-1].copy()
    return Side(real, real)


def _counted(arguments: Arguments, shape: tuple[int, ...]) -> Booleans | None:
    labels = arguments.get("labels")
    if not isinstance(labels, torch.Tensor) or labels.shape != shape or labels.is_floating_point():
        return None
    return _on_host(labels != IGNORED)


def _on_host(mask: torch.Tensor) -> Booleans:
    return mask.numpy(force=True)


class SideFinder:
    """Recognises a side's ids by their values. A wrong guess would cost speed, never the answer."""

    def __init__(self, arguments: Arguments, source: Side, target: Side | None) -> None:
        self._arguments, self._source, self._target = arguments, source, target
        self._has_seen_source = False

    def __call__(self, ids: torch.Tensor) -> Side | None:
        source = self._as_source(ids)
        if self._target is not None and (source is None or self._has_seen_source) and self._is_target(ids):
            return self._target
        self._has_seen_source = self._has_seen_source or source is not None
        return source

    def _as_source(self, ids: torch.Tensor) -> Side | None:
        """Some models pad their input further, to a multiple of their window."""
        given, (_, width) = self._arguments.get("input_ids"), self._source.real.shape
        if given is None or not _are_equal(ids[:, :width], given):
            return None
        if ids.size(1) == width:
            return self._source
        return Side(*(np.pad(mask, ((0, 0), (0, ids.size(1) - width))) for mask in self._source))

    def _is_target(self, ids: torch.Tensor) -> bool:
        if self._target is None or self._target.kept.all() or ids.shape != self._target.real.shape:
            return False
        given, labels = self._arguments.get("decoder_input_ids"), self._arguments.get("labels")
        if given is not None or labels is None:
            return given is not None and _are_equal(ids, given)
        before = labels[:, :-1].to(ids.device)  # the model shifts them right
        return bool(((ids[:, 1:] == before) | (before == IGNORED)).all())


def _are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a, b.to(a.device))
