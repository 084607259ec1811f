"""A formula's kernel against its reference."""

import math

import pytest
import torch
from torch.testing import assert_close

from gapless.kernels.rowwise import Formula, Operand, Recipe, apply, reference
from gapless.kernels.rowwise.cpu import pool_launch, rowwise_launch

A, B, C = (Formula("read", (), n) for n in range(3))


def run(formula, operands, rows=None):
    """The operands are `(rows, *shape)`, with any strides. `rows` says which of the first one's are read."""
    described = [
        Operand(x.dtype, x.stride(0), x.stride()[1:], n == 0 and rows is not None) for n, x in enumerate(operands)
    ]
    out = torch.empty(operands[-1].shape)
    recipe = Recipe(formula, tuple(described), out.shape[1:], out.dtype, out.stride(0))
    rowwise_launch(recipe, len(out))(*[rows] * (rows is not None), *operands, out)
    return out


def check_formula(width):
    table, strided = torch.randn(9, 2, width), torch.randn(5, 2, 2 * width)[..., ::2]
    shared, rows = torch.randn(width).expand(5, 2, width), torch.randint(9, (5,))
    joined = Formula("cat", (apply("neg", A), B), width // 3)
    weight = apply("exp", apply("sub", joined, Formula("amax", (joined,), width)))
    formula = apply("mul", apply("div", weight, Formula("sum", (weight,), width)), C)
    assert_close(
        run(formula, [table, strided, shared], rows), reference.evaluate(formula, [table[rows], strided, shared])
    )


def check_pool(width, how):
    x, lengths = torch.randn(604, width), [1, 600, 3]
    recipe, out = (
        Recipe(apply("abs", A), (Operand(x.dtype, width, (1,), False),), (width,), x.dtype, width),
        x[:3].clone(),
    )
    pool_launch(recipe, how, torch.tensor([0, 1, 601, 604]))(x, out)
    assert_close(out, torch.stack([getattr(torch, how)(item.abs(), 0) for item in x.split(lengths)]))


@pytest.mark.parametrize("width", [1, 7, 64, 131])
def test_reductions_concatenation_and_every_way_to_read(width):
    check_formula(width)


@pytest.mark.parametrize("how", ["sum", "mean", "amax"])
def test_pooling(how):
    check_pool(139, how)


@pytest.mark.parametrize("op", reference.POINTWISE)
def test_each_op_at_ordinary_and_special_values(op):
    special = torch.tensor([0, 1e-20, -1e-6, 0.2499, 0.25, 30, -30, 200, -200, math.nan])
    values = torch.cat([torch.linspace(-9, 9, 500), special])
    count = 3 if op == "where" else 2 if op in ("add", "sub", "mul", "div", "maximum", "minimum") else 1
    operands = [x[None] for x in (values, values.flip(0), values.roll(3))[:count]]
    formula = apply(op, *(A, B, C)[:count])
    assert_close(run(formula, operands), reference.evaluate(formula, operands), rtol=2e-6, atol=2e-6, equal_nan=True)
