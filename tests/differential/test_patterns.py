"""Sparse layers with random patterns against the dense layer. `GAPLESS_CASES=24000` runs that many."""

import copy
import random

import pytest
import torch
from torch import nn

from gapless.kernels import spmm
from gapless.sparse import SparseConv2d, SparseLinear
from tests.differential.seeds import seeds
from tests.pruned import random_mask

TOLERANCES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.bfloat16: 2e-2}  # of each entry's own terms
PATTERNS = ["unstructured"] * 3 + ["blocks"] * 3 + ["stray", "shifted", "band", "lines", "uneven", "zero", "dense"]
TOKENS = [0, 1, 1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 24, 25, 31, 32, 33, 48, 49, 63, 64, 65, 96, 127, 128, 129, 200, 257]


def draw_size(rng):
    return rng.choice([rng.randint(1, 8), rng.randint(1, 40), rng.randint(1, 40), 16 * rng.randint(1, 5)])


def draw_linear(rng):
    sizes = [draw_size(rng), draw_size(rng)]
    if rng.random() < 0.1:  # several slabs of columns, or several bands of rows
        sizes[rng.randrange(2)] = rng.randint(100, 1100)
    tokens = rng.choice([*TOKENS, *rng.sample(range(140), 10)])
    leading = rng.choice(
        [(tokens,), (tokens,), (1, tokens), (2, tokens // 2), (tokens // 6, 3, 2), ()][: 5 + tokens % 2]
    )
    return {"in_features": sizes[0], "out_features": sizes[1]}, (*leading, sizes[0])


def draw_convolution(rng):
    groups, size = rng.choice([1, 1, 1, 2, 3]), rng.choice([(1, 1), (3, 3), (2, 3)])  # each size is another kernel
    stride, dilation, padding = (
        (rng.choice(among), rng.choice(among)) for among in ([1, 1, 2, 3], [1, 1, 2], [0, 0, 1, 2])
    )
    options = {
        "in_channels": groups * rng.randint(1, 12),
        "out_channels": groups * rng.randint(1, 12),
        "kernel_size": size,
        "stride": stride,
        "padding": rng.choice([padding, padding, "valid", "same" if stride == (1, 1) else 0]),
        "dilation": dilation,
        "groups": groups,
        "padding_mode": rng.choice(["zeros"] * 5 + ["reflect", "replicate", "circular"]),
    }
    extent = [max(gap * (n - 1) + 1, 3) + rng.randint(0, 12) for n, gap in zip(size, dilation, strict=True)]
    return options, (*rng.choice([(), (0,), (1,), (1,), (2,), (2,), (3,)]), options["in_channels"], *extent)


def draw_mask(rng, kind, rows, columns):
    density = rng.choice([0.01, 0.05, 0.1, 0.2, 0.3, 0.35, 0.5, 0.9])
    block = [rng.choice([1, 2, 4, 8, 16, 32, rng.randint(1, 9), whole]) for whole in (rows, columns)]
    scattered, blocks = random_mask((rows, columns), density), random_mask((rows, columns), density, block)
    diagonal = torch.arange(columns) - torch.arange(rows)[:, None] - rng.randint(-3, 3)
    return {
        "unstructured": lambda: scattered,
        "blocks": lambda: blocks,
        "stray": lambda: blocks ^ (torch.rand(rows, columns) < 2 / (rows * columns)),
        "shifted": lambda: blocks.roll((rng.randrange(4), rng.randrange(4)), (0, 1)),
        "band": lambda: diagonal.abs() <= rng.randint(0, 5),
        "lines": lambda: scattered & (torch.rand(rows, 1) < 0.6) & (torch.rand(columns) < 0.6),
        "uneven": lambda: torch.rand(rows, columns) < 1.2 * torch.rand(rows, 1) ** 6,
        "zero": lambda: scattered & False,
        "dense": lambda: scattered | True,
    }[kind]()


def draw_tensor(rng, shape, dtype):
    """Contiguous, or with its dims in another order, gaps between its entries, an offset or a repeated dim."""
    if rng.random() < 0.4:
        return torch.randn(shape).to(dtype)
    dims = range(len(shape))
    order = rng.choice([list(dims), rng.sample(dims, len(shape)), [0, 2, 3, 1] if len(shape) == 4 else list(dims)])
    cuts = [slice(rng.choice([0, 0, 1]), None, rng.choice([1, 1, 1, 2])) for _ in dims]
    memory = torch.randn([cut.start + cut.step * shape[dim] for dim, cut in zip(order, cuts, strict=True)]).to(dtype)
    x = memory[tuple(cuts)].permute([order.index(dim) for dim in dims])
    return x.narrow(rng.choice(dims), 0, 1).expand(shape) if x.numel() and rng.random() < 0.1 else x


def results(layer, x, grad):
    with torch.no_grad():
        inferred = layer(x)
    x = x.detach().requires_grad_()
    out = layer(x)
    out.backward(grad)
    found = {"inference": inferred, "output": out.detach(), "x": x.grad, "weight": layer.weight.grad.clone()}
    return found if layer.bias is None else found | {"bias": layer.bias.grad}


def check(rng, case, monkeypatch):
    is_linear, dtype = rng.random() < 0.75, rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16])
    options, shape = (draw_linear if is_linear else draw_convolution)(rng)
    kind, forced = rng.choice(PATTERNS), rng.random() < 0.8
    dense = (nn.Linear if is_linear else nn.Conv2d)(**options, bias=rng.random() < 0.6, dtype=dtype)
    mask = draw_mask(rng, kind, *dense.weight.flatten(1).shape).view(dense.weight.shape)
    dense.weight.data = ((torch.rand(mask.shape) + 0.1).copysign(torch.randn(mask.shape)) * mask).to(dtype)
    x = draw_tensor(rng, shape, dtype)
    case |= {"layer": dense, "dtype": dtype, "pattern": kind, "x": shape, "strides": x.stride(), "forced": forced}
    if forced:  # most matrices of this size would run dense
        monkeypatch.setattr(spmm, "prefers_dense", lambda *_: False)
    sparse, dense = (SparseLinear if is_linear else SparseConv2d).from_dense(dense), dense.double()
    squared = copy.deepcopy(dense)
    for parameter in squared.parameters():
        parameter.data.square_()
    grad = draw_tensor(rng, dense(x.double()).shape, dtype)
    found, expected = results(sparse, x, grad), results(dense, x.double(), grad.double())
    variances = results(squared, x.double().square(), grad.double().square())
    for each in (expected, variances):
        each["weight"] *= mask
    for name, exact in expected.items():
        assert (found[name].shape, found[name].dtype) == (exact.shape, dtype), name
        wrong = ~((found[name] - exact).abs() <= TOLERANCES[dtype] * (variances[name].sqrt() + exact.abs()))
        assert not wrong.any(), f"{name}: {found[name][wrong]} should be {exact[wrong]}"


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", seeds(8))
def test_a_random_pattern_matches_the_dense_layer(seed, monkeypatch, threads):
    rng = random.Random(seed)
    case = {"threads": rng.choice([1] * 8 + [2, 3])}
    torch.default_generator.manual_seed(seed)
    threads(case["threads"])
    try:
        check(rng, case, monkeypatch)
    except Exception as error:
        error.add_note(f"GAPLESS_FIRST_SEED={seed} GAPLESS_CASES=1: {case}")
        raise
