"""Linear layers, which run on the known rows alone, and other sums of products, in which a zero hides an unknown."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ...kernels.linear import linear as fast_linear
from ...kernels.operator import PER_TOKEN
from ...ragged.dispatch import Op
from ..rows import Rows
from ..table import ON_KNOWN, apply, rule
from ..values import (
    Dense,
    Packed,
    Value,
    aligned,
    as_dense,
    at_rows,
    data_of,
    either,
    harmless,
    known_rows,
    on_rows,
    partly_known,
    spanning,
    unknown_of,
    unpacked,
)
from .logits import Logits
from .pointwise import is_absorbing, may_decide


def on_each_token(function: Callable[[torch.Tensor], torch.Tensor], x: Any) -> Any:
    """Runs a function of the last dim on as few rows as it can. A dense value is packed again here."""
    if isinstance(x, Packed) and x.has_whole_tail(1):
        return x.with_data(function(x.data))
    if not isinstance(x, Value):
        return function(x)
    x = as_dense(x)
    rows, dims = _rows_to_compute(x)
    if rows.count == rows.mask.size:
        return function(x.data)
    if not rows.count:
        return NotImplemented
    data: Any = at_rows(x.data, rows, dims, x.dim())
    result = on_rows(function(data.expand(rows.count, *data.shape[1:])), rows, dims)
    if x.is_known:  # zeroed padding stays known, for the convolution or scan that it was zeroed for
        padding: Any = at_rows(x.data.detach(), Rows.of(~rows.mask), dims, x.dim())
        if not padding.any():
            return unpacked(result, function(padding[:1]))
    return result


def _rows_to_compute(x: Dense) -> tuple[Rows, tuple[int, ...]]:
    """The call's tokens, if `x` has a row for each. Padding that happens to be known is then dropped."""
    leading = spanning(range(x.dim() - 1), x.shape)
    masks = list(x.tokens.masks_for(tuple(x.shape[:-1]))) if x.tokens else []
    if masks:
        known = known_rows(x, leading).mask.reshape(x.shape[:-1])
        masks = [mask for mask in masks if (known | ~mask).all()]
    if masks:
        return Rows.of(max(masks, key=lambda mask: mask.sum())), leading
    dims = () if x.unknown is None else spanning(leading, x.unknown.shape)
    return known_rows(x, dims), dims


@rule(F.linear, *PER_TOKEN, among=[ON_KNOWN])
def linear(op: Op, x: Any, *args: Any, **kwargs: Any) -> Any:
    if any(unknown_of(other) is not None for other in (*args, *kwargs.values())):
        return NotImplemented
    args, kwargs = tuple(map(data_of, args)), {name: data_of(other) for name, other in kwargs.items()}
    if op is F.linear and isinstance(x, Value) and x.tokens and args and args[0] is x.tokens.vocabulary and not kwargs:
        hidden = on_each_token(lambda data: data, x)
        if hidden is not NotImplemented and (logits := Logits.of(hidden, *args)):
            return logits
    function = fast_linear if op is F.linear else op
    return on_each_token(lambda data: function(data, *args, **kwargs), x)


@rule("addmm", among=[ON_KNOWN])
def addmm(op: Op, bias: Any, x: Any, weight: Any, **kwargs: Any) -> Any:
    if isinstance(bias, Value) or isinstance(weight, Value) or bias.dim() > 1:
        return NotImplemented
    return on_each_token(lambda data: op(bias, data, weight, **kwargs), x)


def each_row(function: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
    """Calls a function of matrices that treats each of their rows alone."""
    return function(*tensors)


@rule(each_row, among=[ON_KNOWN])
def rows_alone(op: Op, function: Callable[..., torch.Tensor], *operands: Any) -> Any:
    if not isinstance(operands[0], Packed):
        operands = (on_each_token(lambda data: data, operands[0]), *operands[1:])
    found = aligned(operands, whole=[1])
    if not found:
        return NotImplemented
    like, given = found
    return like.with_data(function(*(x.expand(like.rows.count, -1) for x in given)))


def matmul(a: Any, b: Any) -> Any:
    has_whole_rows = (unknown := unknown_of(a)) is None or unknown.size(-1) == 1
    if b.dim() == 2 and unknown_of(b) is None and a.dim() > 1 and has_whole_rows:
        return on_each_token(lambda data: data @ data_of(b), a)
    if unknown_of(a) is None and unknown_of(b) is None:
        return NotImplemented
    if a.dim() == 1 or b.dim() == 1:
        x, dim = (b, -1) if b.dim() == 1 else (a, -2)
        column = apply(torch.unsqueeze, (x, dim), {})
        result = matmul(a, column) if b.dim() == 1 else matmul(column, b)
        return result if result is NotImplemented else apply(torch.squeeze, (result, dim), {})
    if found := aligned([a, b], whole=[-2, -1]):
        like, (left, right) = found
        return like.with_data(left @ right)
    a, b = as_dense(a), as_dense(b)
    from_left, from_right = _spread(a, b, -1), _spread(b, a, -2)
    return partly_known(harmless(a, 0) @ harmless(b, 0), either(from_left, from_right), compress=True)


def _spread(x: Any, other: Any, summed: int) -> torch.Tensor | None:
    """The cells of a matrix product that the unknown cells of `x` reach. `summed` is the dim of `x` that is summed."""
    unknown = unknown_of(x)
    if unknown is None or unknown.size(summed) == 1:
        return unknown
    with torch.autocast(unknown.device.type, enabled=False):
        if summed == -1:
            return unknown.float() @ _may_be_nonzero(other) > 0
        return _may_be_nonzero(other) @ unknown.float() > 0


def _may_be_nonzero(x: Any) -> torch.Tensor:
    """As zeros and ones."""
    data = data_of(x)
    if not may_decide(x):
        return torch.ones_like(data, dtype=torch.float32)
    return either(data != 0, unknown_of(x)).float()  # type: ignore[union-attr]


@rule("baddbmm")
def baddbmm(op: Op, x: Any, batch1: Any, batch2: Any, *, beta: float = 1, alpha: float = 1) -> Value:
    a, b = as_dense(batch1), as_dense(batch2)
    unknown = either(_spread(a, b, -1), _spread(b, a, -2), unknown_of(x) if beta else None)
    if unknown is not None and beta == 1 and unknown_of(x) is None:
        unknown = unknown & ~is_absorbing(data_of(x))
    return partly_known(op(harmless(x), harmless(a, 0), harmless(b, 0), beta=beta, alpha=alpha), unknown, compress=True)


@rule(torch.einsum)
def einsum(op: Op, equation: Any, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not isinstance(equation, str):
        return NotImplemented
    operands = tuple(map(as_dense, operands))
    terms, arrow, result = equation.replace(" ", "").partition("->")
    reached = []
    for n, (x, term) in enumerate(zip(operands, terms.split(","), strict=True)):
        if unknown_of(x) is None:
            continue
        unknown = x.unknown
        varying = {term[dim] for dim in spanning(range(x.dim()), unknown.shape)} if "." not in term else set(".?")
        if arrow and varying <= set(result) and len(set(term)) == len(term):  # no sum mixes known and unknown cells
            factors = [unknown.new_ones([1] * other.dim(), dtype=torch.float32) for other in operands]
        else:
            factors, unknown = list(map(_may_be_nonzero, operands)), unknown.expand(x.shape)
        factors[n] = unknown.float()
        with torch.autocast(unknown.device.type, enabled=False):
            reached.append(op(equation, *factors) > 0)
    return partly_known(op(equation, *(harmless(x, 0) for x in operands)), either(*reached), compress=True)


@rule(F.conv1d)
def convolve(
    op: Op, x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    """A result is unknown if its window holds an unknown cell."""
    if unknown_of(weight) is not None or unknown_of(bias) is not None:
        return NotImplemented
    weight, bias = data_of(weight), data_of(bias)
    unknown = x.unknown.any(-2, keepdim=True)
    unknown = unknown.expand(*unknown.shape[:-1], x.shape[-1]).float()
    reached = op(unknown, unknown.new_ones(1, 1, weight.size(-1)), None, stride, padding, dilation) > 0.5
    return partly_known(op(harmless(x, 0), weight, bias, stride, padding, dilation, groups), reached)


@rule(torch.linalg.solve_triangular)
def solve(op: Op, a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    """Forward substitution: a row of the result is unknown from the first row that reads an unknown cell on."""
    if upper or not left or not unitriangular:
        return NotImplemented
    of_a, of_b = unknown_of(a), unknown_of(b)
    if of_a is not None:
        of_a = of_a.expand(*of_a.shape[:-2], *a.shape[-2:]).tril(-1).any(-1, keepdim=True)
    unknown: Any = either(of_a, of_b)
    result = op(harmless(a, 0), harmless(b, 0), upper=False, unitriangular=True)
    return partly_known(result, unknown.cumsum(-2) > 0)
