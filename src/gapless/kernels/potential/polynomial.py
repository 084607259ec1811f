"""MACE's symmetric contraction, with the weights multiplied into the coefficients for each element."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from ...jit import Builder, Pointer, Value, described_kernel, routine
from ..contraction.cpu.immediates import add_product
from .groups import Groups, rows
from .plan import Polynomial


@dataclass
class _Monomial:
    """A node of Horner's scheme. Each child has one more factor."""

    terms: dict[int, int] = field(default_factory=dict)  # for each output, the number of its coefficient
    children: dict[int, _Monomial] = field(default_factory=lambda: defaultdict(_Monomial))


def _tree(plan: Polynomial, outputs: range) -> _Monomial:
    root = _Monomial()
    for number, (monomial, output) in enumerate(plan.terms):
        if output in outputs:
            node = root
            for variable in monomial:
                node = node.children[variable]
            node.terms[output] = number
    return root


@described_kernel
def polynomial(k: Builder, plan: Polynomial, dtype: torch.dtype, is_reverse: bool) -> None:
    """Writes `out`. In reverse, `out` is its gradient, and this adds to `x_grads`.

    Each vector of channels has its coefficients together. They serve all atoms of a group while they are in L1.
    """
    k.is_tidy = True
    groups, x, out, x_grads = Groups(k, dtype), rows(k, "x", dtype), rows(k, "out", dtype), k.pointer("x_grads", dtype)
    with k.tasks() as number:
        group = groups[number]
        with k.loop(0, plan.width, k.lanes(dtype)) as channel, k.loop(group.first, group.first + group.size) as atom:
            coefficients = group.weights + channel * len(plan.terms)
            source, target = x.at(atom, channel).data, out.at(atom, channel).data
            if is_reverse:
                _differentiate(k, x_grads + (atom * x.row + channel), source, target, coefficients, plan)
            else:
                _evaluate(k, target, source, coefficients, plan)


@routine
def _evaluate(k: Builder, out: Pointer, x: Pointer, coefficients: Pointer, plan: Polynomial) -> None:
    lanes, variables = k.lanes(x.dtype), [x.load(offset) for offset in plan.inputs]

    def value_of(node: _Monomial) -> Value | None:
        total = next((coefficients.load(number * lanes) for number in node.terms.values()), None)
        for variable, child in node.children.items():
            total = add_product(total, variables[variable], value_of(child))  # type: ignore[arg-type]
        return total

    for output, offset in enumerate(plan.outputs):
        value = value_of(_tree(plan, range(output, output + 1)))
        out.store(offset, k.vector(0, x.dtype) if value is None else value)


@routine
def _differentiate(
    k: Builder, x_grads: Pointer, x: Pointer, out_grads: Pointer, coefficients: Pointer, plan: Polynomial
) -> None:
    """Weighted by their gradients, all outputs are one polynomial."""
    lanes, variables = k.lanes(x.dtype), [x.load(offset) for offset in plan.inputs]
    weights, grads = [out_grads.load(offset) for offset in plan.outputs], [x_grads.load(at) for at in plan.inputs]

    def visit(node: _Monomial, product: Value | None) -> Value:
        """Returns the value of the node's polynomial. `product` is that of the factors above it."""
        total = None
        for output, number in node.terms.items():
            total = add_product(total, weights[output], coefficients.load(number * lanes))
        for variable, child in node.children.items():
            inner = visit(child, add_product(None, product, variables[variable]) if child.children else None)
            grads[variable] = add_product(grads[variable], product, inner)
            total = add_product(total, variables[variable], inner)
        return total  # type: ignore[return-value]

    visit(_tree(plan, range(len(plan.outputs))), None)
    for offset, grad in zip(plan.inputs, grads, strict=True):
        x_grads.store(offset, grad)
