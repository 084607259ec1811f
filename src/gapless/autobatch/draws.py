"""The random numbers of a recorded call. They are drawn as it is recorded, and so in the loop's order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..torch_private import in_secret
from .calls import Call, Meta
from .randomness import DROPOUTS, Randomness, dropout_rate, mask_shape

GeneratorState = list[torch.Tensor]  # the CPU's, then that of a GPU


class BatchDraw(NamedTuple):
    """Calls that drew as one batch. `is_shared` says, for each operand, that all the calls had the same tensor."""

    calls: list[Call]
    is_shared: list[bool]
    state: GeneratorState


class Draw:
    """Once made, it is a mask of what dropout keeps, or the state that the generator had, or a row of a batch's."""

    __slots__ = ("batch", "call", "is_made", "keep", "row", "state")

    def __init__(self, call: Call) -> None:
        self.call, self.is_made, self.row = call, False, 0
        self.keep: torch.Tensor | None = None
        self.state: GeneratorState = []
        self.batch: BatchDraw | None = None

    def make(self) -> None:
        """Leaves the generator as the call itself would."""
        if self.is_made:
            return
        call, first = self.call, self.call.inputs[0]
        self.is_made = True
        if call.op not in DROPOUTS:
            self.state = generator_state(first.device)
        if call.randomness is Randomness.MASK and first.device.type == "cpu":
            if call.op in DROPOUTS:  # the numbers go to the elements in their order in memory
                self.keep = torch.empty_like(first.blank, dtype=torch.bool, device="cpu")
            else:
                self.keep = torch.empty(mask_shape(call), dtype=torch.bool, device="cpu")
            if self.keep.numel():
                self.keep.bernoulli_(1 - dropout_rate(call))
            return
        with in_secret():
            found = call([_like(meta).fill_(1).requires_grad_(meta.requires_grad) for meta in call.inputs])
        if call.op in DROPOUTS:
            self.keep = found[0] != 0

    def run_alone(self, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self.make()
        call = self.call
        if call.op in DROPOUTS and self.keep is not None:
            return [dropped(operands[0], self.keep, dropout_rate(call))]
        laid_out = [
            x if x.stride() == meta.stride else _like(meta).copy_(x)
            for x, meta in zip(operands, call.inputs, strict=True)
        ]
        with generator_at(call.inputs[0].device, self.state):
            return call(laid_out)


def dropped(x: torch.Tensor, keep: torch.Tensor, rate: float) -> torch.Tensor:
    return x * (keep.to(x.dtype) / (1 - rate))


def _like(meta: Meta) -> torch.Tensor:
    return torch.empty_like(meta.blank, device=meta.device)


def generator_state(device: torch.device) -> GeneratorState:
    if device.type in ("cpu", "meta"):
        return [torch.get_rng_state()]
    return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]


def _set_generator_state(device: torch.device, state: GeneratorState) -> None:
    torch.set_rng_state(state[0])
    if len(state) > 1:
        torch.get_device_module(device).set_rng_state(state[1], device)


@contextlib.contextmanager
def generator_at(device: torch.device, state: GeneratorState) -> Iterator[None]:
    before = generator_state(device)
    try:
        _set_generator_state(device, state)
        yield
    finally:
        _set_generator_state(device, before)
