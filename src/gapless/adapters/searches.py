"""Turns the arguments of a `transformers` decoding loop into one of our searches, and that into the loop's result."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..generation.beams import BeamSearch, Settings
from ..generation.choosing import Rules
from ..generation.prepared import Weights
from ..generation.sampling import Sampling
from ..generation.schedule import Sequence
from ..padded import Modes
from .caches import fill_when_read, is_cache
from .model_state import ModelState

_STALE = (
    "the cache that an accelerated model's generate returns is computed when it is first read, but the weights have "
    "changed since the call. Read it before they change, or pass generate a DynamicCache of your own."
)


class Request(NamedTuple):
    has_beams: bool
    ids: torch.Tensor
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    syncs_gpus: bool
    inputs: dict[str, Any]  # of the model

    @staticmethod
    def of(loop: str, ids: torch.Tensor, arguments: dict[str, Any]) -> Request:
        inputs = dict(arguments)
        given = [inputs.pop(name) for name in ("logits_processor", "stopping_criteria", "generation_config")]
        processors, criteria, config = given
        streamer, syncs_gpus = inputs.pop("streamer", None), inputs.pop("synced_gpus", False)
        inputs.pop("tokenizer", None)  # only the criteria need it
        return Request(loop == "_beam_search", ids, processors, criteria, config, streamer, syncs_gpus, inputs)

    @property
    def cache(self) -> Any:
        return next(filter(is_cache, self.inputs.values()), None)

    @property
    def copies(self) -> int:
        """The rows of each item."""
        return max(self.config.num_beams, self.config.num_return_sequences)


def new_search(request: Request, prompts: list[Sequence]) -> Sampling | BeamSearch:
    config = request.config
    rules = Rules(
        process=request.processors or None,
        has_ended=request.criteria,
        samples=bool(config.do_sample),
        keeps_scores=bool(config.return_dict_in_generate and config.output_scores),
        keeps_logits=bool(config.return_dict_in_generate and config.output_logits),
        max_length=config.max_length,
    )
    pad = None if config._pad_token_tensor is None else int(config._pad_token_tensor)
    if not request.has_beams:
        pads_ended_rows = any(hasattr(criterion, "eos_token_id") for criterion in request.criteria)
        announce = request.streamer.put if request.streamer is not None else None
        return Sampling(request.ids, prompts, rules, pad if pads_ended_rows else None, announce)
    ends = [] if config._eos_token_tensor is None else config._eos_token_tensor.tolist()
    settings = Settings(
        beams=config.num_beams,
        candidates=config.num_beams * (1 + max(len(ends), 1)),
        returned=config.num_return_sequences,
        length_penalty=config.length_penalty,
        early_stopping=config.early_stopping,
        fill=(pad or ends[0]) if ends else -1,  # stock passes over a padding id of 0 too
    )
    return BeamSearch(request.ids, prompts, rules, settings)


def output_of(request: Request, search: Sampling | BeamSearch, model: Any, weights: Weights) -> Any:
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
            fields[name] = fill_when_read(cache, functools.partial(_fill, model, inputs, *moment))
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


def _fill(model: Any, inputs: dict[str, Any], state: ModelState, modes: Modes, weights: Weights) -> None:
    if weights.have_moved() or weights.have_changed():
        raise RuntimeError(_STALE)
    with state.again(), modes.again():
        model.forward(**model.prepare_inputs_for_generation(**inputs, is_first_iteration=True))
