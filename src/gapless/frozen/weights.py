"""A frozen model's weights: each is kept once, in the layout of its kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..kernels import int8, linear, spmm
from ..kernels.int8.weights import Int8Weights
from ..kernels.linear import Shape, Weights
from ..kernels.memory import new_result
from ..kernels.quantised import Quantised
from ..torch_private import as_plain_tensors, is_plain_inference, tree_map_only, without_storage, written_arguments

FIXED = (
    "a frozen model's weights can't change. Change the original model, and freeze it again. If the model changes "
    "them itself in its first call, pass `example` to gapless.freeze."
)
_SLAB_BYTES = 32 << 20
_ALIGNMENT = 64


class Sparse(NamedTuple):
    """Its columns are `(taps, channels)`."""

    pattern: spmm.Pattern
    data: torch.Tensor
    shape: Shape

    @staticmethod
    def of(weight: torch.Tensor) -> Sparse:
        """Of `(1, outputs, taps, channels)`."""
        matrix = weight[0].flatten(1)
        pattern = spmm.Pattern.of(matrix)
        return Sparse(pattern, matrix.flatten()[pattern.places()], Shape(*weight.shape))

    def widened(self) -> Sparse:
        return self._replace(data=self.data.float())

    def unpacked(self) -> torch.Tensor:
        return spmm.dense(self.data, self.pattern).view(self.shape).clone()


Matrix = Weights | Sparse | Int8Weights


class Slabs:
    """Hands out pieces of large blocks. Those get huge pages, so that prefetches seldom wait for the page table."""

    def __init__(self, total: int) -> None:
        self._left, self._free = total, torch.empty(0, dtype=torch.uint8)

    def __call__(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            pieces = max(min(_SLAB_BYTES, self._left) // size, 1)  # whole ones, since layers repeat their sizes
            self._free = new_result((pieces * size,), torch.uint8)
        piece, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        self._left -= size
        return piece.view(dtype).view(tuple(shape))


def has_kernel(dtype: torch.dtype) -> bool:
    return dtype in linear.DTYPES and not linear.has_matrix_unit(dtype)


def grouped(weight: torch.Tensor, groups: int) -> torch.Tensor:
    """A linear layer's or a convolution's weight as `(groups, outputs, taps, channels)`."""
    return weight.reshape(groups, len(weight) // groups, weight.size(1), -1).mT


def matrix_of(weight: torch.Tensor, groups: int = 1, allocate: linear.Allocate = new_result) -> Matrix:
    """A copy. One that is all zeros stays dense, like one whose zeros may be there by chance."""
    weight = grouped(weight.detach(), groups)
    is_large = groups == 1 and weight.numel() >= 1024
    if is_large and 0 < int(weight.count_nonzero()) <= spmm.MOST_COMPACT_DENSITY * weight.numel():
        return Sparse.of(weight)
    return Weights.packed(weight, allocate)


def frozen_weight(
    weight: torch.Tensor, groups: int, is_transposed: bool, allocate: linear.Allocate = new_result
) -> FrozenWeight:
    """A saved frozen model names this function. `is_transposed` is for a weight of `(inputs, outputs)`."""
    with torch.inference_mode():
        matrix = matrix_of(weight.T if is_transposed else weight, groups, allocate)
    return _holding(matrix, weight.shape, weight.dtype, is_transposed)


def int8_weight(
    weight: Quantised, dtype: torch.dtype, is_transposed: bool, allocate: linear.Allocate = new_result
) -> FrozenWeight:
    """A saved frozen model names this function."""
    shape = len(weight.scales), weight.inputs
    with torch.inference_mode():
        matrix = Int8Weights.packed(weight, dtype, allocate)
    return _holding(matrix, shape[::-1] if is_transposed else shape, dtype, is_transposed)


def _holding(matrix: Matrix, shape: Sequence[int], dtype: torch.dtype, is_transposed: bool) -> FrozenWeight:
    with torch.inference_mode():
        made = without_storage(FrozenWeight, torch.empty(shape, dtype=dtype, device="meta"), torch.device("cpu"))
    made.matrix, made.is_transposed = matrix, is_transposed
    return made


class FrozenParameter(torch.nn.Parameter):
    """Any other parameter. Programs hold values that derive from it, so torch must count even a write to its `data`.

    A saved frozen model names this class.
    """

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        _DATA.__set__(self, new)
        torch.autograd.graph.increment_version(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return FrozenParameter, (self.detach(), False)


class FrozenWeight(torch.Tensor):
    """It has the stock shape and no memory. Products with it run our kernels, and other ops see a temporary copy."""

    matrix: Matrix
    is_transposed: bool

    def whole(self) -> torch.Tensor:
        """In inference mode, so that a write to it raises. It would be lost."""
        with torch.inference_mode(), as_plain_tensors():
            cells = self.matrix.unpacked().mT
            return (
                (cells.flatten(1).view(self.shape[::-1]).T if self.is_transposed else cells)
                .reshape(self.shape)
                .contiguous()
            )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The layout depends on the CPU, so it is not saved."""
        if isinstance(self.matrix, Int8Weights):
            return int8_weight, (self.matrix.quantised(), self.dtype, self.is_transposed)
        return frozen_weight, (self.whole().clone(), self.matrix.shape.groups, self.is_transposed)

    def __deepcopy__(self, memo: dict[int, Any]) -> FrozenWeight:
        return self

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is F.linear and not kwargs:
            result = _multiply(args[0], args[1], args[2] if args[2:] else None, False)
        elif op is torch.addmm and not kwargs and len(args) == 3:
            result = _multiply(args[1], args[2], args[0], True)
        elif op in (
            torch.Tensor.detach,
            _DATA.__get__,
            torch.Tensor.requires_grad_,
        ):  # PEFT calls the last as it switches
            result = args[0]
        elif op == _DATA.__set__:
            raise RuntimeError(FIXED)
        elif op in _READING_MEMORY:
            result = op(args[0].whole(), *args[1:], **kwargs)
        else:
            result = None
        if result is not None:
            return result
        if any(kind not in (cls, torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        with as_plain_tensors():
            return op(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(x, cls) for x in written_arguments(op, args, kwargs)):
            raise RuntimeError(FIXED)
        return op(*tree_map_only(cls, cls.whole, args), **tree_map_only(cls, cls.whole, kwargs))


_DATA: Any = torch.Tensor.data
_READING_MEMORY = (torch.Tensor.__repr__, torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__)


def _multiply(
    x: torch.Tensor, weight: FrozenWeight, bias: torch.Tensor | None, is_transposed: bool
) -> torch.Tensor | None:
    """None for what torch must handle, or refuse."""
    bias = bias.detach() if type(bias) is FrozenParameter else bias
    if type(weight) is not FrozenWeight or weight.is_transposed != is_transposed or not is_plain_inference(x, bias):
        return None
    matrix = weight.matrix
    dtype, (_, outputs, _, inputs) = weight.dtype, matrix.shape
    if weight.dim() != 2 or x.dtype != dtype or x.shape[-1:] != (inputs,) or (is_transposed and x.dim() != 2):
        return None
    if bias is not None and (bias.dtype, bias.shape) != (dtype, (outputs,)):
        return None
    if isinstance(matrix, Sparse):
        return spmm.sparse_linear(x, matrix.data, matrix.pattern, bias, None)
    if isinstance(matrix, Int8Weights):
        return int8.multiply(x, matrix, bias)
    return linear.multiply(x, matrix, bias)
