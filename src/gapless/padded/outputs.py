"""The tensors that a packed call returns."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from ..kernels.devices import on_device
from .aliases import value_of
from .recipe import Modes, Need, Recipe
from .rows import Booleans, Rows
from .tensor import PaddedTensor, wrap
from .tokens import Side
from .values import Deferred, Dense, Packed, harmless, known_rows, settled, unpacked

# Whether the caller drops the padded positions of a model's outputs, so that zeros will do there.
padding_is_discarded = ContextVar("padding_is_discarded", default=False)


def final_value(x: PaddedTensor) -> Packed | Dense:
    return settled(value_of(x))


def lacks_only_padding(value: Packed | Dense, sides: list[Side]) -> bool:
    """Whether an output has dims for the tokens of some side, and is known at all the real ones."""
    return any(
        (known_rows(value, dims).mask.reshape(real.shape) | ~real).all()
        for side in sides
        for dims, real in _token_dims(value.shape, side.real)
    )


def _token_dims(shape: torch.Size, real: Booleans) -> Iterator[tuple[tuple[int, ...], Booleans]]:
    """The dims that may stand for the tokens, each with the mask of the real ones."""
    batch, length = real.shape
    for dim, size in enumerate(shape):
        has_features = dim < len(shape) - 1
        if size == batch * length and has_features:
            yield (dim,), real.ravel()
        if dim and shape[0] == batch and (size == length or (size < length and has_features)):
            yield (0, dim), real[:, length - size :]  # `logits_to_keep` keeps the last ones


def with_zeros(value: Packed | Dense, sides: list[Side]) -> torch.Tensor:
    """Zeros at the unknown cells, and at any padding that had to be computed."""
    if isinstance(value, Dense):
        return harmless(value, 0).contiguous()
    matching = [side for side in sides if Rows.of(side.kept) is value.rows]
    if len(matching) == 1 and (side := matching[0]).kept is not side.real:
        is_padding = on_device(~side.real[side.kept], value.data.device)
        value = value.with_data(value.data.masked_fill(is_padding.view(-1, *[1] * (value.data.dim() - 1)), 0))
    return unpacked(value).contiguous()


def lazy(value: Packed | Dense, padding: Callable[[], torch.Tensor], modes: Modes) -> PaddedTensor:
    """An output whose unknown cells come from `padding()`, if they are ever read."""
    return wrap(value.with_data(value.data), Recipe(padding, (), modes))


def unread_as_float(x: PaddedTensor) -> torch.Tensor:
    """`x.float()` of an output that has yet to be computed, and so stays."""
    old, modes = x._value, Modes.now(x._value.data.device)
    assert isinstance(old, Deferred)
    if old.dtype == torch.float32:
        return x

    def compute() -> Packed | Dense:
        with modes.again():
            return settled(old).with_data(settled(old).data.float())

    new = Deferred(old.shape, old.data.float(), old.is_tracked and modes.has_grad, compute)
    new.operands = old.operands
    return wrap(new, x._recipe and Recipe(torch.Tensor.float, [Need(x._recipe, None)], modes))


def is_identical(a: Packed | Dense, b: Packed | Dense) -> bool:
    """Whether two runs of a call gave the same bits."""
    left, right = (x.data if isinstance(x, Packed) else harmless(x) for x in (a, b))
    is_alike = (left.shape, left.dtype, left.device) == (right.shape, right.dtype, right.device)
    return is_alike and torch.allclose(left, right, rtol=0, atol=0, equal_nan=True)


def finite_data(x: PaddedTensor) -> torch.Tensor:
    """With some finite number at each unknown cell."""
    value = final_value(x)
    if isinstance(value, Packed):
        return unpacked(value)
    return value.data if value.is_finite else harmless(value, 0)


def moved_into(data: torch.Tensor, x: PaddedTensor, move: Callable[[Any], Any], unknown: torch.Tensor) -> PaddedTensor:
    """`data` holds `move(finite_data(x))` among other things. Its cells that came from unknown ones are `unknown`."""
    assert x._recipe is not None
    value = Dense(data, unknown)
    value.is_finite = True
    return wrap(value, Recipe(move, [Need(x._recipe, None)], Modes.now(data.device)))
