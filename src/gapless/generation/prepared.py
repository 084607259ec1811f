"""Keeps a model's decoders between calls, for as long as its attributes and weights stay the same."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from torch import nn

from ..frozen.capture import Capture, capturing
from ..frozen.forward import Context, FrozenForward
from ..frozen.graph import Uncapturable, reason_for
from ..frozen.report import Captured, FreezeReport
from ..frozen.state import State
from ..frozen.weights import FrozenWeight
from ..kernels.checksum import row_checksums
from ..kernels.devices import on_gpu
from ..quiet import no_collection
from ..torch_private import version_of
from . import cpu
from .decoder import Decoder, Inputs, capture_decoder
from .tables import Tables
from .work import Runner

_SHORTEST_REACH = 256
_MOST_FAILURES = 2  # the first call may only have set something up


class Forward(Protocol):
    def logits(self, *inputs: torch.Tensor) -> torch.Tensor:
        """`(batch, length, vocabulary)`, of the `Inputs`, with no cache."""

    def check(self, runner: Runner, probe: Inputs) -> None:
        """Raises unless the runner computes what the model's own steps do."""


class Weights:
    """Tells whether a model's tensors still hold what they did. Only a frozen model counts all writes to them."""

    def __init__(self, model: nn.Module, is_frozen: bool) -> None:
        self._is_frozen = is_frozen
        self._tensors = [x for x in (*model.parameters(), *model.buffers()) if type(x) is not FrozenWeight]
        self._places, self._checksums = self._present_places(), self._present_checksums()
        self._versions = self._present_versions()

    def have_moved(self) -> bool:
        return not self._is_frozen and self._places != self._present_places()

    def have_changed(self) -> bool:
        return self._versions != self._present_versions() or not torch.equal(self._checksums, self._present_checksums())

    def _present_versions(self) -> list[int]:
        return [version_of(x) for x in self._tensors if not x.is_inference()]

    def _present_places(self) -> list[Hashable]:
        return [(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in self._tensors]

    def _present_checksums(self) -> torch.Tensor:
        if self._is_frozen:
            return torch.empty(0)
        return torch.cat([row_checksums(x).flatten() for x in self._tensors if x.numel()])


class Prepared:
    """What has been worked out for a model with one set of attributes. Only a frozen model has a `report`."""

    def __init__(self, model: nn.Module, is_trusted: Callable[[Any], bool], report: FreezeReport | None) -> None:
        self._model, self._is_trusted, self._report, self._is_frozen = model, is_trusted, report, report is not None
        self._state = State(model, ignored=["generation_config"])
        self._captures: dict[Hashable, Capture] = {}
        self._failures: dict[Hashable, list[str]] = {}
        self._take_weights()

    def _take_weights(self) -> None:
        self.weights = Weights(self._model, self._is_frozen)
        self._context = Context(self._is_trusted, lambda *_: None, self._report)
        self._context.widens = True
        self._decoders: dict[Hashable, Decoder] = {}
        self._runners: dict[Hashable, Runner] = {}
        self._encoders: dict[nn.Module, FrozenForward] = {}

    def fits(self) -> bool:
        return self._state.is_unchanged(but_for_writes=not self._is_frozen) and not self.weights.have_moved()

    def follow_weights(self) -> None:
        """The captures read the weights where they are. What was derived from those is dropped if they have changed."""
        if self.weights.have_changed():
            self._take_weights()

    def has_failed(self) -> bool:
        return any(len(reasons) >= _MOST_FAILURES for reasons in self._failures.values())

    def encoder(self, module: nn.Module, forward: Callable[..., Any]) -> FrozenForward:
        if module not in self._encoders:
            self._encoders[module] = FrozenForward(module, type(module).__name__, self._context, True, forward)
        return self._encoders[module]

    def runner(self, kind: Hashable, forward: Forward, make_probe: Callable[[], Inputs], reach: int) -> Runner:
        """For sequences of up to `reach` tokens. Raises `Uncapturable`."""
        runner = self._runners.get(kind)
        if runner is not None and reach <= runner.tables.reach:
            return runner
        with capturing, no_collection(), torch.inference_mode():
            reasons = self._failures.setdefault(kind, [])
            if len(reasons) >= _MOST_FAILURES:
                raise Uncapturable(reasons[-1])
            try:
                decoder = self._decoders.get(kind) or self._new_decoder(kind, forward, make_probe())
            except Exception as error:
                reasons.append(reason_for(error))
                raise Uncapturable(reasons[-1]) from error
            self._decoders[kind] = decoder
            try:
                self._runners[kind] = self._new_runner(decoder, _tables(decoder, reach))
            except Exception as error:
                raise Uncapturable(reason_for(error)) from error
            return self._runners[kind]

    def _new_decoder(self, kind: Hashable, forward: Forward, probe: Inputs) -> Decoder:
        is_for_gpu = on_gpu(probe.ids)
        captured = self._captures.get(kind) or capture_decoder(self._model, forward.logits, probe, not is_for_gpu)
        with probe.ids.device:
            decoder = Decoder(captured, probe, self._context.shared, is_for_gpu)
        if kind not in self._captures:
            forward.check(self._new_runner(decoder, Tables(decoder, 0)), probe)
            self._captures[kind], name = captured, f"{type(self._model).__name__}.generate"
            self._context.report.programs.append(Captured(name, len(decoder.kernels), {}))
        return decoder

    def _new_runner(self, decoder: Decoder, tables: Tables) -> Runner:
        if decoder.is_for_gpu:
            from . import gpu  # it imports Triton

            return gpu.Runner(decoder, tables)
        return cpu.Runner(decoder, tables, self._context.arena)


def _tables(decoder: Decoder, reach: int) -> Tables:
    """With room for later calls, if the model has it."""
    try:
        return Tables(decoder, max(1 << (reach - 1).bit_length(), _SHORTEST_REACH))
    except (Uncapturable, IndexError, RuntimeError):
        return Tables(decoder, reach)
