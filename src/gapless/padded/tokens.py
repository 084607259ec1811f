"""What the tensors of one packed call share."""

from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from ..torch_private import storage_id
from .rows import Booleans


class ReadsPadding(RuntimeError):
    """A packed call can't go on without values that it did not compute."""


class Side(NamedTuple):
    """The source or the target of a call, as `(batch, length)` masks."""

    real: Booleans
    kept: Booleans  # what is computed: the real positions, and any padding that the answer is likely to need


class Tokens:
    def __init__(self) -> None:
        self.sides: list[Side] = []
        self.unpadded: list[Side] = []  # such as a decoder's with no mask, which may have the source's shape
        self.stopped: str | None = None  # why, since the model's own code may catch the exception
        self.vocabulary: Any = None  # the output layer's weight, if its product is to wait for the loss
        self.sights: list[Any] = []  # a key, a mask and what attention has read from it, for the latest masks

    def stop(self, reason: str) -> NoReturn:
        self.stopped = self.stopped or reason
        raise ReadsPadding(
            f"{reason}, in a tensor from inside a packed call, whose padding was never computed. Take it from the "
            'model\'s outputs, or call gapless.restore(model, parts="ragged").'
        )

    def forget_masks_in(self, written: torch.Tensor) -> None:
        """A write through `.data` leaves a mask's version as it was."""
        if self.sights and written.layout == torch.strided:
            self.sights = [entry for entry in self.sights if storage_id(entry[1]) != storage_id(written)]

    def masks_for(self, shape: tuple[int, ...]) -> Iterator[Booleans]:
        """The sides' masks that have this shape, or have it once flattened or transposed."""
        for side in (*self.sides, *self.unpadded):
            for mask in (side.kept, side.real):
                for arranged in (mask, mask.ravel(), mask.T):
                    if arranged.shape == shape:
                        yield arranged
