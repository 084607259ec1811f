"""`gather` and `scatter`, in terms of indexing."""

from typing import Any

import torch

from ..dispatch import Op, mixes_items, name_of, rule
from ..form import STATIC
from ..rearrange import cut_to
from ..sizes import Length, as_dim
from ..tensor import RaggedTensor, mark, stored
from .index import numbered
from .shape import positions


def _along(op: Op, x: torch.Tensor, dim: int, index: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """What `gather` reads: `index` along `dim`, and each element's own position along the others."""
    if index.dim() != x.dim():
        raise ValueError(f"{name_of(op)} needs an index of {x.dim()} dims, not {index.dim()}.")
    dim = range(x.dim())[as_dim(dim)]
    if isinstance(x, RaggedTensor) and dim == x._form.batch_dim:
        raise mixes_items(op, "along the batch dim would mix the items")
    if index.numel() and index.min() < 0:
        raise IndexError(f"{name_of(op)} got the negative index {int(index.min())}.")
    return tuple(index if d == dim else positions(index, d) for d in range(x.dim()))


def _fitted(index: torch.Tensor, x: torch.Tensor, dim: int) -> torch.Tensor:
    """A dense index that spans a ragged dim of `x` other than `dim`, cut to each item's length."""
    if not isinstance(x, RaggedTensor) or isinstance(index, RaggedTensor) or index.dim() != x.dim():
        return index
    sizes = {d: size for d, size in enumerate(x.shape) if isinstance(size, Length) and d != x._form.dim(dim)}
    spanned = {d: size.each for d, size in sizes.items() if index.size(d) >= size}
    return cut_to("index", index, spanned, x._form.batch_dim) if spanned else index


def _on_values(x: torch.Tensor, dim: int, *others: Any) -> bool:
    """Whether the op can run on the packed values: along a static dim, with all tensors in one form."""
    alike = all(
        getattr(other, "_form", None) == getattr(x, "_form", ()) for other in others if isinstance(other, torch.Tensor)
    )
    return alike and isinstance(x, RaggedTensor) and x._form.dims[x._form.dim(dim)] == STATIC


@rule("gather")
def gather(op: Op, x: Any, dim: int, index: torch.Tensor, *, sparse_grad: bool = False) -> torch.Tensor:
    index = _fitted(index, x, dim)
    if _on_values(x, dim, index):
        return mark(stored(x).gather(x._form.stored_dim(x._form.dim(dim)), stored(index)), x._form)
    return x[_along(op, x, dim, index)]


@rule("take_along_dim")
def take_along_dim(op: Op, x: torch.Tensor, indices: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    if dim is None:
        raise mixes_items(op, "with no dim would count positions in the padded batch")
    dim = range(x.dim())[as_dim(dim)]
    slab = x.detach().sum(dim, keepdim=True)  # the shape of `x` without that dim's lengths
    return x[tuple(indices if d == dim else positions(slab, d) for d in range(x.dim()))]


@rule("scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_")
def scatter(op: Op, x: torch.Tensor, dim: int, index: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Runs the op on the flattened values, at the places that `gather` would read."""
    source, *rest = args or (kwargs.pop("src") if "src" in kwargs else kwargs.pop("value"),)
    index = _fitted(index, x, dim)
    numbers = numbered(x) if isinstance(x, RaggedTensor) else torch.arange(x.numel(), device=x.device).view(x.shape)
    places = numbers[_along(op, x, dim, index)]
    if isinstance(source, Length):
        source = stored(torch.full_like(places, source, dtype=x.dtype)).flatten()
    elif isinstance(source, torch.Tensor) and source.dim():
        source = stored(source[tuple(positions(index, d) for d in range(index.dim()))]).flatten()
    elif isinstance(source, torch.Tensor):
        source = source.expand(places.numel())
    values = stored(x)
    result = getattr(values.flatten(), name_of(op).rstrip("_"))(
        0, stored(places).flatten(), source, *rest, **kwargs
    ).view(values.shape)
    result = mark(result, x._form) if isinstance(x, RaggedTensor) else result
    return x.copy_(result) if name_of(op).endswith("_") else result
