"""The forms of a tensor some of whose values are unknown. Rules take and give these, and never change one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..kernels.devices import on_device
from .rows import Booleans, Rows
from .tokens import Tokens

_HARMLESS = 0.5  # stands for an unknown float: no common op or its derivative is infinite there


class Value:
    shape: torch.Size
    data: torch.Tensor
    tokens: Tokens | None = None  # of the call that it is inside of; None for outputs and what is made of them
    is_scratch = False  # an assignment made it and nothing has read it, so the next one need not copy it

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype

    @property
    def is_known(self) -> bool:
        return False

    def dim(self) -> int:
        return len(self.shape)


class Packed(Value):
    """Only the known rows. `dims` are those that `rows` covers, and `data` is `(rows, *the other dims)`."""

    def __init__(self, data: torch.Tensor, rows: Rows, dims: tuple[int, ...], shape: torch.Size) -> None:
        self.data, self.rows, self.dims, self.shape = data, rows, dims, shape

    @property
    def unknown(self) -> torch.Tensor:
        def build() -> Booleans:
            mask = ~self.rows.mask.transpose(np.argsort(self.dims))
            return mask.reshape([size if dim in self.dims else 1 for dim, size in enumerate(self.shape)])

        return self.rows.on(self.data.device, ("unknown", self.dims, len(self.shape)), build)

    def data_dim(self, dim: int) -> int | None:
        """Where a dim is in `data`; None if the rows cover it."""
        dim = range(len(self.shape))[dim]
        if dim in self.dims:
            return None
        return 1 + dim - sum(covered < dim for covered in self.dims)

    def has_whole_tail(self, count: int) -> bool:
        """Whether the rows cover none of the last `count` dims."""
        return max(self.dims) < len(self.shape) - count

    def with_data(self, data: torch.Tensor, dims: tuple[int, ...] | None = None) -> Packed:
        """The same rows, whose other dims may have changed."""
        if dims is None and data.shape == self.data.shape:
            return Packed(data, self.rows, self.dims, self.shape)
        return on_rows(data, self.rows, dims or self.dims)


class Dense(Value):
    """Every cell. Those where `unknown` is True hold anything; it has the data's rank, and broadcasts to it."""

    is_finite = False  # whether the unknown cells are known to be finite

    def __init__(self, data: torch.Tensor, unknown: torch.Tensor | None = None) -> None:
        self.data, self.unknown, self.shape = data, unknown, data.shape

    @property
    def is_known(self) -> bool:
        return self.unknown is None

    def with_data(self, data: torch.Tensor) -> Dense:
        return Dense(data, self.unknown)


class Deferred(Value):
    """A value that is computed only if it is used. `data` is empty, and has its dtype and device."""

    operands: Sequence[torch.Tensor] = ()  # if they are known: all that its gradient goes to

    def __init__(self, shape: torch.Size, like: torch.Tensor, is_tracked: bool, compute: Callable[[], Any]) -> None:
        self.shape, self.data, self.is_tracked = shape, like, is_tracked
        self.compute = compute
        self.result: Packed | Dense | None = None

    def extended(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of an op on it, if that can be had without computing it."""
        return NotImplemented


def settled(x: Any) -> Any:
    if not isinstance(x, Deferred):
        return x
    if x.result is None:
        result = settled(x.compute())
        result = result if isinstance(result, Packed | Dense) else Dense(result)
        x.result = result.with_data(result.data.to(x.dtype))
        x.result.tokens = x.tokens
    return x.result


def is_tracked(x: Any) -> bool:
    """Whether autograd follows it."""
    if isinstance(x, Deferred):
        return x.is_tracked
    return isinstance(data := data_of(x), torch.Tensor) and data.requires_grad


def on_rows(data: torch.Tensor, rows: Rows, dims: tuple[int, ...]) -> Packed:
    shape = list(data.shape[1:])
    for dim, size in sorted(zip(dims, rows.mask.shape, strict=True)):
        shape.insert(dim, size)
    return Packed(data, rows, dims, torch.Size(shape))


def from_rows(data: torch.Tensor, rows: Rows, dims: Sequence[int], shape: Sequence[int]) -> Packed | Dense:
    """The value of this shape whose known rows are `data`. `dims` may have some of size 1."""
    dims = spanning(dims, shape)
    data = data.reshape(rows.count, *(size for dim, size in enumerate(shape) if dim not in dims))
    if rows.count == rows.mask.size:
        return Dense(data.reshape((*rows.mask.shape, *data.shape[1:])).movedim(tuple(range(len(dims))), dims))
    if not rows.count:
        zeros = data.sum(dtype=data.dtype).expand(tuple(shape))  # still tracked, if the data is
        return partly_known(zeros, data.new_ones((), dtype=torch.bool))
    return Packed(data, rows, dims, torch.Size(shape))


def spanning(dims: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(dim for dim in dims if shape[dim] != 1)


def partly_known(data: torch.Tensor, unknown: torch.Tensor | None, compress: bool = False) -> Dense:
    """`compress` looks for dims along which the mask repeats, which makes later ops on it cheap."""
    if unknown is None or not data.numel():
        return Dense(data)
    unknown = unexpanded(unknown[(None,) * (data.dim() - unknown.dim())])
    if compress:
        for dim in sorted(spanning(range(unknown.dim()), unknown.shape), reverse=True):
            first = unknown.narrow(dim, 0, 1)
            if torch.equal(unknown, first.expand_as(unknown)):
                unknown = first.contiguous()
    return Dense(data, unknown if unknown.any() else None)


def unexpanded(x: torch.Tensor) -> torch.Tensor:
    """With size 1 along each dim that only repeats its memory."""
    for dim, stride in enumerate(x.stride()):
        if not stride and x.size(dim) > 1:
            x = x.narrow(dim, 0, 1)
    return x


def unpacked(x: Packed, fill: torch.Tensor | None = None) -> torch.Tensor:
    """With zeros at the unknown rows, or the one row `fill`."""
    sizes, rest = x.rows.mask.shape, x.data.shape[1:]
    whole = x.data.new_zeros(math.prod(sizes), *rest) if fill is None else fill.expand(math.prod(sizes), *rest).clone()
    whole.index_copy_(0, x.rows.places(sizes, x.data.device), x.data)
    return whole.view(*sizes, *rest).movedim(tuple(range(len(sizes))), x.dims)


def as_dense(x: Any) -> Any:
    """A `Packed` as a `Dense`, and anything else as it is."""
    if not isinstance(x, Packed):
        return x
    dense = Dense(unpacked(x), x.unknown)
    dense.tokens = x.tokens
    return dense


def data_of(x: Any) -> Any:
    return x.data if isinstance(x, Value) else x


def unknown_of(x: Any) -> torch.Tensor | None:
    return x.unknown if isinstance(x, Packed | Dense) else None


def either(*masks: torch.Tensor | None) -> torch.Tensor | None:
    given = {id(mask): mask for mask in masks if mask is not None}
    return functools.reduce(torch.logical_or, given.values()) if given else None


def harmless(x: Any, fill: float = _HARMLESS) -> Any:
    """The dense data, with nothing at the unknown cells that could make a NaN, and no gradient to them."""
    x = as_dense(x)
    if unknown_of(x) is None:
        return data_of(x)
    return x.data.masked_fill(x.unknown, fill if x.dtype.is_floating_point else 0)


def known_rows(x: Any, dims: Sequence[int]) -> Rows:
    """The positions along `dims` at which all of `x` is known."""
    dims = spanning(dims, x.shape)
    if isinstance(x, Packed) and x.dims == dims:
        return x.rows
    sizes, unknown = [x.shape[dim] for dim in dims], unknown_of(x)
    if unknown is None:
        return Rows.of(np.ones(sizes, dtype=bool))
    unknown = unknown.movedim(dims, tuple(range(len(dims))))
    unknown = unknown.reshape(*unknown.shape[: len(dims)], -1).any(-1)
    return Rows.of(np.broadcast_to(~unknown.numpy(force=True), sizes))


def at_rows(x: Any, rows: Rows, dims: tuple[int, ...], rank: int) -> torch.Tensor | None:
    """`(rows or 1, *the other dims)` of an operand that broadcasts to `rank` dims; None if any of that is unknown."""
    if isinstance(x, Packed):
        extra = rank - len(x.shape)
        if tuple(dim + extra for dim in x.dims) == dims and x.rows.mask.shape == rows.mask.shape:
            data = x.data[(slice(None), *[None] * extra)] if extra else x.data
            if x.rows is rows:
                return data
            numbers = x.rows.numbers[rows.mask]
            return None if (numbers < 0).any() else data.index_select(0, on_device(numbers, data.device))
    unknown = unknown_of(x)
    if unknown is not None and _gathered(unknown, rows, dims, rank).any():
        return None
    return _gathered(data_of(as_dense(x)), rows, dims, rank)


def _gathered(x: torch.Tensor, rows: Rows, dims: tuple[int, ...], rank: int) -> torch.Tensor:
    count = len(dims)
    if x.dim() <= rank - 1 - max(dims):  # such as a bias
        return x.reshape((1,) * (1 + rank - count - x.dim()) + x.shape)
    x = x.view((1,) * (rank - x.dim()) + x.shape).movedim(dims, tuple(range(count)))
    for dim, size in enumerate(rows.mask.shape):
        if x.size(dim) not in (1, size):
            raise RuntimeError(f"the size {x.size(dim)} does not broadcast to {size}.")
        if not x.stride(dim) and not x.requires_grad:
            x = x.narrow(dim, 0, 1)
    sizes = tuple(x.shape[:count])
    flat = x.reshape(math.prod(sizes), *x.shape[count:])
    return flat if len(flat) == 1 else flat.index_select(0, rows.places(sizes, x.device))


def aligned(operands: Sequence[Any], whole: Sequence[int] = ()) -> tuple[Packed, list[Any]] | None:
    """The operands at the rows that all of them know, and a packed value that has those rows.

    None if no operand is packed, if they are packed along different dims, or if that is along one of `whole`.
    """
    packed = [x for x in operands if isinstance(x, Packed)]
    if not packed:
        return None
    like = max(packed, key=Packed.dim)
    rank = max(len(x.shape) for x in operands if isinstance(x, Value | torch.Tensor))
    rows, dims = like.rows, tuple(dim + rank - like.dim() for dim in like.dims)
    if any(dim % rank in dims for dim in whole):
        return None
    for x in packed:
        if x.rows is not rows and (x.dims, x.rows.mask.shape) == (like.dims, rows.mask.shape):
            rows = Rows.of(rows.mask & x.rows.mask)
    if not rows.count:
        return None
    found = []
    for x in operands:
        if not isinstance(x, Value | torch.Tensor) or (not x.shape and unknown_of(x) is None):
            found.append(data_of(x))
        elif (data := at_rows(x, rows, dims, rank)) is not None:
            found.append(data)
        else:
            return None
    if rows is not like.rows or rank != like.dim():
        like = on_rows(at_rows(like, rows, dims, rank), rows, dims)  # type: ignore[arg-type]
    return like, found
