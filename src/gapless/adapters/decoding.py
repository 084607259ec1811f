"""One call of `generate`: runs its encoder and its decoding loop packed, or else as stock."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..cached import cached_property
from ..frozen.graph import Uncapturable
from ..generation.beams import BeamSearch
from ..generation.decoder import SHORTEST_PROBE, probe
from ..generation.engine import Engine
from ..generation.prepared import Prepared
from ..generation.sampling import Sampling
from ..generation.schedule import Sequence, Source
from ..generation.work import Runner
from .generated import output_of
from .generation_limits import check_cache, check_model, check_settings, checked_inputs
from .pipelines import zeros_at_padding
from .rehearsal import Forward, stock_forward
from .searches import Request, new_search


class GenerateRun:
    """With `defers`, a decoding loop returns its search in place of running it, and all searches share the `engine`."""

    def __init__(self, hook: Any, defers: bool = False) -> None:
        self.hook, self._model, self._defers = hook, hook.model, defers
        self.engine: Engine | None = None
        self.reason: str | None = None  # why the last loop ran as stock
        self._states: torch.Tensor | None = None  # what `encode` has last computed, in fp32
        self._encode_as_stock: Callable[[], Any] | None = None  # the same, with its padding

    @cached_property
    def _prepared(self) -> Prepared:
        check_model(self._model)
        prepared = self.hook.prepared()
        if prepared is None:
            raise Uncapturable("its attributes keep changing")
        return prepared

    def encode(self, encoder: nn.Module, arguments: dict[str, Any]) -> Any:
        """None leaves it to the encoder's own code. The output's padding is zeros, so the decoder must hide it."""
        if arguments.get("output_attentions") or arguments.get("output_hidden_states"):
            return None
        try:
            if self._prepared.has_failed() or self._model.device.type != "cpu":
                return None
            with zeros_at_padding():
                output = self._prepared.encoder(encoder, stock_forward(encoder))(**arguments)
            if not isinstance(output, dict) or list(output) != ["last_hidden_state"]:
                return None
            states, mask = output["last_hidden_state"], arguments.get("attention_mask")
            hides = self._runner(False, states.size(2), SHORTEST_PROBE).tables.hides_source_padding
        except Uncapturable:
            return None
        if mask is not None and mask.shape == states.shape[:2] and not hides and not mask.all():
            return None
        copies = {name: x.clone() if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
        self._encode_as_stock = functools.partial(encoder, **copies)
        self._states, output["last_hidden_state"] = states, states.to(self._model.dtype)
        return output

    def decode(self, loop: str, ids: torch.Tensor, arguments: dict[str, Any]) -> Any:
        request = Request.of(loop, ids, arguments)
        try:
            runner, prompts = self._plan(request)
        except Uncapturable as error:
            self.reason = str(error)
            self.hook.count(self.reason)
            runner = None
        if runner is None:
            return getattr(type(self._model), loop)(self._model, ids, **arguments)
        search = new_search(request, prompts)
        if self._defers:
            self.engine = self.engine or Engine(runner)
            self.engine.runner = runner
            self.hook.count(None)
            return search
        self._run(Engine(runner), search)
        encode, self._encode_as_stock = self._encode_as_stock, None
        return output_of(request, search, self._model, self._prepared.weights, encode)

    def _run(self, engine: Engine, search: Sampling | BeamSearch) -> None:
        while search.running:
            engine.step([search])
        self.hook.count(None, search.ids.numel() - len(search.ids), engine.tokens)

    def _plan(self, request: Request) -> tuple[Any, list[Sequence]]:
        """Raises `Uncapturable` for a call that we don't cover."""
        check_settings(self._model, request)
        padding, has_positions = checked_inputs(self._model, request)
        states = request.inputs["encoder_outputs"][0] if self._model.config.is_encoder_decoder else None
        reach = max(request.criteria.max_length - 1, request.ids.size(1))
        runner = self._runner(has_positions, 2 if states is None else states.size(2), reach)
        check_cache(request.cache, runner.tables.windows, reach)
        sources = [None] * len(padding) if states is None else self._sources(request, states, runner)
        rows = zip(request.ids.tolist(), padding, sources, strict=True)
        return runner, [Sequence(row[pads:], pads, source) for row, pads, source in rows]

    def _runner(self, has_positions: bool, width: int, reach: int) -> Runner:
        inputs = functools.partial(probe, SHORTEST_PROBE, width, self._model.dtype, self._model.device)
        return self._prepared.runner((has_positions, width), Forward(self._model, has_positions), inputs, reach)

    def _sources(self, request: Request, states: torch.Tensor, runner: Runner) -> list[Any]:
        """One for each row. `generate` has repeated an item's states for each of its beams or samples."""
        copies, mask = request.copies, request.inputs.get("attention_mask")
        if len(states) != len(request.ids) or states.dtype != self._model.dtype or states.device != self._model.device:
            raise Uncapturable("the encoder's output doesn't fit the decoder")
        if not runner.decoder.takes_source(states.size(1)):
            raise Uncapturable("its code takes another path for this length of the encoder's output")
        states, wide, self._states = states[::copies], self._states, None
        if wide is not None and wide.shape == states.shape and torch.equal(wide.to(states.dtype), states):
            states = wide
        items = list(states)
        if mask is not None and runner.tables.hides_source_padding:
            if mask.shape != (len(request.ids), states.size(1)) or ((mask != 0) & (mask != 1)).any():
                raise Uncapturable("its mask is not one of zeros and ones for the encoder's output")
            items = [item[is_real] for item, is_real in zip(items, mask[::copies].bool(), strict=True)]
        if not all(map(len, items)):
            raise Uncapturable("an item is empty")
        return [source for source in map(Source, items) for _ in range(copies)]
