"""Each kernel on a tensor of more than 2^31 elements, whose last rows must get what they would get alone."""

import os

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gapless as gl
from gapless import equivariant as eq
from gapless.kernels import dropout, matmul, segment, window
from gapless.kernels.attention import attention
from tests.pruned import with_zeros

MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 0
pytestmark = [pytest.mark.long, pytest.mark.skipif(MEMORY < 16 << 30, reason="it needs 16 GiB of memory")]
WIDTH, ITEM = 2048, 8
ROWS = 2**31 // WIDTH + 2 * ITEM


def large(dtype=torch.bfloat16):
    """Only its last item is written, so the rest takes no memory."""
    x = torch.empty(ROWS, WIDTH, dtype=dtype)
    x[-ITEM:] = torch.randn(ITEM, WIDTH)
    return x


def offsets(x):
    return torch.arange(0, len(x) + 1, ITEM)


def attend(x):
    heads = x.view(len(x), -1, 64)
    return attention(heads, heads, heads, offsets(x), offsets(x))


def scores(x):
    return matmul.matmul(x[:, None], x[:, None], offsets(x), None, offsets(x), False, False, len(x) * ITEM)


def unfold(x):
    sizes = torch.full((len(x) // ITEM, 1), ITEM)
    return window.unfold(x, window.Geometry(sizes, sizes, [1], [1], [0], [1], len(x), len(x)))


def seeded(make):
    def run(x):
        torch.manual_seed(0)
        return make()(x)

    return run


def sparse(columns, rows):
    return gl.sparse.SparseLinear.from_dense(with_zeros(nn.Linear(columns, rows), 0.02).bfloat16())


OPS = {
    "sum": lambda x: gl.from_packed(x, offsets(x)).sum(1),
    "softmax": lambda x: segment.softmax(x, offsets(x)),
    "cumsum": lambda x: segment.cumsum(x, offsets(x)),
    "dropout": lambda x: dropout.dropout(x, 1e-12),
    "attention": attend,
    "matmul": scores,
    "unfold": unfold,
    "sparse layers": seeded(lambda: nn.Sequential(sparse(WIDTH, 64), sparse(64, WIDTH))),
    "tensor product": lambda x: eq.ElementwiseTensorProduct(f"{WIDTH}x0e", f"{WIDTH}x0e")(x, x),
}


@torch.no_grad()
def test_the_last_item_gets_what_it_gets_alone():
    """One test, so that parallel workers don't hold several such tensors at once."""
    for name, op in OPS.items():
        x = large(torch.float32 if name == "tensor product" else torch.bfloat16)
        alone, found = op(x[-ITEM:].clone()), op(x)
        assert_close(
            found[-len(alone) :].clone(), alone, rtol=2**-6, atol=2**-6, msg=lambda text, name=name: f"{name}: {text}"
        )
        del x, found
