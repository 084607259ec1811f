"""A dense tensor that was made from a ragged size. It stands for one tensor for each item, and has no batch dim."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from ..kernels.offsets import Integers
from ..torch_private import (
    as_plain_tensors,
    memory_users,
    methods_never_compiled,
    never_compiled,
    swap_contents,
    with_no_memory,
)
from .compiler import WatchesForTheCompiler
from .construct import pack
from .dispatch import Op, mixes_items, name_of
from .numbers import disagreement, for_the_program
from .rearrange import cut_to
from .sizes import Length, Origin
from .tensor import stored
from .watch import state


@methods_never_compiled
class StandIn(torch.Tensor):
    _lengths: dict[int, Integers]  # of the dims in which the items differ
    _origin: Origin
    _count: int
    _is_borrowed: bool  # its memory is another tensor's, which every item would write to
    _enter: ClassVar[Callable[..., Any]]

    @classmethod
    @never_compiled
    def __torch_function__(cls, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return StandIn._enter(op, args, kwargs or {})

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        with as_plain_tensors():
            sizes: list[Any] = list(torch.Tensor.size(self))
        for dim, each in self._lengths.items():
            sizes[dim] = Length(sizes[dim], each, self._origin)
        return torch.Size(sizes if state.is_inside else map(for_the_program, sizes))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        with as_plain_tensors():
            return torch.Tensor.dim(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a {self.dtype} tensor of shape {tuple(self.shape)} for each of {self._count} ragged items>"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise disagreement("a tensor that was made from a ragged size differs between the items, and is saved")


class Prefix(StandIn):
    """Each item's tensor is the leading part of the longest, as with `arange(T)`. It is that one copy, marked."""

    __torch_dispatch__: Any = WatchesForTheCompiler()


class Separate(StandIn):
    """It has no memory, and holds each item's tensor."""

    _parts: Sequence[torch.Tensor]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise disagreement(f"a tensor that was made from a ragged size differs between the items, and {op} reads it")


def prefix(longest: torch.Tensor, lengths: dict[int, Integers], origin: Origin, is_borrowed: bool) -> torch.Tensor:
    """Marks a result that nobody else holds."""
    made: Any = longest
    made.__class__ = Prefix
    made._lengths, made._origin, made._is_borrowed = lengths, origin, is_borrowed
    made._count = len(next(iter(lengths.values())))
    return made


def separate(op: Op, parts: Sequence[torch.Tensor], origin: Origin, is_borrowed: bool) -> torch.Tensor:
    if len({(part.dim(), part.dtype) for part in parts}) > 1:
        raise disagreement(f"{name_of(op)} gives the items tensors of different ranks or dtypes")
    sizes = np.array([part.shape for part in parts], dtype=np.int64).T
    made = with_no_memory(Separate, torch.Size(sizes.max(axis=1).tolist()), parts[0])
    made._lengths = {dim: each.copy() for dim, each in enumerate(sizes) if (each != each[0]).any()}
    made._parts, made._origin, made._count, made._is_borrowed = parts, origin, len(parts), is_borrowed
    return made


def parts_of(x: StandIn) -> Sequence[torch.Tensor]:
    if isinstance(x, Separate):
        return x._parts
    parts = [stored(x)] * x._count
    for dim, each in x._lengths.items():
        parts = [part.narrow(dim, 0, length) for part, length in zip(parts, each.tolist(), strict=True)]
    return parts


def take_apart(x: Prefix) -> None:
    """Gives each item memory of its own, so that they can differ. That can't be done once `x` has views."""
    with as_plain_tensors():
        is_alone = not x._is_borrowed and memory_users(x) == 1 and not (x.is_leaf and x.requires_grad)
    if is_alone:
        with torch.enable_grad():
            swap_contents(x, separate(torch.clone, [part.clone() for part in parts_of(x)], x._origin, False))


def as_batch(op: Op, x: StandIn, batch_dim: int, count: int) -> torch.Tensor:
    """The items' tensors as a batch, which is dense if their shapes agree.

    A negative `batch_dim` may lie before the first dim. Where `x` has `count` rows there, each item takes its own.
    `count` may be a multiple of the number of items, as when each head has become an item.
    """
    added = max(-batch_dim - x.dim(), 0)
    shape = (*[1] * added, *x.shape)
    batch_dim, (repeats, rest) = batch_dim % len(shape), divmod(count, x._count)
    if rest or isinstance(shape[batch_dim], Length) or shape[batch_dim] not in (1, count):
        raise mixes_items(
            op, f"got a tensor of shape {shape}, made from the sizes of {x._count} items, that does not fit a batch of "
            f"{count} in dim {batch_dim}",
        )  # fmt: skip
    lengths = {dim + added: each.repeat(repeats) for dim, each in x._lengths.items()}
    if isinstance(x, Prefix):
        return cut_to(name_of(op).strip("_"), stored(x)[(None,) * added], lengths, batch_dim)
    parts = [part[(None,) * added] for part in parts_of(x) for _ in range(repeats)]
    items = [part.select(batch_dim, item % shape[batch_dim]) for item, part in enumerate(parts)]
    ragged = [dim - (dim > batch_dim) for dim in lengths]
    return (pack(items, ragged) if ragged else torch.stack(items)).movedim(0, batch_dim)
