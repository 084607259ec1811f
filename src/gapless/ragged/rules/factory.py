"""`x.new_zeros(size)` and its kin: ragged if the size has the batch and a ragged length, else dense."""

from collections.abc import Sequence
from typing import Any

import torch

from ..dispatch import Op, rule
from ..form import BATCH, STATIC, Form
from ..layout import Layout
from ..sizes import BatchSize, Length, as_int, sizes_from
from ..tensor import RaggedTensor, mark, stored
from ..trees import mapped


@rule("new_zeros new_ones new_empty")
def new(op: Op, x: RaggedTensor, *size: Any, **kwargs: Any) -> torch.Tensor:
    return new_full(op, x, sizes_from(size or (kwargs.pop("size"),)), **kwargs)


@rule("new_full")
def new_full(op: Op, x: RaggedTensor, size: Sequence[int], *args: Any, **kwargs: Any) -> torch.Tensor:
    ragged = {dim: n.each for dim, n in enumerate(size) if isinstance(n, Length)}
    batch = [dim for dim, n in enumerate(size) if isinstance(n, BatchSize)]
    if (
        not ragged
        or len(batch) != 1
        or any(len(each) != size[batch[0]] or (each < 0).any() for each in ragged.values())
    ):
        return from_data(op, x, size, *args, **kwargs)
    dims = tuple(
        BATCH if dim in batch else list(ragged).index(dim) if dim in ragged else STATIC for dim in range(len(size))
    )
    layout, static = (Layout.of(*ragged.values()), [n for n, kind in zip(size, dims, strict=True) if kind == STATIC])
    return mark(from_data(op, x, (layout.total, *static), *args, **kwargs), Form(layout, dims))


@rule("new_tensor new")
def from_data(op: Op, x: RaggedTensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return op(stored(x), *mapped(as_int, args), **mapped(as_int, kwargs))
