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
from ..rearrange import with_static, without_axes
from ..sizes import Length
from ..tensor import RaggedTensor, mark, stored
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
    if kinds_b[0] == STATIC and a.dim() == 2 and not isinstance(a, RaggedTensor):
        return (b.mT @ a.mT).mT
    if BATCH in kinds_a + kinds_b:
        raise mixes_items(op, "would treat the batch dim as a matrix's rows or columns")
    if set(kinds_a + kinds_b) == {STATIC}:
        form, operands = align("multiply", (a, b))
        return mark(torch.matmul(*operands), form)
    return _ragged_product(op, *cast_as_autocast(a, b))


def _ragged_product(op: Op, a: torch.Tensor, b: torch.Tensor) -> Any:
    rank = max(a.dim(), b.dim())
    a, b = (x[(None,) * (rank - x.dim())] for x in (a, b))
    a, b = (with_static(x, range(rank - 2), rank - 2) if isinstance(x, RaggedTensor) else x for x in (a, b))
    forms = [x._form for x in (a, b) if isinstance(x, RaggedTensor)]
    batch, at = forms[0].layout.batch, forms[0].batch_dim
    if forms[-1].batch_dim != at:
        raise mixes_items(op, f"would pair batch dim {at} with batch dim {forms[-1].batch_dim}")
    require_same_batch("multiply", batch, forms[-1].layout.batch)
    if a.dtype not in FLOATS or any(max(form.dims[:-2]) >= 0 for form in forms):
        return NotImplemented
    a, b = a.movedim(at, 0), b.movedim(at, 0)
    heads = torch.broadcast_shapes(a.shape[1:-2], b.shape[1:-2])
    rows, inner_a, inner_b, columns = (
        size.each if isinstance(size, Length) else None for size in (*a.shape[-2:], *b.shape[-2:])
    )
    if inner_a is not None and inner_b is not None:
        require_same_lengths("multiply", inner_a, inner_b)
    depth = inner_b if inner_a is None else inner_a
    if a.size(-1) != b.size(-2) and (depth is None or min(a.size(-1), b.size(-2)) == 1):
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


@rule(torch.einsum)
def einsum(op: Op, equation: str, *operands: Any) -> Any:
    """Contracts the operands from left to right, each step as a matrix product."""
    tensors = list(operands[0]) if isinstance(operands[0], list | tuple) else list(operands)
    terms, wanted = _parse(equation, [x.dim() for x in tensors])
    if any(len(set(term)) < len(term) for term in terms):
        return NotImplemented
    batch = {term[x._form.batch_dim] for term, x in zip(terms, tensors, strict=True) if isinstance(x, RaggedTensor)}
    if len(batch) > 1:
        raise mixes_items(op, f"gives the batch dims different letters, {sorted(batch)}")
    result, letters = tensors[0], terms[0]
    for n in range(1, len(tensors)):
        needed = {*batch, *wanted, *"".join(terms[n + 1 :])}
        result, letters = _contract(result, letters, tensors[n], terms[n], needed, batch)
    result, letters = _sum_others(result, letters, set(wanted))
    return result.permute([letters.index(letter) for letter in wanted])


def _parse(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with ellipses spelled out."""
    left, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=False)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    if not arrow:
        wanted = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=False)]
    wanted = wanted.replace("...", spare)
    if list(map(len, terms)) != ranks or left.count(",") + 1 != len(ranks) or not set(wanted) <= set("".join(terms)):
        raise ValueError(f"einsum's equation {equation!r} does not fit operands of ranks {ranks}.")
    return terms, wanted


def _sum_others(x: torch.Tensor, letters: str, kept: set[str]) -> tuple[torch.Tensor, str]:
    summed = [dim for dim, letter in enumerate(letters) if letter not in kept]
    return x.sum(summed) if summed else x, "".join(letter for letter in letters if letter in kept)


def _arranged(x: torch.Tensor, letters: str, order: list[str]) -> torch.Tensor:
    """`x` with its dims in this order, and a dim of size 1 for each letter that it lacks."""
    x = x.permute([letters.index(letter) for letter in order if letter in letters])
    return x[tuple(slice(None) if letter in letters else None for letter in order)]


def _contract(a: Any, left: str, b: Any, right: str, needed: set[str], batch: set[str]) -> tuple[torch.Tensor, str]:
    (a, left), (b, right) = (_sum_others(a, left, needed | set(right)), _sum_others(b, right, needed | set(left)))
    letters = list(dict.fromkeys(left + right))
    inner = [letter for letter in letters if letter not in needed]
    if not inner or any(a.size(left.index(letter)) != b.size(right.index(letter)) for letter in inner):
        return _sum_others(_arranged(a, left, letters) * _arranged(b, right, letters), "".join(letters), needed)
    kept = "".join(letter for letter in letters if letter in needed)
    special = [
        [term[d] for d in x._form.dense_order()[: 1 + x._form.layout.axes]] if isinstance(x, RaggedTensor) else []
        for x, term in ((a, left), (b, right))
    ]
    for x, own, other, term in ((a, special[0], b, right), (b, special[1], a, left)):
        if own and not isinstance(other, RaggedTensor) and not set(own) & set(term):  # weights, applied to each token
            row, (mine, theirs) = own[0], (left, right) if x is a else (right, left)
            static, result = ("".join(letter for letter in word if letter not in own) for word in (mine, kept))
            values = torch.einsum(f"{row}{static},{theirs}->{row}{result}", stored(x), other)
            kinds = [x._form.dims[mine.index(letter)] if letter in own else STATIC for letter in kept]
            return without_axes(values, x._form.layout, kinds), kept
    shared = [letter for letter in kept if letter in batch or (letter in left and letter in right)]
    rows, columns = ([letter for letter in term if letter in needed and letter not in shared] for term in (left, right))
    a, b = _arranged(a, left, shared + rows + inner), _arranged(b, right, shared + inner + columns)
    count = len(shared)
    row_sizes, column_sizes = a.shape[count : count + len(rows)], b.shape[count + len(inner) :]
    a = a.reshape((*a.shape[:count], math.prod(row_sizes), math.prod(a.shape[count + len(rows) :])))
    b = b.reshape((*b.shape[:count], math.prod(b.shape[count : count + len(inner)]), math.prod(column_sizes)))
    product = a @ b
    return product.reshape((*product.shape[:count], *row_sizes, *column_sizes)), "".join(shared + rows + columns)
