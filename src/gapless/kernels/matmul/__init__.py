"""Products of matrices whose sizes differ between items. The gradients are the same operator again."""

from typing import Any

import torch

from ..devices import backend, needs_reference
from ..operator import Operator, require_alike
from . import reference
from .plan import Product
from .reference import Side


def matmul(
    a: torch.Tensor, b: torch.Tensor, rows: Side, depth: Side, columns: Side, flip_a: bool, flip_b: bool, total: int
) -> torch.Tensor:
    """`a @ b` for each item and head, where each of the three dims is ragged (given by offsets) or static.

    An operand, and the result, is stored according to how many of its two dims are ragged:
    none, `(batch, heads, rows, columns)`; one, `(total, heads, the static dim)`; both, `(pairs, heads)`
    with each matrix in row-major order, or column-major if flipped. `total` is the result's first size.
    """
    arguments = (a, b, rows, depth, columns, flip_a, flip_b, False)
    return reference.matmul(*arguments) if needs_reference(a) else _matmul(*arguments, total)


def _run(*arguments: Any) -> torch.Tensor:
    product = Product(*arguments)
    require_alike("a ragged matrix product", a=product.a, b=product.b)
    return backend(__name__, product.a).run(product)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.flips = inputs[5:8]


def _differentiate(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    a, b, rows, depth, columns = ctx.saved_tensors
    flip_a, flip_b, flip = ctx.flips
    a_t, b_t = (x.mT if x.dim() == 4 else x for x in (a, b))  # packed operands transpose through their flags
    a_grad = b_grad = None
    if ctx.needs_input_grad[0]:
        a_grad = _matmul(grad, b_t, rows, columns, depth, flip, not flip_b, flip_a, a.size(0))
    if ctx.needs_input_grad[1]:
        b_grad = _matmul(a_t, grad, depth, rows, columns, not flip_a, flip, flip_b, b.size(0))
    return a_grad, b_grad, *[None] * 7


_matmul = Operator(
    "ragged_matmul(Tensor a, Tensor b, Tensor? rows, Tensor? depth, Tensor? columns, bool flip_a, bool flip_b, "
    "bool flip, SymInt total) -> Tensor",
    _run,
    lambda *arguments: arguments[0].new_empty(Product(*arguments).shape),
)
_matmul.differentiate(_save, _differentiate)
