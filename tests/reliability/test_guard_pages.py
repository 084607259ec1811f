"""Every CPU kernel against guard pages, at the sizes around its vectors and tiles. Results are checked too."""

import functools
import importlib
import itertools
import pkgutil
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gapless as gl
from gapless import equivariant as eq
from gapless import kernels
from gapless.jit import current_target
from gapless.jit.kernel import Generator
from gapless.kernels import dropout, matmul, paged, segment
from gapless.kernels.attention import attention
from gapless.kernels.attention.cpu.steps import tiling
from gapless.kernels.attention.plan import Variant
from gapless.kernels.contraction import cpu as contraction
from gapless.kernels.matmul.cpu import block_size
from gapless.kernels.spmm.cpu.walk import sizes_for
from tests import guards
from tests.kernels.test_attention import assert_same, by_torch, operands
from tests.kernels.test_guard_pages_sample import forget_launches
from tests.kernels.test_int8 import check_int8
from tests.kernels.test_linear import EPILOGUES, check_general, check_linear, check_widened
from tests.kernels.test_operators import SEGMENT_OPS
from tests.kernels.test_paged import check_paged
from tests.kernels.test_rowwise import check_formula, check_pool
from tests.kernels.test_spmm import check_product
from tests.oracle import assert_matches_items, offsets_of, randn
from tests.pruned import assert_matches_dense, check_read, random_mask, with_zeros

pytestmark = [pytest.mark.long, pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")]
LANES = current_target().vector_bytes // 4


def around(*sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)})


def of_attention():
    for dtype, dim in itertools.product((torch.float32, torch.bfloat16), (1, LANES - 1, 2 * LANES, 2 * LANES + 1)):
        tiles = [size for n in (1, 2) for size in tiling(current_target(), Variant(dtype, dim, dim, None, False), n)]
        sizes, near = around(1, 6, LANES, 2 * LANES, *tiles), 1e-4 if dtype == torch.float32 else 2**-4
        for queries, keys in zip(sizes, sizes[3:] + sizes[:3], strict=True):
            inputs = operands([queries], [keys], heads=1, key_heads=1, dim=dim, value_dim=dim, dtype=dtype)
            bias, window = torch.randn(1, 1, queries, keys).requires_grad_(), (None, None) if keys % 2 else (37, 70)
            ours = attention(*inputs, offsets_of([queries]), offsets_of([keys]), window=window, bias=bias)
            assert_same(ours, by_torch(*inputs, [queries], [keys], window, bias), inputs, rtol=near, atol=near)


def of_segments():
    for channels, dtype in itertools.product(around(2, LANES, 4 * LANES), (torch.float32, torch.bfloat16)):
        for size, op in itertools.product(around(1, LANES, 256), SEGMENT_OPS.values()):
            x, offsets = (
                (torch.randint(-8, 9, (size + 1, channels)) / 4).to(dtype).requires_grad_(),
                offsets_of([1, size]),
            )
            ours, near = op(segment, x, offsets), 64 * torch.finfo(dtype).eps
            assert_close(
                ours, op(segment.reference, x.double(), offsets).to(dtype), rtol=near, atol=near, equal_nan=True
            )
            ours.sum().backward()
    for size in around(1, LANES, 1024, 32 * 1024):
        assert set(dropout.dropout(torch.ones(size), 0.5).tolist()) <= {0, 2}


def of_products_of_items():
    sizes = around(1, 6, LANES, block_size(current_target(), torch.float32))
    for m, k, n, flip, heads in itertools.product(sizes, sizes[::2], sizes[1::2], (False, True), (1, 8)):
        a, b = torch.randn(m * k, heads), torch.randn(k * n, heads)
        arguments = a, b, *map(offsets_of, ([m], [k], [n])), flip, not flip
        assert_close(matmul.matmul(*arguments, m * n), matmul.reference.matmul(*arguments, False), rtol=0, atol=1e-4)
    for channels, outputs in itertools.product(around(4, LANES // 2, 64), around(2, 2 * LANES)):
        layer = nn.Conv2d(channels, outputs, 3, padding=1).double()
        items = randn([(channels, 1, 1), (channels, 11, 12), (channels, 3, 43)])
        assert_matches_items(layer, items, parameters=list(layer.parameters()), ragged_dims=(1, 2))


def of_sparse_layers():
    _, width, depth, most_rows = sizes_for(current_target(), torch.float32)
    shapes = list(
        zip(around(2, LANES, 128, 32, most_rows), around(depth, LANES, depth // 2, 2, 2 * depth), strict=False)
    )
    for dtype, block in itertools.product((torch.float32, torch.bfloat16), ((1, 1), (4, 1), (2, 2), (16, 16))):
        for shape, tokens in itertools.product(shapes, around(1, LANES, 3 * LANES, width)):
            mask = random_mask(shape, 0.3, block)
            mask[-1:, -1:] |= block == (1, 1)
            check_product(mask, tokens, dtype)
    for (rows, columns), tokens, density in itertools.product(shapes[:-3], (1, 5, 64, 65), (0.3, 0.9)):
        dense = with_zeros(nn.Linear(columns, rows), density)
        layer = gl.sparse.SparseLinear.from_dense(dense)
        assert_matches_dense(layer, dense, torch.randn(tokens, columns), rtol=1e-4, atol=1e-4)
        assert torch.equal(layer.to_dense().weight, dense.weight)
    for across, size, stride in itertools.product(around(2, LANES, width), (1, 3), (1, 2)):
        dense = with_zeros(nn.Conv2d(23, 17, size, stride, size // 2), 0.1)
        for order in (torch.contiguous_format, torch.channels_last):
            x = torch.randn(2, 23, 3, across).contiguous(memory_format=order)
            assert_matches_dense(gl.sparse.SparseConv2d.from_dense(dense), dense, x, rtol=1e-4, atol=1e-4)


def of_tensor_products():
    for channels, budget in zip(around(2, LANES), itertools.cycle((contraction.BUDGET, 0))):
        wide, harmonics = f"{channels}x0e + {channels}x1o", "0e + 1o + 2e"
        options = {"shared_weights": False, "internal_weights": False}
        convolution = eq.Convolution(channelwise := eq.ChannelwiseTensorProduct(wide, harmonics, **options))
        connected = eq.FullyConnectedTensorProduct(wide, harmonics, wide, internal_weights=False, shared_weights=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(contraction, "BUDGET", budget)
            patch.setattr(contraction, "_MOVED", 99)
            for count in around(1, 8, 48):
                x, y, edges = (
                    torch.randn(count, 4 * channels),
                    torch.randn(count, 9),
                    torch.randint(count or 1, (2, count)),
                )
                each, shared = torch.randn(count, channelwise.weight_numel), torch.randn(connected.weight_numel)
                on_graph = functools.partial(convolution, senders=edges[0], receivers=edges[1])
                for call, weight in ((channelwise, each), (connected, shared), (on_graph, each)):
                    leaves, found = [t.requires_grad_() for t in (x, y, weight)], []
                    for route in (lambda _: False, lambda _: True):
                        patch.setattr("gapless.kernels.contraction.needs_reference", route)
                        out = call(*leaves)
                        found.append([out, *torch.autograd.grad(out.square().sum(), leaves)])
                    assert_close(*found, rtol=1e-3, atol=1e-3)


def of_reading():
    for dtype, rows, columns in itertools.product(
        (torch.float32, torch.float64, torch.bfloat16), (1, 7, 300), around(2, LANES, 2 * LANES, 1024)
    ):
        check_read(random_mask((rows, max(columns, 1)), 0.3), dtype)


def of_grouped_convolutions():
    for channels in around(2, LANES, 4 * LANES):
        for layer in (nn.Conv1d(channels, channels, 3, groups=channels), nn.Conv1d(2 * channels, 6, 3, groups=2)):
            items = randn([(layer.in_channels, 3), (layer.in_channels, 40)])
            assert_matches_items(layer.double(), items, parameters=list(layer.parameters()), ragged_dims=(1,))


def of_frozen_kernels():
    for tokens, inputs, outputs in itertools.product((1, 13, 145), around(2, 256), around(LANES, 4 * LANES)):
        for is_packed, dtype in itertools.product((False, True), (torch.float32, torch.bfloat16)):
            check_linear(tokens, inputs, outputs, is_packed, dtype, EPILOGUES[-1])
    for width in around(2, LANES, 8 * LANES):
        check_formula(width)
        check_pool(width, "sum")


def of_training_products():
    sizes = around(2, LANES, 144, 256, 512, 576)
    shapes = zip(sizes, sizes[5:] + sizes[:5], sizes[10:] + sizes[:10], strict=True)
    orders = itertools.product((False, True), repeat=2)
    for shape, dtype, transposed in itertools.product(shapes, (torch.float32, torch.bfloat16), orders):
        check_general(*shape, dtype, transposed)


def of_generation():
    for dim, is_causal in itertools.product(around(2, LANES, 4 * LANES), (False, True)):
        variant = paged.Variant(torch.float32, 2, 2, dim, dim, is_causal, is_causal)
        check_paged([1, 3, 49], [1, 65, 64], variant, window=40 if is_causal else paged.UNLIMITED)
    for tokens, inputs, is_packed in itertools.product((1, 13), around(2, 256), (False, True)):
        check_widened(tokens, inputs, LANES + 1, is_packed, torch.bfloat16)


def of_int8_products():
    for tokens, inputs, density in itertools.product((1, 33, 97), around(64), (0.2, 1)):
        for outputs in around(4 * LANES):
            check_int8(tokens, inputs, outputs, density)


FAMILIES = [
    of_attention,
    of_segments,
    of_products_of_items,
    of_sparse_layers,
    of_tensor_products,
    of_reading,
    of_grouped_convolutions,
    of_frozen_kernels,
    of_training_products,
    of_generation,
    of_int8_products,
]


@pytest.mark.parametrize("side", guards.SIDES)
def test_no_kernel_leaves_its_buffers(monkeypatch, side):
    monkeypatch.setattr("gapless.kernels.spmm.cost.has_slow_blas", lambda: True)
    ran = guards.install(monkeypatch, side)
    forget_launches()
    for family in FAMILIES:
        family()
    forget_launches()
    found = pkgutil.walk_packages(kernels.__path__, "gapless.kernels.")
    modules = [importlib.import_module(module.name) for module in found if ".cpu" in module.name]
    assert ran >= {x._body.__name__ for module in modules for x in vars(module).values() if isinstance(x, Generator)}


STRAY = """
import pytest, torch
from gapless.jit import kernel
from tests import guards

@kernel
def stray(k):
    out, own = k.pointer("out", torch.int64), k.scratch(torch.int64, 8)
    {}[k.integer("at")] = 1

guards.install(pytest.MonkeyPatch(), "{}")
stray().launch(1, 0, out=torch.zeros(8, dtype=torch.int64), at={})
"""


@pytest.mark.parametrize("case", [("out", "end", 8), ("own", "end", 8), ("out", "start", -1), ("own", "start", -1)])
def test_the_guards_catch_a_stray_store(case):
    done = subprocess.run([sys.executable, "-c", STRAY.format(*case)], capture_output=True)
    assert done.returncode in (-signal.SIGSEGV, -signal.SIGBUS)
