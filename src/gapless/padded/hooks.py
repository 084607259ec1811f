"""A gradient hook on a padded tensor. It is called once, though the gradient may come by two ways."""

from collections.abc import Callable
from typing import Any

import torch

from ..kernels.batched_gradients import is_batched
from ..torch_private import version_of
from .recipe import Recipe
from .tensor import data_gradient, dense_gradient, send_to_padding


class GradientHook:
    """One part comes through the packed call, and one through the stock call that computed the padding.

    That call was the later one, so its parts arrive first, and wait in `of_padding`.
    """

    def __init__(self, hook: Callable[[torch.Tensor], Any], value: Any, recipe: Recipe | None) -> None:
        self._hook, self._recipe = hook, None if value.is_known else recipe
        self._form = value.with_data(value.data.detach())  # the data would be kept alive by its own hook
        self.of_padding: list[torch.Tensor] = []

    def __call__(self, grad: torch.Tensor) -> torch.Tensor | None:
        """Takes and gives the gradient of the value's data."""
        try:
            total = sum(self.of_padding, dense_gradient(grad, self._form).clone())
            version, changed = version_of(total), self._hook(total)
            if changed is None and version_of(total) == version:
                return None
            rest = (total if changed is None else changed) - sum(self.of_padding)  # those parts have gone on already
            if self._recipe is not None:
                self._send_on(rest, self._recipe)
            return data_gradient(rest, self._form)
        finally:
            self.of_padding.clear()

    def _send_on(self, rest: torch.Tensor, recipe: Recipe) -> None:
        if is_batched([rest]):
            raise RuntimeError(
                "a hook that changes the gradient of an accelerated model's output can't take a batch of gradients. "
                'Use gapless.accelerate(model, padding="zeros").'
            )
        if self.of_padding and rest.masked_fill(~self._form.unknown, 0).any():
            raise RuntimeError(
                "a hook changed the gradient at the padding of an accelerated model's output, after it had been used. "
                "Run the step again: such calls now run as stock."
            )
        send_to_padding(rest, self._form, recipe)
