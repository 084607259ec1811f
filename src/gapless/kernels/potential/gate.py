"""Activations of scalars, and gates that scale the other irreps by them."""

from collections.abc import Callable

import torch

from ...jit import Builder, Value, exp, fma, kernel, maximum, minimum, where
from .groups import rows
from .plan import Gated

ATOMS = 16  # of a task


def _sigmoid(x: Value) -> tuple[Value, Value]:
    y = 1 / (1 + exp(minimum(80, -x)))
    return y, y * (1 - y)


def _silu(x: Value) -> tuple[Value, Value]:
    y, slope = _sigmoid(x)
    return x * y, fma(x, slope, y)


def _tanh(x: Value) -> tuple[Value, Value]:
    y = 2 * _sigmoid(2 * x)[0] - 1
    return y, 1 - y * y


def _shifted_softplus(x: Value) -> tuple[Value, Value]:
    """`log((1 + e**x) / 2)`. The logarithm is the series of `2 * atanh(z)`, and z is at most a third in size."""
    small = exp(-abs(x))
    z, series = (small - 1) / (small + 3), x * 0
    for power in range(4 * x.dtype.itemsize + 1, 0, -2):
        series = fma(series, z * z, 2 / power)
    return fma(z, series, maximum(0, x)), _sigmoid(x)[0]


def _is_positive(x: Value) -> Value:
    return (x > 0).to(x.dtype)


# Each gives the value and the slope.
_ACTIVATIONS: dict[str, Callable[[Value], tuple[Value, Value]]] = {
    "silu": _silu,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "shifted_softplus": _shifted_softplus,
    "abs": lambda x: (abs(x), _is_positive(x) - _is_positive(-x)),
    "relu": lambda x: (maximum(0, x), _is_positive(x)),
    "elu": lambda x: (where(x > 0, x, exp(x) - 1), exp(minimum(0, x))),
    "identity": lambda x: (x, x.k.vector(1, x.dtype)),
    "reciprocal": lambda x: (1 / x, -1 / (x * x)),
}


@kernel
def gate(k: Builder, entries: tuple[Gated, ...], dtype: torch.dtype, is_reverse: bool) -> None:
    """Writes `out`. In reverse, `out` is its gradient, and this adds to `x_grads`."""
    x, out, x_grads = rows(k, "x", dtype), rows(k, "out", dtype), k.pointer("x_grads", dtype)
    atoms, lanes = k.integer("atoms"), k.lanes(dtype)
    with k.tasks() as task, k.loop(task * ATOMS, minimum(task * ATOMS + ATOMS, atoms)) as atom:
        source, target, grads = x.at(atom).data, out.at(atom).data, x_grads + atom * x.row
        for entry in entries:
            with k.loop(0, entry.out.width, lanes) as channel:
                of_gate = entry.gate.offset + (0 if entry.is_shared else channel)
                value, slope = (y * entry.scale for y in _ACTIVATIONS[entry.activation](source.load(of_gate)))
                by_value = k.vector(0, dtype)
                for component in range(entry.out.dim):
                    of_out = channel + (entry.out.offset + component * entry.out.stride)
                    of_x = channel + (entry.x.offset + component * entry.x.stride) if entry.x else None
                    gated = k.vector(1, dtype) if of_x is None else source.load(of_x)
                    if not is_reverse:
                        target.store(of_out, gated * value)
                        continue
                    by_value = fma(target.load(of_out), gated, by_value)
                    if of_x is not None:
                        grads.store(of_x, target.load(of_out) * value)
                if is_reverse:
                    grads.store(of_gate, fma(by_value, slope, grads.load(of_gate)))
