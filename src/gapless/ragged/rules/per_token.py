"""Ops that read only static dims. They see the packed values as one long sequence."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...kernels.linear import linear as fast_linear
from ...kernels.operator import PER_TOKEN, PER_TOKEN_OF_ALL
from ...torch_private import PLAIN, as_plain_tensors
from ..align import align
from ..dispatch import Op, mixes_items, rule
from ..form import BATCH, STATIC, Form
from ..sizes import Length, varies
from ..tensor import RaggedTensor, mark, marked, stored
from ..trees import leaves, mapped

_PER_ITEM = {RaggedTensor, Length}


def on_tail(op: Op, x: torch.Tensor, tail: int, *args: Any, **kwargs: Any) -> Any:
    """Runs an op that reads the last `tail` dims of its first operand, and may replace them with others."""
    if type(x) is not RaggedTensor or not _PER_ITEM.isdisjoint(map(type, (*args, *kwargs.values()))):
        return NotImplemented
    form = x._form
    if form.static_tail < tail:
        if BATCH in form.dims[-tail:]:
            raise mixes_items(op, f"reads the last {tail} dims, and so across the items of the batch")
        return NotImplemented
    with as_plain_tensors():
        result, rank = op(x, *args, **kwargs), x.dim()
    if type(result) is torch.Tensor and result.dim() == rank:
        return mark(result, form)
    return mapped(lambda part: mark(part, _with_tail(form, part.dim() - rank)), result)


def _with_tail(form: Form, more: int) -> Form:
    rank = len(form.dims)
    return form.spliced(rank + min(more, 0), rank, max(more, 0)) if more else form


@rule(*PER_TOKEN)
def tagged(op: Op, x: RaggedTensor, *args: Any) -> Any:
    """The operators that `kernels` tags as mapping each token's features."""
    if any(isinstance(other, RaggedTensor) for other in args):
        return NotImplemented
    if not x._form.static_tail:
        return on_tail(op, x, 1, *args)
    return mark(op(stored(x), *args), x._form)


@rule(*PER_TOKEN_OF_ALL)
def tagged_of_all(op: Op, *tensors: torch.Tensor, **options: Any) -> Any:
    form, operands = align(op.__name__, tensors)
    if not form.static_tail:
        return NotImplemented
    return mark(
        op(*(x if x.dim() == 1 else found for x, found in zip(tensors, operands, strict=True)), **options), form
    )


@rule(F.linear)
def linear(op: Op, x: Any, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if isinstance(x, RaggedTensor) and x._form.static_tail and type(bias) is not RaggedTensor:
        if type(weight) not in (*PLAIN, RaggedTensor):
            return tagged(op, x, weight, bias)  # the weight's own class must see the call
        if type(weight) in PLAIN and weight.dim() == 2:
            return tagged(fast_linear, x, weight, bias)
    result = on_tail(op, x, 1, weight, bias)
    if result is NotImplemented:
        result = x @ (weight.mT if weight.dim() > 1 else weight)
        return result if bias is None else result + bias
    return result


@rule("layer_norm rms_norm")
def normalise(op: Op, x: torch.Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    return on_tail(op, x, len(normalized_shape), normalized_shape, *args, **kwargs)


@rule(F.embedding, F.one_hot, torch.view_as_real)
def append_dim(op: Op, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return on_tail(op, x, 0, *args, **kwargs)


@rule(torch.view_as_complex)
def view_as_complex(op: Op, x: RaggedTensor) -> Any:
    return on_tail(op, x, 1)


_LINALG = "cholesky det eig eigh eigvals eigvalsh inv matrix_exp matrix_power pinv qr slogdet svd svdvals"


@rule(
    "det logdet slogdet inverse matrix_exp matrix_power pinverse", *(getattr(torch.linalg, n) for n in _LINALG.split())
)
def on_matrices(op: Op, x: Any = None, *args: Any, **kwargs: Any) -> Any:
    if x is None or any(isinstance(leaf, torch.Tensor) for leaf in leaves((args, kwargs))):
        return NotImplemented
    return on_tail(op, x, 2, *args, **kwargs)


@rule(F.bilinear)
def bilinear(op: Op, a: torch.Tensor, b: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    result = torch.einsum("...i,oij,...j->...o", a, weight, b)
    return result if bias is None else result + bias


def along_static(op: Op, x: RaggedTensor, dim: int, *args: Any, **kwargs: Any) -> Any:
    """Runs `op(values, *args, dim=..., **kwargs)` for an op that keeps the rank, if `dim` is static."""
    form = x._form
    dim = form.dim(dim)
    if form.dims[dim] == BATCH:
        raise mixes_items(op, f"along dim {dim} would mix the items of the batch")
    if form.dims[dim] != STATIC or varies(*args, *kwargs.values()):
        return NotImplemented
    return marked(op(stored(x), *args, dim=form.stored_dim(dim), **kwargs), form)


@rule("glu cumprod cummax cummin logcumsumexp")
def along(op: Op, x: RaggedTensor, dim: int = -1, **kwargs: Any) -> Any:
    return along_static(op, x, dim, **kwargs)


@rule("cross", torch.linalg.cross)
def cross(op: Op, a: Any, other: torch.Tensor, dim: int | None = None) -> Any:
    if dim is None and op is not torch.linalg.cross:
        raise mixes_items(op, "with no dim takes the first of size 3, which may be the batch dim")
    a, other = torch.broadcast_tensors(a, other)
    return along_static(op, a, -1 if dim is None else dim, stored(other))


@rule(*(getattr(torch.fft, name) for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")))
def fourier(op: Op, x: RaggedTensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    return along_static(op, x, dim, n=n, norm=norm)
