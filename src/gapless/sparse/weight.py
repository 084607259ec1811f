"""What a sparse layer's `.weight` is: a tensor with the stock shape and no memory.

Products with it run sparse, which is how code that reads `.weight`, such as `nn.MultiheadAttention`, gets the speed.
Any other op sees a temporary dense matrix. Gradients and in-place changes reach the layer's values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..kernels import spmm
from ..kernels.batched_gradients import takes_batched_gradients
from ..kernels.spmm import Pattern
from ..torch_private import (
    as_plain_tensors,
    decomposed,
    ignoring_overrides,
    is_transformed,
    is_view_op,
    tree_map_only,
    without_storage,
    written_arguments,
)
from .slot import Frame

Op = Callable[..., Any]


class Source(NamedTuple):
    values: torch.Tensor
    pattern: Pattern
    frame: Frame
    views: tuple[Op, ...] = ()  # taken of the weight, in order
    parameter: Any = None  # that `values` is a view of

    @property
    def requires_grad(self) -> bool:
        return (self.values if self.parameter is None else self.parameter).requires_grad

    def detached(self) -> Source:
        return self._replace(values=self.values.detach(), parameter=None)

    def whole(self) -> torch.Tensor:
        """A new dense weight."""
        matrix = spmm.dense(self.values, self.pattern)
        weight = self.frame.weight(matrix).contiguous()
        return weight.clone() if len(self.values) == matrix.numel() else weight

    def part(self, whole: torch.Tensor) -> torch.Tensor:
        for view in self.views:
            whole = view(whole)
        return whole

    def from_dense(self, whole: torch.Tensor) -> torch.Tensor:
        """A tensor like the weight, in the form of the values. What lies outside the pattern is dropped."""
        found = spmm.compact(self.frame.matrix(whole).reshape(-1), self.pattern)
        return found if len(found) == len(self.values) else spmm.dense(found, self.pattern).flatten()

    def write(self, whole: torch.Tensor) -> None:
        values = self.from_dense(whole)
        if lost := int(whole.count_nonzero() - values.count_nonzero()):
            raise ValueError(
                f"this would give {lost} pruned weights of a sparse layer a value, so nothing was changed. "
                "Use load_state_dict, which takes any pattern, or work on the layer's to_dense()."
            )
        self.values.detach().copy_(values)
        if not self.values.is_inference():
            torch.autograd.graph.increment_version(self.values)


def weight_of(source: Source) -> torch.Tensor:
    if torch.compiler.is_compiling() or type(source.values) not in (torch.Tensor, torch.nn.Parameter):
        return source.whole()
    if is_transformed():  # it can't follow the values through a stand-in
        return source.whole()
    return _Linked.apply(source.values, source) if source.values.requires_grad else _stand_in(source)


def _stand_in(source: Source) -> SparseWeight:
    like = source.part(torch.empty(source.frame.shape, dtype=source.values.dtype, device="meta"))
    with torch.inference_mode(False):
        weight = without_storage(SparseWeight, like, source.values.device)
    weight._source = source
    return weight


class _Linked(torch.autograd.Function):
    """Carries the gradient of whatever reads the weight as a dense tensor."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, source: Source) -> torch.Tensor:
        ctx.source = source
        return _stand_in(source)

    @staticmethod
    @takes_batched_gradients
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.source.from_dense(grad), None


class SparseWeight(torch.Tensor):
    _source: Source
    _copy: torch.Tensor

    @classmethod
    def __torch_function__(cls, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind not in (cls, torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        if op in _HANDLERS and (result := _HANDLERS[op](op, *args, **kwargs)) is not NotImplemented:
            return result
        with as_plain_tensors():
            return op(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op is torch.ops.aten.detach.default:  # how autograd saves a tensor
            return _stand_in(args[0]._source)
        if is_view_op(op) and (result := decomposed(op, args, kwargs)) is not NotImplemented:
            return result  # such as `to` in inference mode, which may copy instead
        if is_view_op(op) and isinstance(args[0], cls):
            return _view(args[0]._source, lambda x: op(x, *args[1:], **kwargs))
        wholes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def dense(weight: SparseWeight) -> torch.Tensor:
            whole = weight._source.detached().whole()
            return wholes.setdefault(id(weight), (whole, weight._source.part(whole)))[1]

        result = op(*tree_map_only(cls, dense, args), **tree_map_only(cls, dense, kwargs))
        for argument in written_arguments(op, args, kwargs):
            for weight in argument if isinstance(argument, list | tuple) else [argument]:
                if isinstance(weight, cls):
                    weight._source.write(wholes[id(weight)][0])
                    result = weight if result is wholes[id(weight)][1] else result
        return result


def _view(source: Source, take: Op) -> Any:
    like = take(source.part(torch.empty(source.frame.shape, dtype=source.values.dtype, device="meta")))
    takes = [take] if isinstance(like, torch.Tensor) else [lambda x, n=n: take(x)[n] for n in range(len(like))]
    views = [_stand_in(source._replace(views=(*source.views, one))) for one in takes]
    return views[0] if isinstance(like, torch.Tensor) else views


def _is_whole(weight: SparseWeight, rank: int, transposed: bool = False) -> bool:
    if not isinstance(weight, SparseWeight) or weight._source.views:
        return False
    return (len(weight._source.frame.shape), weight._source.frame.transposed) == (rank, transposed)


def _linear(op: Op, input: Any, weight: Any, bias: torch.Tensor | None = None) -> Any:
    if (
        not _is_whole(weight, 2)
        or isinstance(input, SparseWeight)
        or (bias is not None and bias.shape != (len(weight),))
    ):
        return NotImplemented
    return spmm.sparse_linear(input, weight._source.values, weight._source.pattern, bias, None)


def as_pair(setting: Any) -> tuple[int, int]:
    """A convolution's stride, padding or dilation for both dims."""
    return (setting, setting) if isinstance(setting, int) else (setting[0], setting[-1])


def _conv2d(
    op: Op,
    input: Any,
    weight: Any,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not _is_whole(weight, 4) or isinstance(input, SparseWeight) or isinstance(padding, str):
        return NotImplemented
    pairs = [as_pair(n) for n in (stride, padding, dilation)]
    if min(*pairs[0], *pairs[2], groups) < 1 or min(pairs[1]) < 0:
        return NotImplemented
    window = spmm.Window((weight.size(2), weight.size(3)), pairs[0], pairs[1], pairs[2], groups)
    return spmm.conv2d(input, weight._source.values, weight._source.pattern, bias, window, pairs[1])


def _split_rows(op: Op, weight: Any, *args: Any, **kwargs: Any) -> Any:
    """Attention cuts its packed projection into query, key and value."""
    if not _is_whole(weight, 2):
        return NotImplemented
    (values, pattern), found, start = weight._source[:2], [], 0
    shapes = [part.shape for part in op(torch.empty(pattern.shape, device="meta"), *args, **kwargs)]
    if any(columns != pattern.columns for _, columns in shapes):
        return NotImplemented
    for rows, columns in shapes:
        part, span = pattern.some_rows(start, start + rows)
        span = span if len(values) == pattern.count else slice(start * columns, (start + rows) * columns)
        found.append(weight_of(Source(values[span], part, Frame((rows, columns)))))
        start += rows
    return tuple(found)


def _export(op: Op, weight: SparseWeight, *args: Any, **kwargs: Any) -> Any:
    """Ops that read memory without going through the dispatcher get a copy."""
    return getattr(weight._source.part(weight._source.detached().whole()), op.__name__)(*args, **kwargs)


def _expose_memory(op: Op, weight: SparseWeight) -> Any:
    """Savers such as safetensors read through a pointer. They get that of a copy, which lives as long as the weight."""
    whole = weight._source.detached().whole()
    if "_copy" in vars(weight):
        weight._copy.copy_(whole)
    else:
        with torch.inference_mode(False):
            weight._copy = whole.clone()
    return op(weight._source.part(weight._copy))


def _gradient(op: Op, weight: SparseWeight) -> torch.Tensor | None:
    parameter = weight._source.parameter
    if parameter is None or not parameter.is_leaf or parameter.grad is None:
        return None
    return weight_of(weight._source._replace(values=parameter.grad.view(-1), parameter=None))


def _requires_grad(op: Op, weight: SparseWeight, requires_grad: bool = True) -> Any:
    source = weight._source
    if source.views or source.parameter is None:
        return NotImplemented
    return weight_of(source._replace(values=source.parameter.requires_grad_(requires_grad).view(-1)))


def _assign(op: Op, weight: SparseWeight, data: torch.Tensor) -> None:
    if (data.shape, data.dtype, data.device) != (weight.shape, weight.dtype, weight.device):
        raise ValueError("a sparse layer's weight keeps its shape, dtype and device. Call .to() on the layer instead.")
    source = weight._source
    if source.parameter is None or source.views:
        weight.detach().copy_(data.detach())
        return
    # The parameter gets new memory, since the caller may hold the old `.data` to put it back later.
    if isinstance(data, SparseWeight) and data._source.pattern is source.pattern and not data._source.views:
        values = data._source.values.detach()
    else:
        values = torch.empty_like(source.values)
        source._replace(values=values).write(data.detach().clone())
    source.parameter.data = values.view(source.parameter.shape)
    weight._source = source._replace(values=source.parameter.view(-1))


def _refuse(op: Op, *args: Any, **kwargs: Any) -> None:
    raise TypeError("a sparse layer's weight has no gradient of its own. Use the layer's weight_values.")


_T: Any = torch.Tensor
_HANDLERS: dict[Op, Op] = {
    F.linear: _linear,
    F.conv2d: _conv2d,
    F.multi_head_attention_forward: lambda op, *args, **kwargs: ignoring_overrides(op)(*args, **kwargs),
    _T.chunk: _split_rows,
    _T.split: _split_rows,
    **dict.fromkeys((_T.numpy, _T.tolist, _T.__array__, _T.__repr__, _T.__reduce_ex__, _T.__deepcopy__), _export),
    **dict.fromkeys((_T.data_ptr, _T.untyped_storage, _T.storage), _expose_memory),
    **dict.fromkeys((_T.register_hook, _T.grad.__set__), _refuse),
    **dict.fromkeys((_T.requires_grad_, _T.requires_grad.__set__), _requires_grad),
    **dict.fromkeys((_T.detach, _T.data.__get__), lambda op, weight: _stand_in(weight._source.detached())),
    _T.requires_grad.__get__: lambda op, weight: weight._source.requires_grad,
    _T.grad.__get__: _gradient,
    _T.data.__set__: _assign,
}
