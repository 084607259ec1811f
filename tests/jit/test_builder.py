import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gapless.dtypes import compute_dtype
from gapless.jit import Matrix, exp, kernel, routine
from gapless.jit.tiles import load_tile, multiply, new_tile, store_tile


@kernel
def apply(k, source, target, function):
    x, out, size = k.pointer("x", source), k.pointer("out", target), k.integer("size")
    with k.tasks():
        for at, count in k.strips(size, k.lanes(source)):
            out.store(at, function(x.load(at, count)), count)


def applied(function, x, dtype=None):
    out = torch.full((len(x) + 1,), 7, dtype=dtype or x.dtype)
    apply(x.dtype, out.dtype, function).launch(1, 0, x=x, out=out, size=len(x))
    assert out[-1] == 7
    return out[:-1]


def same(x):
    return x


@pytest.mark.parametrize(("dtype", "reach"), [(torch.float32, 87), (torch.float64, 708)])
def test_exp_is_within_three_units_in_the_last_place(dtype, reach):
    x = torch.cat([torch.linspace(-reach, reach, 20001, dtype=dtype), torch.randn(20001, dtype=dtype)])
    exact = torch.tensor([math.exp(value) for value in x.tolist()], dtype=torch.float64)
    assert (applied(exp, x) / exact - 1).abs().max() < 3 * torch.finfo(dtype).eps
    edges = applied(exp, torch.tensor([0, -math.inf, -1e30, math.inf, 1e30, math.nan], dtype=dtype))
    assert edges[:5].tolist() == [1, 0, 0, math.inf, math.inf] and edges[5].isnan()


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_halves_convert_exactly_as_torch_does(half):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half)
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(applied(same, every, torch.float32), every.float(), **exact)
    ties = (every[1:].double() + every[:-1].double()).div(2).float()
    wide = torch.cat([ties, torch.randint(-(2**31), 2**31, (99999,), dtype=torch.int32).view(torch.float32)])
    torch.testing.assert_close(applied(same, wide, half), wide.to(half), **exact)


@kernel
def product(k, dtype):
    a, b, c = (Matrix(k.pointer(n, dtype), k.integer(f"{n}_row"), k.integer(f"{n}_column")) for n in "abc")
    rows, depth, columns = map(k.integer, ("rows", "depth", "columns"))
    left, right, sums = (new_tile(k, dtype, 70, 70) for _ in range(3))
    with k.tasks():
        load_tile(k, left, a, rows, depth)
        load_tile(k, right, b, depth, columns)
        multiply(k, sums, left, right, rows, depth, columns, False)
        store_tile(k, c, sums, rows, columns)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@given(st.tuples(*[st.integers(0, 70)] * 3), st.tuples(*[st.sampled_from(["rows", "columns", "neither"])] * 3))
def test_tiles_multiply_matrices_of_any_size_and_stride(dtype, sizes, orders):
    def matrix(rows, columns, order):
        x = torch.randint(-2, 3, (rows, columns, 2)).to(dtype)[..., 0]  # small integers: every sum is exact
        return {"rows": x.contiguous(), "columns": x.T.contiguous().T, "neither": x}[order]

    m, k, n = sizes
    operands = dict(zip("abc", map(matrix, (m, k, m), (k, n, n), orders), strict=True))
    strides = {
        f"{name}_{side}": x.stride(d) for name, x in operands.items() for d, side in enumerate(("row", "column"))
    }
    product(dtype).launch(1, 0, rows=m, depth=k, columns=n, **operands, **strides)
    wide = compute_dtype(dtype)
    assert torch.equal(operands["c"], (operands["a"].to(wide) @ operands["b"].to(wide)).to(dtype))


def test_a_routine_is_emitted_once_for_each_set_of_constants():
    emitted = []

    @routine
    def add(k, out, at, amount):
        emitted.append(amount)
        out[at] = out[at] + amount

    @kernel
    def count(k):
        out = k.pointer("out", torch.int64)
        with k.tasks() as task:
            for amount in (1, 10, 1):
                add(k, out, task, amount)

    out = torch.zeros(1000, dtype=torch.int64)
    count().launch(1000, 1e9, out=out)
    assert emitted == [1, 10] and (out == 12).all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x if x > 0 else -x, "k.when"),
        (lambda x: x == 0, "equals"),
        (lambda x: x + x.to(torch.float64), "Convert"),
        (lambda x: x.to(torch.int32) * 0.5, "Convert"),
        (lambda x: x >> 1, "not defined"),
    ],
)
def test_mistakes_in_a_kernel_are_caught_while_it_is_written(mistake, message):
    with pytest.raises(TypeError, match=message):
        applied(mistake, torch.zeros(3))


def test_a_launch_refuses_memory_that_the_kernel_cannot_use():
    copy, good, freed = apply(torch.float32, torch.float32, same), torch.zeros(4), torch.zeros(4)
    freed.untyped_storage().resize_(0)
    for bad in (good.half(), good.to("meta"), freed):
        with pytest.raises((TypeError, ValueError), match=" x "):
            copy.launch(1, 0, x=bad, out=good, size=4)
