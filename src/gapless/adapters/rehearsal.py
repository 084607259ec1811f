"""The forward pass that is captured for generation, and a check that the model's cached steps agree with it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..frozen.forward import FrozenForward, eagerly
from ..frozen.graph import Uncapturable
from ..generation.decoder import PROBE_PADDING, Inputs
from ..generation.engine import Engine
from ..generation.schedule import Sequence, Source
from ..generation.work import Runner
from ..kernels.int8 import Int8Weights
from ..quiet import no_warnings
from .caches import is_cache
from .transformers import PackedForward

_ROUNDING = {
    torch.float32: 1e-3,
    torch.float16: 0.05,
    torch.bfloat16: 0.2,
    torch.int8: 0.3,
}  # of the logits' norm, at most


def stock_forward(module: nn.Module) -> Callable[..., Any]:
    forward = module.forward
    return forward.__wrapped__ if isinstance(forward, PackedForward | FrozenForward) else forward


class Forward:
    def __init__(self, model: Any, has_positions: bool) -> None:
        self._model, self._has_positions = model, has_positions

    def logits(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self._call(Inputs(*inputs), use_cache=False).logits

    def check(self, runner: Runner, probe: Inputs) -> None:
        """With a cache, a model takes other paths through its code. Some, such as GIT's, compute something else."""
        ids = (7 + 13 * torch.arange(probe.ids.numel(), device=probe.ids.device)) % runner.decoder.vocabulary
        states = torch.arange(probe.states.numel(), device=ids.device).sin().view_as(probe.states).to(probe.states)
        probe = probe._replace(ids=ids.view_as(probe.ids), states=states)
        with no_warnings(), eagerly():
            expected = self._stock_step(probe).float()
        sequences = []
        for item, padding in enumerate((0, PROBE_PADDING)):
            rows = states[item, probe.source_mask[item].bool()] if runner.tables.hides_source_padding else states[item]
            source = Source(rows) if self._model.config.is_encoder_decoder else None
            sequences.append(Sequence(probe.ids[item, padding:].tolist(), padding, source))
        found, _ = Engine(runner).compute(sequences)
        is_finite = expected.abs() < 1e30  # a model may rule some tokens out
        has_int8 = any(isinstance(getattr(x, "matrix", None), Int8Weights) for x in self._model.parameters())
        share = _ROUNDING[torch.int8 if has_int8 else self._model.dtype]
        if not (found - expected)[is_finite].norm() <= share * expected[is_finite].norm():
            raise Uncapturable("its logits are not the same with a cache as without")

    def _stock_step(self, probe: Inputs) -> torch.Tensor:
        """The logits of the last token, with the others in a cache."""
        earlier = probe._replace(ids=probe.ids[:, :-1], mask=probe.mask[:, :-1], positions=probe.positions[:, :-1])
        cache = {name: x for name, x in self._call(earlier, use_cache=True).items() if is_cache(x)}
        last = probe._replace(ids=probe.ids[:, -1:], positions=probe.positions[:, -1:]) if cache else probe
        return self._call(last, use_cache=True, **cache).logits[:, -1]

    def _call(self, inputs: Inputs, **options: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        arguments: dict[str, Any] = {"input_ids": inputs.ids, "attention_mask": inputs.mask}
        if self._has_positions:
            arguments["position_ids"] = inputs.positions
        if self._model.config.is_encoder_decoder:
            arguments = {f"decoder_{name}": x for name, x in arguments.items()}
            arguments["encoder_outputs"] = BaseModelOutput(last_hidden_state=inputs.states)
            arguments["attention_mask"] = inputs.source_mask
        return stock_forward(self._model)(**arguments, **options, return_dict=True)
