"""What a ragged tensor says about itself, and conversions out of it."""

from typing import Any

import torch

from ...torch_private import (
    TENSOR_ATTRIBUTES,
    TENSOR_QUESTIONS,
    as_plain_tensors,
    is_compiler_asking,
    mask_is_left_aligned,
)
from .. import strides
from ..dispatch import SELF_CONTAINED, Op, getters, mixes_items, named, rule, setters
from ..numbers import for_the_program
from ..tensor import RaggedTensor, host_lengths, items_of, shape_of
from ..watch import inside

_ATTRIBUTES = (
    "dtype device layout requires_grad grad_fn is_leaf retains_grad output_nr itemsize nbytes name names is_cpu "
    "is_cuda is_meta is_mps is_xpu is_xla is_nested is_sparse is_sparse_csr is_mkldnn is_quantized grad_dtype "
    + TENSOR_ATTRIBUTES
)
_QUESTIONS = (
    "is_floating_point is_complex is_signed is_conj is_neg is_inference is_pinned is_shared element_size "
    "get_device has_names record_stream result_type __dir__ __dlpack_device__"
)
ABOUT_THE_TENSOR = frozenset(
    getters(_ATTRIBUTES + " grad")
    + setters(_ATTRIBUTES + " grad")
    + named(f"{_QUESTIONS} {TENSOR_QUESTIONS} requires_grad_ retain_grad register_hook")
)
SELF_CONTAINED.update(getters(_ATTRIBUTES + " ndim"), named("dim is_floating_point numel"))
_OF_ALL_VALUES = "numel nelement __bool__ __int__ __float__ __index__ __complex__ item is_nonzero __contains__"


@rule(*getters(_ATTRIBUTES), *setters(_ATTRIBUTES), _QUESTIONS, TENSOR_QUESTIONS, _OF_ALL_VALUES)
def of_values(op: Op, *args: Any, **kwargs: Any) -> Any:
    """The packed values have the same answer. `numel` counts real elements."""
    with as_plain_tensors():
        return op(*args, **kwargs)


@rule("is_contiguous")
def is_contiguous(op: Op, x: RaggedTensor, memory_format: Any = None) -> bool:
    return strides.is_contiguous(x)


@rule(*getters("shape"), torch.Tensor.size)
def size(op: Op, x: RaggedTensor, dim: int | None = None) -> Any:
    """For `torch.Tensor.size(x)`. The batch's own attributes are quicker."""
    with inside(False):
        return x.size(dim)


@rule(*getters("ndim"), "dim ndimension")
def rank(op: Op, x: RaggedTensor) -> int:
    return of_values(op, x) if is_compiler_asking() else len(x._form.dims)


@rule("__len__")
def length(op: Op, x: RaggedTensor) -> int:
    return int(for_the_program(shape_of(x)[0]))


@rule("is_same_size")
def is_same_size(op: Op, x: torch.Tensor, other: torch.Tensor) -> bool:
    if not (isinstance(x, RaggedTensor) and isinstance(other, RaggedTensor)) or x.shape != other.shape:
        return False
    return x._form.batch_dim == other._form.batch_dim and torch.equal(host_lengths(x), host_lengths(other))


@rule("equal allclose")
def compare(op: Op, x: torch.Tensor, other: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    if op in (torch.equal, torch.Tensor.equal):
        return is_same_size(op, x, other) and bool((x == other).all())
    return bool(torch.isclose(x, other, *args, **kwargs).all())


@rule("tolist")
def tolist(op: Op, x: RaggedTensor) -> list[Any]:
    """Nested lists of the items' own lengths."""
    if x._form.batch_dim:
        raise mixes_items(op, "needs the batch dim first")
    return [item.tolist() for item in items_of(x)]


@rule("numpy __array__ __dlpack__ stride as_strided as_strided_ resize_ resize_as_ set_ to_sparse to_dense")
@rule("data_ptr const_data_ptr untyped_storage storage storage_offset")
def no_dense_memory(op: Op, *args: Any, **kwargs: Any) -> Any:
    if is_compiler_asking():
        return of_values(op, *args, **kwargs)
    raise mixes_items(op, "needs a batch laid out densely in memory. A ragged one's memory is its .values()")


@rule(mask_is_left_aligned)
def decline_nested_fast_path(op: Op, *args: Any) -> bool:
    return False
