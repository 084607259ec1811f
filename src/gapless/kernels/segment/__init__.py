"""Reductions, softmax, running sums and padding over consecutive rows.

`values` is `(total, channels)`, and `offsets` is `(segments + 1,)` on the host.
"""

from typing import Any

import torch

from ..devices import backend, needs_reference, on_gpu
from ..offsets import Offsets, checked
from ..operator import Operator, require_alike
from . import reference


def reduce(values: torch.Tensor, offsets: torch.Tensor, how: str) -> torch.Tensor:
    """Each segment's "sum", "mean", "max" or "min". An empty one gives 0, NaN, -inf and inf."""
    return (reference.reduce if needs_reference(values) else _reduce)(values, offsets, how)


def spread(rows: torch.Tensor, offsets: torch.Tensor, total: int, mean: bool = False) -> torch.Tensor:
    """Repeats row `i` of `(segments, channels)` over segment `i`; with `mean`, divided by its length."""
    return (reference.spread if needs_reference(rows) else _spread)(rows, offsets, total, mean)


def softmax(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return (reference.softmax if needs_reference(values) else _softmax)(values, offsets)


def cumsum(values: torch.Tensor, offsets: torch.Tensor, reverse: bool = False) -> torch.Tensor:
    return (reference.cumsum if needs_reference(values) else _cumsum)(values, offsets, reverse)


def pad(values: torch.Tensor, offsets: torch.Tensor, length: int, fill: float) -> torch.Tensor:
    """`(segments, length, channels)`. Only GPUs have a kernel for it: on a CPU, torch's own copy is as fast."""
    return _move(values, offsets, length, values.size(0), float(fill))


def unpad(padded: torch.Tensor, offsets: torch.Tensor, total: int) -> torch.Tensor:
    return _move(padded, offsets, padded.size(1), total, 0.0)


def _sweep(op: str, offsets: Offsets, *inputs: torch.Tensor) -> torch.Tensor:
    """The inputs are `x`, then perhaps `grad` and `result`."""
    return backend(__name__, inputs[0]).sweep((*inputs, None, None)[:3], op, offsets)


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
    return _sweep(how, _check(offsets, len(values), {"values": values}, {}), values)


def _run_spread(rows: torch.Tensor, offsets: torch.Tensor, total: int, mean: bool) -> torch.Tensor:
    return _sweep("spread mean" if mean else "spread", _check(offsets, total, {}, {"rows": rows}), rows)


def _run_extreme_backward(
    values: torch.Tensor, offsets: torch.Tensor, grad: torch.Tensor, result: torch.Tensor
) -> torch.Tensor:
    found = _check(offsets, len(values), {"values": values}, {"grad": grad, "result": result})
    return _sweep("extreme backward", found, values, grad, result)


def _run_softmax(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return _sweep("softmax", _check(offsets, len(values), {"values": values}, {}), values)


def _run_softmax_backward(grad: torch.Tensor, offsets: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    found = _check(offsets, len(grad), {"grad": grad, "result": result}, {})
    return _sweep("softmax backward", found, result, grad, result)  # it reads no `x`


def _run_cumsum(values: torch.Tensor, offsets: torch.Tensor, reverse: bool) -> torch.Tensor:
    return _sweep("reverse " * reverse + "cumsum", _check(offsets, len(values), {"values": values}, {}), values)


def _run_move(source: torch.Tensor, offsets: torch.Tensor, length: int, total: int, fill: float) -> torch.Tensor:
    found = checked(offsets, total)
    require_alike("padding", values=source)
    if source.shape[:-1] not in ((total,), (found.count, length)) or length < found.longest:
        raise ValueError(
            f"{found.count} segments of {total} rows, the longest of {found.longest}, don't fit a tensor of "
            f"{tuple(source.shape)} and a padded length of {length}."
        )
    if not on_gpu(source):
        return reference.move(source, found.tensor, length, fill)
    return backend(__name__, source).move(source, found, length, fill)


def _fake_move(source: torch.Tensor, offsets: torch.Tensor, length: int, total: int, _: float) -> torch.Tensor:
    return source.new_empty((*((offsets.size(0) - 1, length) if source.dim() == 2 else (total,)), source.size(-1)))


def _save_move(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.sizes = inputs[2:4]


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
_move = Operator(
    "segment_move(Tensor source, Tensor offsets, SymInt length, SymInt total, float fill) -> Tensor",
    _run_move,
    _fake_move,
)

_move.differentiate(_save_move, lambda ctx, grad: (_move(grad, *ctx.saved_tensors, *ctx.sizes, 0.0), *[None] * 4))
_reduce.differentiate(_save_reduce, _differentiate_reduce)
_spread.differentiate(
    _save_offsets,
    lambda ctx, grad: (_reduce(grad, *ctx.saved_tensors, "mean" if ctx.option else "sum"), None, None, None),
)
_softmax.differentiate(lambda ctx, inputs, output: ctx.save_for_backward(inputs[1], output), _differentiate_softmax)
_cumsum.differentiate(_save_offsets, lambda ctx, grad: (_cumsum(grad, *ctx.saved_tensors, not ctx.option), None, None))
