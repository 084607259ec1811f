"""Ops that read all the cells along some dims: reductions, norms, scans, sorts and losses."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...ragged.dispatch import Op, name_of
from ...ragged.trees import mapped
from ..rows import Rows
from ..table import ON_KNOWN, REDUCTIONS, rule
from ..values import (
    Dense,
    Packed,
    as_dense,
    at_rows,
    data_of,
    either,
    harmless,
    is_tracked,
    known_rows,
    on_rows,
    partly_known,
    spanning,
    unknown_of,
    unpacked,
)
from .pointwise import is_absorbing, pointwise

# Where `dim` is among the arguments that follow the tensor, and its default. Other ops have it first, with none.
_DIM_ARGUMENT = {
    "topk": (1, -1),
    "sort": (0, -1),
    "argsort": (0, -1),
    "glu": (0, -1),
    "normalize": (1, 1),
    "norm": (1, None),
    "linalg_norm": (1, None),
    "linalg_vector_norm": (1, None),
}


def _dim_of(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Callable[..., Any]]:
    """The op's `dim`, and the op as a function of a tensor and another `dim`."""
    at, default = _DIM_ARGUMENT.get(name_of(op), (0, None))
    if len(args) > at:
        return args[at], lambda data, dim: op(data, *args[:at], dim, *args[at + 1 :], **kwargs)
    return kwargs.get("dim", default), lambda data, dim: op(data, *args, **kwargs | {"dim": dim})


def _safe_data(x: Any) -> torch.Tensor:
    return harmless(x) if torch.is_grad_enabled() and is_tracked(x) else as_dense(x).data


@rule(
    "sum mean prod amax amin argmax argmin any all logsumexp var std var_mean std_mean norm nansum count_nonzero",
    torch.linalg.vector_norm,
    torch.linalg.norm,
    among=[REDUCTIONS],
)
@rule("sort argsort topk glu normalize")
def along(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    """A result is unknown if any cell along the dims is."""
    dim, run = _dim_of(op, args, kwargs)
    given = dim if isinstance(dim, list | tuple) else [dim]
    if unknown_of(x) is None or not given or any(type(each) is not int for each in given):
        return NotImplemented
    dims = sorted(range(x.dim())[each] for each in given)
    if isinstance(x, Packed) and all(map(x.data_dim, dims)):
        result = run(x.data, x.data_dim(dim) if type(dim) is int else tuple(map(x.data_dim, dim)))
        fewer = tuple(covered - sum(each < covered for each in dims) for covered in x.dims)
        return mapped(lambda part: x.with_data(part, x.dims if part.dim() == x.data.dim() else fewer), result)
    unknown = x.unknown.any(dims, keepdim=True)
    return mapped(
        lambda part: partly_known(part, unknown if part.dim() == x.dim() else unknown.squeeze(dims)),
        run(_safe_data(x), dim),
    )


@rule("softmax log_softmax", among=[ON_KNOWN])
def softmax(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Where a mask hides a whole row, the weights are even, but they send a gradient to the scores that it hid."""
    dim, _ = _dim_of(op, args, kwargs)
    if isinstance(x, Dense) and x.tokens and type(dim) is int and torch.is_grad_enabled() and is_tracked(x):
        is_hidden = is_absorbing(x.data.detach().amax(dim, keepdim=True))
        x = partly_known(x.data, either(x.unknown, is_hidden), compress=True)
    return along(op, x, *args, **kwargs)


@rule("max min", among=[REDUCTIONS])
def extreme(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    if "other" in kwargs or (args and not isinstance(args[0], int)):
        return pointwise(op, x, *args, **kwargs)
    return along(op, x, *args, **kwargs)


@rule("cumsum cumprod logcumsumexp cummax cummin")
def scan(op: Op, x: Any, dim: int, **kwargs: Any) -> Any:
    """A result is unknown from the first unknown cell on."""
    if isinstance(x, Packed) and x.data_dim(dim):
        return mapped(x.with_data, op(x.data, x.data_dim(dim), **kwargs))
    unknown = x.unknown.cumsum(dim) > 0
    return mapped(lambda part: Dense(part, unknown), op(_safe_data(x), dim, **kwargs))


@rule("layer_norm rms_norm")
def normalise(op: Op, x: Any, normalized_shape: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    if unknown_of(x) is None or any(unknown_of(other) is not None for other in (*args, *kwargs.values())):
        return NotImplemented
    count, args = len(normalized_shape), (normalized_shape, *map(data_of, args))
    kwargs = {name: data_of(other) for name, other in kwargs.items()}
    if isinstance(x, Packed) and x.has_whole_tail(count):
        return x.with_data(op(x.data, *args, **kwargs))
    return Dense(op(_safe_data(x), *args, **kwargs), x.unknown.any(tuple(range(-count, 0)), keepdim=True))


@rule(torch.view_as_complex, torch.view_as_real)
def complex_pairs(op: Op, x: Any) -> Any:
    """These are views in torch. Nothing tracks them as such here, so they are allowed only inside a call."""
    if isinstance(x, Packed) and x.tokens and x.has_whole_tail(op is torch.view_as_complex):
        return x.with_data(op(x.data.contiguous()))
    return NotImplemented


@rule(F.cross_entropy, F.nll_loss)
def classification_loss(op: Op, scores: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """Unknown scores don't matter where the label is ignored."""
    is_usual = not args and kwargs.get("size_average") is None and kwargs.get("reduce") is None
    if not is_usual or unknown_of(target) is not None or unknown_of(kwargs.get("weight")) is not None:
        return NotImplemented
    target, kwargs = data_of(target), mapped(data_of, kwargs)
    if scores.dim() < 2 or target.is_floating_point() or target.shape != (scores.shape[0], *scores.shape[2:]):
        return NotImplemented
    dims = spanning((0, *range(2, scores.dim())), scores.shape)
    rows = known_rows(scores, dims)
    counted = (target != kwargs.get("ignore_index", -100)).numpy(force=True).reshape(rows.mask.shape)
    if not dims or not rows.count or (counted & ~rows.mask).any():
        return NotImplemented
    data: Any = at_rows(scores, rows, dims, scores.dim())
    labels = target.reshape(-1).index_select(0, rows.places(rows.mask.shape, target.device))
    loss = op(data.reshape(len(data), -1).expand(rows.count, -1), labels, **kwargs)
    if kwargs.get("reduction") != "none":
        return loss
    return unpacked(on_rows(loss, Rows.of(rows.mask.ravel()), (0,))).view(target.shape)
