"""Which calls of `generate` run packed. Each check raises `Uncapturable` with the reason why one runs as stock."""

from collections.abc import Collection
from typing import Any

import torch

from ..frozen.graph import Uncapturable
from ..kernels.devices import has_kernels
from ..kernels.linear import DTYPES
from ..torch_private import global_hooks, hooks_of, is_any_autocast_enabled, is_observed, is_transformed
from .caches import is_cache, is_empty
from .model_state import is_trusted
from .rehearsal import stock_forward
from .searches import Request

# What the stock loops call on the model. We cover `transformers`' general versions.
_PARTS_OF_LOOPS = ("_sample", "_beam_search", "_prefill", "_update_model_kwargs_for_generation")
_CHANGE_NO_LOGITS = ("use_cache", "cache_position")


def check_model(model: Any) -> None:
    modules = list(model.modules())
    if is_any_autocast_enabled() or is_transformed() or is_observed():
        raise Uncapturable("it runs under autocast, a transform or a tracer")
    if any(module.training for module in modules):
        raise Uncapturable("the model is in training mode")
    if not all(map(is_trusted, global_hooks() + [hook for module in modules for hook in hooks_of(module)])):
        raise Uncapturable("a module has a hook")
    if getattr(stock_forward(model), "__func__", None) is not type(model).forward:
        raise Uncapturable("its forward is compiled or patched")
    weights = list(model.parameters())
    if len({x.device for x in weights}) != 1 or not has_kernels(weights[0]) or model.dtype not in DTYPES:
        raise Uncapturable("its weights are not fp32, bf16 or fp16 on one CPU or GPU")


def check_settings(model: Any, request: Request) -> None:
    from transformers import GenerationMixin

    config = request.config
    for name in _PARTS_OF_LOOPS:
        if name in vars(model) or getattr(type(model), name, None) is not getattr(GenerationMixin, name, None):
            raise Uncapturable(f"it has its own {name}")
    if not model.prepare_inputs_for_generation.__module__.startswith("transformers."):
        raise Uncapturable("it has its own prepare_inputs_for_generation")
    if config.output_attentions or config.output_hidden_states:
        raise Uncapturable("it asks for attention weights or hidden states")
    if request.syncs_gpus or config.low_memory or config.is_assistant or request.criteria.max_length is None:
        raise Uncapturable("it has synced_gpus, low_memory or no max_length, or assists another model")
    if request.cache is not None and (getattr(request.cache, "_is_user_defined", False) or not is_empty(request.cache)):
        raise Uncapturable("it is given a cache, or fills a static one")
    if request.ids.dim() != 2 or not request.ids.numel() or request.ids.dtype != torch.int64:
        raise Uncapturable("it has no int64 ids to start from")


def checked_inputs(model: Any, request: Request) -> tuple[list[int], bool]:
    """Each row's padding, and whether the model is given positions."""
    ids, prefix = request.ids, "decoder_" * model.config.is_encoder_decoder
    try:
        inputs = dict(model.prepare_inputs_for_generation(ids, is_first_iteration=True, **request.inputs))
    except Exception as error:  # the stock loop has the right result, or the right error
        raise Uncapturable("its inputs need the stock loop") from error
    given, mask, positions = (inputs.pop(prefix + x, None) for x in ("input_ids", "attention_mask", "position_ids"))
    if prefix:
        inputs.pop("attention_mask", None)
        encoded = inputs.pop("encoder_outputs", None)
        if not isinstance(encoded, dict) or list(encoded) != ["last_hidden_state"]:
            raise Uncapturable("its encoder gives more than its last hidden state")
    for name, x in inputs.items():
        if not _changes_no_logits(name, x):
            raise Uncapturable(f"it is given {name}")
    if given is None or not torch.equal(given.to(ids.device), ids):
        raise Uncapturable("it changes the ids that it is given")
    mask = torch.ones_like(ids) if mask is None else mask.to(ids.device)
    padding = (mask == 0).sum(-1, keepdim=True)
    places = torch.arange(ids.size(1), device=ids.device) - padding if mask.shape == ids.shape else None
    if places is None or (mask != (places >= 0)).any() or (places[:, -1] < 0).any():
        raise Uncapturable("a prompt is empty, or is not padded on the left")
    if positions is not None:
        fits = positions.shape in (ids.shape, (1, ids.size(1)))
        if not fits or ((positions.to(ids.device) != places) & (places >= 0)).any():
            raise Uncapturable("its positions don't count each prompt's tokens from 0")
    return padding[:, 0].tolist(), positions is not None


def _changes_no_logits(name: str, x: Any) -> bool:
    if x is None or (type(x) is dict and not x) or is_cache(x) or name in _CHANGE_NO_LOGITS:
        return True
    return (name.startswith("output_") and x is False) or (name == "logits_to_keep" and type(x) is int)


def check_cache(cache: Any, windows: Collection[int], reach: int) -> None:
    """The stock cache must hold all that the masks let a token see, and nothing but keys and values."""
    if cache is None:
        return
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        if type(layer).__name__ not in ("DynamicLayer", "DynamicSlidingWindowLayer"):
            raise Uncapturable(f"its cache has a {type(layer).__name__}")
        window = getattr(layer, "sliding_window", reach)
        if window < reach and window not in windows:
            raise Uncapturable("its cache drops keys that its masks don't hide")
    if type(getattr(cache, "self_attention_cache", cache)).__name__ != "DynamicCache":
        raise Uncapturable(f"its cache is a {type(cache).__name__}")
