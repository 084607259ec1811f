"""Reductions, softmax and running sums over consecutive rows.

`values` is `(total, channels)`, and `offsets` is `(segments + 1,)` on the host.
"""

from typing import Any

import torch

from ..offsets import Offsets, checked
from ..operator import Operator, needs_reference, require_alike
from . import cpu, reference


def reduce(values: torch.Tensor, offsets: torch.Tensor, how: str) -> torch.Tensor:
    """Each segment's "sum", "mean", "max" or "min". An empty one gives 0, NaN, -inf and inf."""
    return (reference.reduce if needs_reference("segment", values) else _reduce)(values, offsets, how)


def spread(rows: torch.Tensor, offsets: torch.Tensor, total: int, mean: bool = False) -> torch.Tensor:
    """Repeats row `i` of `(segments, channels)` over segment `i`; with `mean`, divided by its length."""
    return (reference.spread if needs_reference("segment", rows) else _spread)(rows, offsets, total, mean)


def softmax(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return (reference.softmax if needs_reference("segment", values) else _softmax)(values, offsets)


def cumsum(values: torch.Tensor, offsets: torch.Tensor, reverse: bool = False) -> torch.Tensor:
    return (reference.cumsum if needs_reference("segment", values) else _cumsum)(values, offsets, reverse)


def _check(offsets: torch.Tensor, total: int, each_row: dict[str, Any], each_segment: dict[str, Any]) -> Offsets:
    found, tensors = checked(offsets, total), each_row | each_segment
    require_alike("a segment operator", **tensors)
    channels = next(iter(tensors.values())).shape[-1:]
    for name, tensor in tensors.items():
        expected = (total if name in each_row else found.count, *channels)
        if tensor.dim() != 2 or tensor.shape != expected:
            raise ValueError(f"a segment operator needs {name} as {expected}, not {tuple(tensor.shape)}.")
    return found


def _run_reduce(values: torch.Tensor, offsets: torch.Tensor, how: str) -> torch.Tensor:
    if how not in reference.EMPTY:
        raise ValueError(f"there is no segment reduction {how!r}. Use one of {', '.join(reference.EMPTY)}.")
    found = _check(offsets, len(values), {"values": values}, {})
    return cpu.run(cpu.segment_reduce, found, found.count, how, x=values)


def _run_spread(rows: torch.Tensor, offsets: torch.Tensor, total: int, mean: bool) -> torch.Tensor:
    return cpu.run(cpu.segment_spread, _check(offsets, total, {}, {"rows": rows}), total, mean, rows=rows)


def _run_extreme_backward(
    values: torch.Tensor, offsets: torch.Tensor, grad: torch.Tensor, result: torch.Tensor
) -> torch.Tensor:
    found = _check(offsets, len(values), {"values": values}, {"grad": grad, "result": result})
    return cpu.run(cpu.segment_extreme_backward, found, found.total, x=values, grad=grad, result=result)


def _run_softmax(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return cpu.run(cpu.segment_softmax, _check(offsets, len(values), {"values": values}, {}), len(values), x=values)


def _run_softmax_backward(grad: torch.Tensor, offsets: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    found = _check(offsets, len(grad), {"grad": grad, "result": result}, {})
    return cpu.run(cpu.segment_softmax_backward, found, found.total, grad=grad, result=result)


def _run_cumsum(values: torch.Tensor, offsets: torch.Tensor, reverse: bool) -> torch.Tensor:
    found = _check(offsets, len(values), {"values": values}, {})
    return cpu.run(cpu.segment_cumsum, found, found.total, reverse, x=values)


def _save_offsets(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.option = inputs[-1]


def _save_reduce(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    values, offsets, ctx.how = inputs
    ctx.total = values.size(0)
    ctx.save_for_backward(offsets, *((values, output) if ctx.how in ("max", "min") else ()))


# The fused backward kernels have no gradient of their own. Under create_graph, grad mode is on in backward,
# and the same formulas are put together from operators that have one.


def _differentiate_reduce(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    offsets, *extreme = ctx.saved_tensors
    if not extreme:
        return _spread(grad, offsets, ctx.total, ctx.how == "mean"), None, None
    values, result = extreme
    if not torch.is_grad_enabled():
        return _extreme_backward(values, offsets, grad, result), None, None
    ties = (values == spread(result, offsets, ctx.total)).to(grad.dtype)
    return ties * spread(grad / reduce(ties, offsets, "sum"), offsets, ctx.total), None, None


def _differentiate_softmax(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
    offsets, result = ctx.saved_tensors
    if not torch.is_grad_enabled():
        return _softmax_backward(grad, offsets, result), None
    return result * (grad - spread(reduce(grad * result, offsets, "sum"), offsets, grad.size(0))), None


def _like_first(first: torch.Tensor, *_: Any) -> torch.Tensor:
    return first.new_empty(first.shape)


_reduce = Operator(
    "segment_reduce(Tensor values, Tensor offsets, str how) -> Tensor",
    _run_reduce,
    lambda values, offsets, _: values.new_empty((offsets.size(0) - 1, values.size(1))),
)
_spread = Operator(
    "segment_spread(Tensor rows, Tensor offsets, SymInt total, bool mean) -> Tensor",
    _run_spread,
    lambda rows, offsets, total, _: rows.new_empty((total, rows.size(1))),
)
_extreme_backward = Operator(
    "segment_extreme_backward(Tensor values, Tensor offsets, Tensor grad, Tensor result) -> Tensor",
    _run_extreme_backward,
    _like_first,
)
_softmax = Operator("segment_softmax(Tensor values, Tensor offsets) -> Tensor", _run_softmax, _like_first)
_softmax_backward = Operator(
    "segment_softmax_backward(Tensor grad, Tensor offsets, Tensor result) -> Tensor", _run_softmax_backward, _like_first
)
_cumsum = Operator("segment_cumsum(Tensor values, Tensor offsets, bool reverse) -> Tensor", _run_cumsum, _like_first)

_reduce.differentiate(_save_reduce, _differentiate_reduce)
_spread.differentiate(
    _save_offsets,
    lambda ctx, grad: (_reduce(grad, *ctx.saved_tensors, "mean" if ctx.option else "sum"), None, None, None),
)
_softmax.differentiate(lambda ctx, inputs, output: ctx.save_for_backward(inputs[1], output), _differentiate_softmax)
_cumsum.differentiate(_save_offsets, lambda ctx, grad: (_cumsum(grad, *ctx.saved_tensors, not ctx.option), None, None))
