"""Products of matrices whose sizes differ between items. The gradients are the same operator again."""

from typing import Any

import numpy as np
import torch

from ..memory import new_result
from ..offsets import Integers, checked, running_sum
from ..operator import Operator, needs_reference, require_alike
from . import cpu, reference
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
    return reference.matmul(*arguments) if needs_reference("matmul", a) else _matmul(*arguments, total)


def _result_shape(a: torch.Tensor, b: torch.Tensor, rows: Side, columns: Side, total: int) -> tuple[int, ...]:
    return (total, a.size(1), *(a.shape[2:3] if rows is None else ()), *(b.shape[-1:] if columns is None else ()))


def _locate(x: torch.Tensor, name: str, shape: tuple[Any, Any], batch: int, heads: int, flipped: bool) -> cpu.Operand:
    """Checks an operand against its sizes, each an int or an array of lengths, and finds its matrices."""
    ragged = [size for size in shape if not isinstance(size, int)]
    counts = np.prod([np.ones(batch, np.int64), *ragged], axis=0)
    expected = (int(counts.sum()), heads, *(size for size in shape if isinstance(size, int)))
    if x.shape != expected:
        raise ValueError(f"a ragged matrix product needs {name} as {expected}, not {tuple(x.shape)}.")
    step, static = x.stride(0), iter(x.stride()[2:])
    strides: list[Any] = [next(static) if isinstance(size, int) else step for size in shape]
    if len(ragged) == 2:
        strides = [step, step * shape[0]] if flipped else [step * shape[1], step]
    return cpu.Operand(x, running_sum(counts)[:-1] * step, *strides)


def _run(
    a: torch.Tensor,
    b: torch.Tensor,
    rows: Side,
    depth: Side,
    columns: Side,
    flip_a: bool,
    flip_b: bool,
    flip: bool,
    total: int,
) -> torch.Tensor:
    require_alike("a ragged matrix product", a=a, b=b)
    lengths = [None if side is None else checked(side).lengths for side in (rows, depth, columns)]
    batches = {len(side) for side in lengths if side is not None}
    if len(batches) != 1:
        raise ValueError(f"a ragged matrix product needs offsets of one batch, but they count {sorted(batches)} items.")
    batch, heads = batches.pop(), a.size(1)
    static = (a.shape[2:3], a.shape[-1:], b.shape[-1:])
    m, k, n = (sum(size) if side is None else side for side, size in zip(lengths, static, strict=True))
    out = new_result(_result_shape(a, b, rows, columns, total), a.dtype)
    operands = ((a, "a", (m, k), flip_a), (b, "b", (k, n), flip_b), (out, "the result", (m, n), flip))
    left, right, result = (_locate(x, name, shape, batch, heads, flipped) for x, name, shape, flipped in operands)
    sizes: list[Integers] = [np.broadcast_to(size, batch) for size in (m, k, n)]
    cpu.run(left, right, result, *sizes)
    return out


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
    lambda a, b, rows, depth, columns, *rest: a.new_empty(_result_shape(a, b, rows, columns, rest[-1])),
)
_matmul.differentiate(_save, _differentiate)
