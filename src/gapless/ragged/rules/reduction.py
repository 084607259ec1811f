"""Reductions over any dims. Those that take in the batch dim count the real elements only."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ...kernels.devices import on_device
from ..dispatch import Op, mixes_items, name_of, rule
from ..form import BATCH, STATIC, Form
from ..segments import Segments
from ..sizes import varies
from ..tensor import RaggedTensor, marked, stored
from ..trees import mapped
from .pointwise import pointwise


def reduce(
    op: Op, x: RaggedTensor, dim: Any, keepdim: bool, along: Callable[[Segments], Any] | None, *args: Any, **kwargs: Any
) -> Any:
    """Runs `op` on the values where that is the answer, and else `along` on each segment's rows."""
    form, dims = x._form, x._form.several(dim)
    kinds = [form.dims[d] for d in dims]
    static = [form.stored_dim(d) for d in dims if form.dims[d] == STATIC]
    if BATCH not in kinds and len(static) < len(dims):
        if along is None:
            return NotImplemented
        segments = Segments(x, dims)
        return mapped(lambda rows: segments.reduced(rows, keepdim), along(segments))
    whole = BATCH in kinds
    if whole and len(dims) - len(static) <= form.layout.axes:
        raise mixes_items(op, "over the batch dim but not every ragged dim would read padding, which does not exist")
    over = [0] * whole + static
    result = op(stored(x), *args, dim=over[0] if len(over) == 1 else over, keepdim=keepdim and not whole, **kwargs)
    if whole:
        return mapped(lambda part: _with_ones(part, dims) if keepdim else part, result)
    kept = form if keepdim else Form(form.layout, tuple(k for d, k in enumerate(form.dims) if d not in dims))
    return marked(result, kept)


def _with_ones(x: torch.Tensor, dims: list[int]) -> torch.Tensor:
    for dim in dims:
        x = x.unsqueeze(dim)
    return x


@rule("sum mean prod nansum")
def accumulate(op: Op, x: RaggedTensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    how = name_of(op)
    if dim is None and not keepdim:
        return op(stored(x), dtype=dtype)

    def along(segments: Segments) -> torch.Tensor:
        values = segments.values
        exact = how != "mean" and not (values.is_floating_point() or values.is_complex())
        values = values.to(dtype or (torch.int64 if exact else values.dtype))
        if how == "nansum":
            return segments.reduce(values.masked_fill(values.isnan(), 0), "sum")
        return segments.reduce(values, how)

    return reduce(op, x, dim, keepdim, along, dtype=dtype)


@rule("nanmean")
def nanmean(op: Op, x: RaggedTensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> torch.Tensor:
    return x.nansum(dim, keepdim, dtype=dtype) / (~x.isnan()).sum(dim, keepdim)


@rule("count_nonzero")
def count_nonzero(op: Op, x: RaggedTensor, dim: Any = None) -> torch.Tensor:
    return (x != 0).sum(dim)


@rule("any all")
def truth(op: Op, x: RaggedTensor, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is not None and not isinstance(dim, int) and not len(dim):
        return (x != 0).to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)

    def along(segments: Segments) -> torch.Tensor:
        true = segments.reduce((segments.values != 0).long(), "sum")
        result = true > 0 if name_of(op) == "any" else true == segments.counts()
        return result.to(x.dtype) if x.dtype == torch.uint8 else result

    return reduce(op, x, dim, keepdim, along)


def _extreme(op: Op, segments: Segments) -> torch.Tensor:
    segments.require_rows(op)
    return segments.reduce(segments.values, name_of(op)[-3:])


def _first_extreme(op: Op, segments: Segments) -> tuple[torch.Tensor, torch.Tensor]:
    """The first extreme of each segment, which alone gets the gradient, and its position."""
    values, positions = segments.values, segments.owners()[1]
    with torch.no_grad():
        found = (values == segments.spread(_extreme(op, segments))) | values.isnan()
        index = segments.reduce(torch.where(found, positions[:, None], len(values)), "min")
    return values.gather(0, index + on_device(segments.offsets.numpy()[:-1, None], index.device)), index


@rule("amax amin")
def extreme(op: Op, x: RaggedTensor, dim: Any = None, keepdim: bool = False) -> Any:
    return reduce(op, x, dim, keepdim, lambda segments: _extreme(op, segments))


@rule("aminmax")
def both_extremes(op: Op, x: RaggedTensor, *, dim: Any = None, keepdim: bool = False) -> Any:
    dims = () if dim is None else dim
    return torch.return_types.aminmax((x.amin(dims, keepdim), x.amax(dims, keepdim)))


@rule("max min")
def extreme_with_index(op: Op, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if "other" in kwargs or (args and isinstance(args[0], torch.Tensor)):
        return pointwise(op, x, *args, **kwargs)
    pair = getattr(torch.return_types, name_of(op))
    return _with_index(op, x, lambda segments: pair(_first_extreme(op, segments)), *args, **kwargs)


@rule("median nanmedian")
def median(op: Op, x: RaggedTensor, *args: Any, **kwargs: Any) -> Any:
    return _with_index(op, x, None, *args, **kwargs)


def _with_index(op: Op, x: Any, along: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    return op(stored(x)) if dim is None else reduce(op, x, dim, keepdim, along)


@rule("argmax argmin")
def index_of_extreme(op: Op, x: RaggedTensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        raise mixes_items(op, "with no dim would count positions in the padded batch")
    return reduce(op, x, dim, keepdim, lambda segments: _first_extreme(op, segments)[1])


@rule("var std var_mean std_mean")
def spread(
    op: Op,
    x: RaggedTensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    if varies(correction):
        return NotImplemented
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    lost, name = (unbiased is not False) if correction is None else correction, name_of(op)

    def along(segments: Segments) -> Any:
        values = (
            segments.values.to(torch.promote_types(x.dtype, torch.float32))
            if x.is_floating_point()
            else segments.values
        )
        mean = segments.reduce(values, "mean")
        squares = segments.reduce((values - segments.spread(mean)).abs().square(), "sum")
        result = squares / (segments.counts().to(squares.dtype) - float(lost)).clamp(min=0)
        result = (_root(result, 2) if name.startswith("std") else result).to(x.dtype.to_real())
        return (result, mean.to(x.dtype)) if name.endswith("mean") else result

    return reduce(op, x, dim, keepdim, along, correction=lost * 1)


def _root(x: torch.Tensor, degree: float) -> torch.Tensor:
    """`x ** (1 / degree)` with a gradient of 0 at 0, as torch's norms and deviations have."""
    zero = x == 0
    return x.masked_fill(zero, 1).pow(1 / degree).masked_fill(zero, 0 if degree > 0 else math.inf)


def log_sum_exp(segments: Segments, values: torch.Tensor) -> torch.Tensor:
    peak = segments.reduce(values.detach().real, "max")
    peak = peak.masked_fill(peak.isinf(), 0)
    return segments.reduce((values - segments.spread(peak)).exp(), "sum").log() + peak


@rule("logsumexp")
def logsumexp(op: Op, x: RaggedTensor, dim: Any, keepdim: bool = False) -> Any:
    def along(segments: Segments) -> torch.Tensor:
        values = segments.values.to(torch.promote_types(x.dtype, torch.float32))
        return log_sum_exp(segments, values).to(torch.result_type(segments.values, 1.0))

    return reduce(op, x, dim, keepdim, along)


@rule(torch.linalg.vector_norm)
def vector_norm(
    op: Op, x: RaggedTensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if varies(ord):
        return NotImplemented

    def along(segments: Segments) -> torch.Tensor:
        sizes = segments.values.to(dtype or x.dtype).abs()
        if not sizes.is_floating_point():
            raise RuntimeError(f"a norm needs a floating dtype, not {x.dtype}. Convert with .float().")
        if math.isinf(ord):
            segments.require_rows(op)
            return segments.reduce(sizes, "max" if ord > 0 else "min")
        if ord == 0:
            return segments.reduce(sizes.sign(), "sum")
        return _root(segments.reduce(sizes.to(torch.promote_types(sizes.dtype, torch.float32)) ** ord, "sum"), ord).to(
            sizes.dtype
        )

    return reduce(op, x, dim, keepdim, along, ord, dtype=dtype)


@rule("norm")
def norm(op: Op, x: RaggedTensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if p == "nuc":
        return NotImplemented
    return torch.linalg.vector_norm(x, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@rule(torch.linalg.norm)
def linalg_norm(
    op: Op, x: RaggedTensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if ord not in (None, "fro") and len(x._form.several(dim)) != 1:
        return NotImplemented
    return norm(op, x, ord, dim, keepdim, dtype)


@rule(F.normalize)
def normalize(op: Op, x: RaggedTensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> torch.Tensor:
    return x / torch.linalg.vector_norm(x, p, dim, keepdim=True).clamp_min(eps)


@rule("cosine_similarity")
def cosine_similarity(op: Op, x1: torch.Tensor, x2: torch.Tensor, dim: int = 1, eps: float = 1e-8) -> torch.Tensor:
    x1, x2 = torch.broadcast_tensors(x1, x2)
    return (F.normalize(x1, dim=dim, eps=eps) * F.normalize(x2, dim=dim, eps=eps)).sum(dim)


@rule("pairwise_distance")
def pairwise_distance(
    op: Op, x1: torch.Tensor, x2: torch.Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> RaggedTensor:
    return torch.linalg.vector_norm(x1 - x2 + eps, p, -1, keepdim) if x1.is_floating_point() else NotImplemented
