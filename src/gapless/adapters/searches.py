"""Turns the arguments of a `transformers` decoding loop into one of our searches."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..generation.beams import BeamSearch, Settings
from ..generation.choosing import Rules
from ..generation.sampling import Sampling
from ..generation.schedule import Sequence
from .caches import is_cache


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
