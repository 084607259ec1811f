"""What a `transformers` decoding loop returns, from one of our searches."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..generation.beams import BeamSearch
from ..generation.prepared import Weights
from ..generation.sampling import Sampling
from ..padded import Modes
from .caches import fill_when_read, is_cache
from .model_state import ModelState
from .searches import Request

_STALE = (
    "the cache that an accelerated model's generate returns is computed when it is first read, but the weights have "
    "changed since the call. Read it before they change, or pass generate a DynamicCache of your own."
)
Encode = Callable[[], Any] | None  # gives the encoder's stock output, where the request's has zeros for padding


def output_of(request: Request, search: Sampling | BeamSearch, model: Any, weights: Weights, encode: Encode) -> Any:
    from transformers import generation

    fields: dict[str, Any] = {"sequences": search.ids, "scores": search.history.scores, "logits": search.history.logits}
    if isinstance(search, BeamSearch):
        scores, fields["sequences"], fields["beam_indices"] = search.results()
        fields["sequences_scores"] = scores if request.config.output_scores else None
    if request.streamer is not None:
        request.streamer.end()
    if not request.config.return_dict_in_generate:
        return fields["sequences"]
    for name, cache in request.inputs.items():
        if is_cache(cache):
            inputs = _inputs_so_far(model, request, search.ids[:, :-1].clone())
            moment = ModelState(model), Modes.now(model.device), weights
            fields[name] = fill_when_read(cache, functools.partial(_fill, model, inputs, encode, *moment))
    family = "EncoderDecoder" if model.config.is_encoder_decoder else "DecoderOnly"
    return getattr(generation, f"Generate{'Beam' * request.has_beams}{family}Output")(**fields)


def _inputs_so_far(model: Any, request: Request, ids: torch.Tensor) -> dict[str, Any]:
    """Of one call that gives the cache what all the steps would have."""
    prefix, added = "decoder_" * model.config.is_encoder_decoder, ids.size(1) - request.ids.size(1)
    inputs = {name: x.clone() if isinstance(x, torch.Tensor) else x for name, x in request.inputs.items()}
    inputs.pop("cache_position", None)
    if (mask := inputs.get(prefix + "attention_mask")) is not None:
        inputs[prefix + "attention_mask"] = F.pad(mask, (0, added), value=1)
    if (positions := inputs.get(prefix + "position_ids")) is not None:
        later = positions[:, -1:] + torch.arange(1, added + 1, device=positions.device)
        inputs[prefix + "position_ids"] = torch.cat((positions, later), 1)
    return inputs | {"input_ids": ids}


def _fill(model: Any, inputs: Any, encode: Encode, state: ModelState, modes: Modes, weights: Weights) -> None:
    if weights.have_moved() or weights.have_changed():
        raise RuntimeError(_STALE)
    with state.again(), modes.again():
        if encode is not None:
            states = encode()[0]
            copies = len(inputs["input_ids"]) // len(states)
            inputs["encoder_outputs"]["last_hidden_state"] = states.repeat_interleave(copies, 0)
        model.forward(**model.prepare_inputs_for_generation(**inputs, is_first_iteration=True))
