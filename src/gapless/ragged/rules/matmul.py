"""Matrix products whose rows, columns or contracted dim are ragged."""

import math
import string
from typing import Any

import torch

from ...kernels.matmul import matmul as ragged_matmul
from ...kernels.offsets import Integers
from ...kernels.operator import FLOATS, cast_as_autocast
from ..align import align, expanded
from ..dispatch import Op, mixes_items, name_of, rule
from ..form import BATCH, STATIC, Form
from ..layout import Layout, require_same_batch, require_same_lengths
from ..rearrange import with_static
from ..sizes import Length
from ..tensor import RaggedTensor, mark, stored
from .einsum import cut_to_lengths
from .per_token import on_tail


@rule("matmul bmm mm mv __matmul__ __rmatmul__", torch.linalg.matmul)
def matmul(op: Op, a: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    (b,) = *args, *kwargs.values()
    a, b = (b, a) if name_of(op) == "__rmatmul__" else (a, b)
    if not a.dim() or not b.dim():
        raise ValueError("matmul needs operands of at least one dim.")
    if a.dim() == 1 or b.dim() == 1:
        return (a[None] @ b).squeeze(-2) if a.dim() == 1 else (a @ b[:, None]).squeeze(-1)
    kinds_a, kinds_b = (x._form.dims[-2:] if isinstance(x, RaggedTensor) else (STATIC, STATIC) for x in (a, b))
    if kinds_a[1] == STATIC and b.dim() == 2 and not isinstance(b, RaggedTensor):
        return on_tail(torch.matmul, a, 1, b)
    if (kinds_b[0] == STATIC or kinds_b[1] == BATCH) and a.dim() == 2 and not isinstance(a, RaggedTensor):
        return (b.mT @ a.mT).mT
    if kinds_a[0] == BATCH and b.dim() == 2 and not isinstance(b, RaggedTensor):  # each item is one row
        return (a.unsqueeze(-2) @ b).squeeze(-2)
    if BATCH in kinds_a + kinds_b:
        raise mixes_items(op, "would treat the batch dim as a matrix's rows or columns")
    if set(kinds_a + kinds_b) == {STATIC}:
        form, operands = align("multiply", (a, b))
        return mark(torch.matmul(*operands), form)
    return _ragged_product(op, *cast_as_autocast(a, b))


def _ragged_product(op: Op, a: torch.Tensor, b: torch.Tensor) -> Any:
    rank = max(a.dim(), b.dim())
    a, b = (x[(None,) * (rank - x.dim())] for x in (a, b))
    a, b = _leading_part(a, b), _leading_part(b, a)
    a, b = (with_static(x, range(rank - 2), rank - 2) if isinstance(x, RaggedTensor) else x for x in (a, b))
    forms = [x._form for x in (a, b) if isinstance(x, RaggedTensor)]
    batch, at = forms[0].layout.batch, forms[0].batch_dim
    if forms[-1].batch_dim != at:
        raise mixes_items(op, f"would pair batch dim {at} with batch dim {forms[-1].batch_dim}")
    require_same_batch("multiply", batch, forms[-1].layout.batch)
    if a.dtype not in FLOATS or any(max(form.dims[:-2]) >= 0 for form in forms):
        lead = string.ascii_lowercase[: rank - 2]
        cut, _ = cut_to_lengths([a, b], [lead + "XY", lead + "YZ"], lead[at])
        return NotImplemented if cut[0] is a and cut[1] is b else cut[0] @ cut[1]
    a, b = a.movedim(at, 0), b.movedim(at, 0)
    heads = torch.broadcast_shapes(a.shape[1:-2], b.shape[1:-2])
    rows, inner_a, inner_b, columns = (
        size.each if isinstance(size, Length) else None for size in (*a.shape[-2:], *b.shape[-2:])
    )
    if inner_a is not None and inner_b is not None:
        require_same_lengths("multiply", inner_a, inner_b)
    depth = inner_b if inner_a is None else inner_a
    if a.size(-1) != b.size(-2) and (depth is None or (a.size(-1) if inner_a is None else b.size(-2)) == 1):
        raise ValueError(f"cannot multiply matrices of shapes {tuple(a.shape)} and {tuple(b.shape)}.")
    (left, flip_a), (right, flip_b) = (
        _operand(a, rows, depth, batch, heads),
        _operand(b, depth, columns, batch, heads),
    )
    m, k, n = (None if side is None else Layout.of(side).offsets for side in (rows, depth, columns))
    form = _form(rows, columns, len(heads))
    product = ragged_matmul(left, right, m, k, n, flip_a, flip_b, form.layout.total if form else batch)
    product = product.view(len(product), *heads, *product.shape[2:])
    return (mark(product, form) if form else product).movedim(0, at)


def _leading_part(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`x` cut to the longest item wherever `other` is ragged before its matrices. A length of 1 still broadcasts."""
    if isinstance(other, RaggedTensor):
        for dim, kind in enumerate(other._form.dims[:-2]):
            if kind >= 0 and not isinstance(size := x.size(dim), Length):
                longest = other._form.layout.longest[kind]
                x = x.narrow(dim, 0, longest) if 1 != longest < size else x
    return x


def _form(rows: Integers | None, columns: Integers | None, heads: int) -> Form | None:
    """`(batch, *heads, rows, columns)`, or None if that is dense."""
    ragged = [side for side in (rows, columns) if side is not None]
    matrix = (STATIC if rows is None else 0, STATIC if columns is None else len(ragged) - 1)
    return Form(Layout.of(*ragged), (BATCH, *[STATIC] * heads, *matrix)) if ragged else None


def _operand(x: torch.Tensor, rows: Any, columns: Any, batch: int, heads: torch.Size) -> tuple[torch.Tensor, bool]:
    """`x` as the kernel takes it, and whether its matrices are stored column by column."""
    form, flipped = (_form(rows, columns, len(heads)), isinstance(x, RaggedTensor) and x._form.dims[-2:] == (1, 0))
    if form is None:
        values = x.expand(batch, *x.shape[1:])
    elif flipped:
        values = stored(x)
    else:
        values = expanded("multiply", x, form)
    matrix = values.shape[1 + len(heads) :]
    return values.expand(-1, *heads, *matrix).reshape(len(values), math.prod(heads), *matrix), flipped


@rule("baddbmm addmm")
def add_product(op: Op, x: torch.Tensor, *args: Any, beta: float = 1, alpha: float = 1, **kwargs: Any) -> torch.Tensor:
    product = torch.matmul(*args, *kwargs.values()) * alpha
    return product + beta * x if beta else product


@rule(torch.linalg.vecdot)
def vecdot(op: Op, x: torch.Tensor, y: torch.Tensor, *, dim: int = -1) -> torch.Tensor:
    return (x.conj() * y).sum(dim)
