"""How to compute the unknown cells of an output, or of something made from outputs, if they are ever read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..torch_private import is_any_autocast_enabled, with_torch_function
from .values import Dense, Packed, as_dense


class Modes(NamedTuple):
    """torch's settings for the present thread."""

    is_inference: bool
    has_grad: bool
    device: str
    autocast: torch.dtype | None

    @staticmethod
    def now(device: torch.device) -> Modes:
        is_cast = is_any_autocast_enabled() and torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if is_cast else None
        return Modes(torch.is_inference_mode_enabled(), torch.is_grad_enabled(), device.type, dtype)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """It also leaves the random generators as they are."""
        with (
            torch.inference_mode(self.is_inference),
            torch.set_grad_enabled(self.has_grad),
            torch.autocast(self.device, self.autocast, enabled=self.autocast is not None),
            torch.random.fork_rng([] if self.device == "cpu" else None, device_type=self.device),
            with_torch_function(),
        ):
            yield


class Need(NamedTuple):
    """An operand of a recipe. With no `value`, only its unknown cells matter."""

    recipe: Recipe
    value: Packed | Dense | None


class Recipe:
    """`make(*operands)` gives a dense tensor that is right at least at the unknown cells."""

    def __init__(self, make: Callable[..., torch.Tensor], needs: Sequence[Need], modes: Modes) -> None:
        self._make, self._needs, self.modes = make, needs, modes
        self.result: torch.Tensor | None = None
        self.watchers: list[Callable[[torch.Tensor], Any]] = []  # each is given the result, once there is one

    def follow(self) -> torch.Tensor:
        """Without recursion, since each op on an output adds a step."""
        waiting = [self]
        while waiting:
            recipe = waiting[-1]
            missing = [need.recipe for need in recipe._needs if need.recipe.result is None]
            if missing:
                waiting += missing
            elif waiting.pop().result is None:
                recipe._run()
        assert self.result is not None
        return self.result

    def complete(self, value: Packed | Dense) -> torch.Tensor:
        """The value's known cells, and the computed ones."""
        padding = self.follow()
        with self.modes.again():
            dense = as_dense(value)
            return torch.where(dense.unknown, padding, dense.data).contiguous()

    def _run(self) -> None:
        operands = [recipe.follow() if value is None else recipe.complete(value) for recipe, value in self._needs]
        with self.modes.again():
            self.result = self._make(*operands)
        del self._make
        self._needs = ()
        for watcher in self.watchers:
            watcher(self.result)
