"""Ops that treat each element alone."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...kernels import tokenwise
from ...kernels.dropout import dropout
from ...torch_private import as_plain_tensors
from ..align import align, expanded
from ..dispatch import (
    BROADCASTING,
    ELEMENTWISE,
    OPERATORS,
    SELF_CONTAINED,
    Op,
    getters,
    mixes_items,
    name_of,
    named,
    rule,
)
from ..form import STATIC
from ..rearrange import make_static
from ..sizes import Length, as_int
from ..tensor import RaggedTensor, mark, marked, stored

_FUNCTIONS = """
    abs absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin
    asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor
    ceil clamp clamp_max clamp_min clip complex conj conj_physical copysign cos cosh deg2rad digamma div divide
    eq erf erfc erfinv exp exp2 expm1 fix float_power floor floor_divide fmax fmin fmod frac frexp gcd ge greater
    greater_equal gt heaviside hypot i0 igamma igammac isclose isfinite isinf isnan isneginf isposinf isreal lcm
    ldexp le lerp less less_equal lgamma log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not
    logical_or logical_xor logit lt masked_fill maximum minimum mul multiply mvlgamma nan_to_num ne neg negative
    nextafter not_equal polar polygamma positive pow rad2deg reciprocal remainder resolve_conj resolve_neg round
    rsqrt rsub sgn sigmoid sign signbit sin sinc sinh sqrt square sub subtract tan tanh true_divide trunc xlogy
    real imag copy fill zero bernoulli poisson normal uniform exponential geometric log_normal cauchy random
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 rrelu selu silu
    softplus softshrink softsign tanhshrink threshold alpha_dropout
    airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t chebyshev_polynomial_u
    chebyshev_polynomial_v chebyshev_polynomial_w entr erfcx expit gammainc gammaincc gammaln hermite_polynomial_h
    hermite_polynomial_he i0e i1 i1e laguerre_polynomial_l legendre_polynomial_p log_ndtr modified_bessel_i0
    modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 multigammaln ndtr ndtri psi scaled_modified_bessel_k0
    scaled_modified_bessel_k1 shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u
    shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w spherical_bessel_j0 xlog1py zeta
"""
_SPECIAL = "eq ne lt le gt ge neg pos abs invert"


def _spelled(pattern: str, names: str) -> str:
    return " ".join(pattern.format(name) for name in names.split())


ELEMENTWISE.update(
    named(" ".join((_FUNCTIONS, _spelled("__{0}__ __r{0}__", OPERATORS), _spelled("__{}__", _SPECIAL)))),
    getters("real imag data"),
)
_IN_PLACE = named(" ".join((_spelled("{}_", _FUNCTIONS), _spelled("__i{}__", OPERATORS))))
BROADCASTING.update(ELEMENTWISE, _IN_PLACE, named("where"))


@rule(*ELEMENTWISE)
def pointwise(op: Op, *args: Any, **kwargs: Any) -> Any:
    form, aligned = align(name_of(op).strip("_"), _broadcastable((*args, *kwargs.values())))
    result = _on_values(op, aligned, args, kwargs)
    return result if result is NotImplemented else marked(result, form)


def _broadcastable(operands: Sequence[Any]) -> Sequence[Any]:
    """A ragged dim whose lengths are all 1, as in `x[:, :1]`, becomes static where it meets another batch's sizes."""
    forms = [x._form for x in operands if isinstance(x, RaggedTensor)]
    if len(forms) < 2 or not any(1 in form.layout.longest for form in forms):
        return operands
    if len({form.layout.batch for form in forms}) > 1:
        return operands
    is_one: dict[int, list[bool]] = defaultdict(list)  # by dim, counted from the end
    for x in (x for x in operands if isinstance(x, RaggedTensor)):
        layout, dims = x._form
        for dim, axis in enumerate(dims, start=-len(dims)):
            if axis >= 0:
                is_one[dim].append(bool((layout.lengths(axis) == 1).all()))
            elif axis == STATIC:
                is_one[dim].append(x.size(dim) == 1)

    def with_static_ones(x: Any) -> Any:
        for dim in (dim for dim, found in is_one.items() if not all(found)):
            size = x.size(dim) if isinstance(x, RaggedTensor) and x.dim() >= -dim else None
            if isinstance(size, Length) and (size.each == 1).all():
                x = make_static(x, dim + x.dim(), 1)
        return x

    return list(map(with_static_ones, operands))


def _on_values(op: Op, aligned: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """NotImplemented if a ragged size, which is a tensor by now, stands where the op takes only a number."""
    try:
        with as_plain_tensors():
            return op(*aligned[: len(args)], **dict(zip(kwargs, aligned[len(args) :], strict=True)))
    except (TypeError, RuntimeError):
        if any(isinstance(given, Length) for given in (*args, *kwargs.values())):
            return NotImplemented
        raise


@rule(*_IN_PLACE)
def in_place(op: Op, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, RaggedTensor):
        raise mixes_items(op, "would write a ragged batch into a dense tensor. Write `a = a + x`, not `a += x`")
    form, (_, *aligned) = align(name_of(op).strip("_"), _broadcastable((x, *args, *kwargs.values())))
    if form != x._form:
        raise mixes_items(op, "would have to give its first operand more dims, which can't be done in place")
    return NotImplemented if _on_values(op, [x, *aligned], (x, *args), kwargs) is NotImplemented else x


@rule("fill fill_ masked_fill masked_fill_")
def fill(op: Op, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """These take their value as a number, so a ragged size needs another op."""
    writes, (*mask, value) = name_of(op).endswith("_"), (*args, *(kwargs[name] for name in sorted(kwargs)))
    if not isinstance(value, Length):
        return (in_place if writes else pointwise)(op, x, *args, **kwargs)
    like = next(operand for operand in (x, *mask) if isinstance(operand, RaggedTensor))
    lengths = value.as_operand(x, like.dim(), like._form.batch_dim)
    result = torch.where(mask[0] if mask else torch.tensor(True, device=x.device), lengths.to(x.dtype), x)
    return x.copy_(result) if writes else result


@rule(F.relu)
def relu(op: Op, x: RaggedTensor, inplace: bool = False) -> torch.Tensor:
    with as_plain_tensors():
        if inplace:
            return x.relu_()
        return mark(tokenwise.relu(x) if tokenwise.is_large_inference(x) else x.relu(), x._form)


ELEMENTWISE.remove(F.relu)
SELF_CONTAINED.update((F.relu, F.dropout))


@rule("where")
def where(op: Op, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        return torch.nonzero(*args, *kwargs.values(), as_tuple=True)
    return pointwise(op, *args, **kwargs)


@rule(
    "to type type_as float double half bfloat16 long int short char byte bool cfloat cdouble cpu cuda xpu clone "
    "detach contiguous pin_memory empty_like zeros_like ones_like rand_like randn_like randint_like"
)
def convert(op: Op, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Only the first operand has a shape that matters; any other lends its dtype or device."""
    if kwargs.get("memory_format") not in (None, torch.preserve_format):
        kwargs["memory_format"] = torch.contiguous_format
    with as_plain_tensors():
        result = op(x, *map(as_int, args), **kwargs)
    return mark(result, x._form) if isinstance(x, RaggedTensor) and type(result) is torch.Tensor else result


@rule("full_like")
def full_like(op: Op, x: RaggedTensor, fill_value: Any, **kwargs: Any) -> torch.Tensor:
    if isinstance(fill_value, Length):
        return torch.empty_like(x, **kwargs).fill_(fill_value)
    return convert(op, x, fill_value, **kwargs)


@rule("isin bucketize")
def look_up(op: Op, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The other operand is a table, not something to broadcast against."""
    if not isinstance(x, RaggedTensor) or any(isinstance(a, RaggedTensor) for a in (*args, *kwargs.values())):
        return NotImplemented
    return mark(op(stored(x), *args, **kwargs), x._form)


@rule("broadcast_tensors")
def broadcast_tensors(op: Op, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    operands = _broadcastable(tensors)
    form, _ = align("broadcast", operands)
    return tuple(mark(stored(x), form) for x in op(*(expanded("broadcast", x, form) for x in operands)))


@rule("prelu")
def prelu(op: Op, x: RaggedTensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.where(x > 0, x, x * weight.view(-1, *[1] * (x.dim() - 2)).to(x.dtype))


@rule(F.dropout, torch.dropout, torch.dropout_)
def drop(
    op: Op, x: RaggedTensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> torch.Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not (training and train and p):
        return x
    result = mark(dropout(stored(x), p), x._form)
    return x.copy_(result) if inplace or op is torch.dropout_ else result


@rule("dropout1d dropout2d dropout3d")
def drop_channels(op: Op, x: RaggedTensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if x._form.batch_dim or x.dim() != int(name_of(op)[-2]) + 2:
        return NotImplemented
    keep = F.dropout(x.new_ones((*x.shape[:2], *[1] * (x.dim() - 2))), p, training)
    return x.mul_(keep) if inplace else x * keep
