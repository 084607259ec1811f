"""One case of every CPU kernel against guard pages, at sizes that end in part of a vector. Results are checked too.

tests/reliability/test_guard_pages.py tries many more sizes, in `make test-long`.
"""

import importlib
import pkgutil
import sys

import pytest
import torch
from torch import nn

import gapless as gl
from gapless import equivariant as eq
from gapless import kernels
from gapless.jit import current_target
from gapless.jit.kernel import Generator
from gapless.kernels import dropout, int8, linear
from gapless.kernels.contraction import cpu as contraction
from gapless.kernels.paged import Variant
from tests import guards
from tests.kernels.test_int8 import check_int8
from tests.kernels.test_linear import EPILOGUES, check_general, check_linear, check_widened
from tests.kernels.test_paged import check_paged
from tests.kernels.test_rowwise import check_formula, check_pool
from tests.oracle import assert_matches_items, randn
from tests.potentials import small
from tests.products import assert_same_function, e3nn_convolution, o3, quick_e3nn, random_inputs
from tests.pruned import assert_matches_dense, check_read, random_mask, with_zeros

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
ODD = current_target().vector_bytes // 4 + 1  # one more than a vector of fp32, or than two of fp64


def run_ragged_ops():
    items = randn([1, 2 * ODD + 1, ODD], ODD)
    assert_matches_items(lambda x: nn.functional.scaled_dot_product_attention(x, x, x), items)
    assert_matches_items(lambda x: (x.sum(1), x.amax(1), x.softmax(1), x.cumsum(1)), items)
    assert_matches_items(lambda x: x @ x.mT @ x, items)
    for conv in (nn.Conv1d(ODD, ODD, 3, padding=1, groups=groups).double() for groups in (1, ODD)):
        assert_matches_items(lambda x, conv=conv: conv(x.mT), items, parameters=list(conv.parameters()))
    assert set(dropout.dropout(torch.ones(1024 + ODD), 0.5).tolist()) == {0, 2}


def run_frozen_kernels():
    check_linear(2 * ODD, ODD, ODD, is_packed=True, epilogue=EPILOGUES[-1])
    check_general(ODD, ODD, 2 * ODD, torch.bfloat16)
    check_general(ODD, ODD, 2 * ODD, torch.float32, (True, True))
    check_formula(ODD)
    check_pool(ODD, "mean")
    check_widened(ODD, 2 * ODD, ODD, True, torch.bfloat16)
    check_int8(ODD, 2 * ODD, ODD, 1)
    check_int8(ODD, 2 * ODD, ODD, 0.2)
    check_paged([1, ODD], [ODD, 70], Variant(torch.float32, 2, 3, ODD, ODD - 2, True, True))


def run_sparse_layers():
    for density, token_counts in ((0.1, (1, 5, 4 * ODD)), (0.9, (5, 4 * ODD + 64))):
        dense = with_zeros(nn.Linear(2 * ODD + 1, ODD), density)
        layer = gl.sparse.SparseLinear.from_dense(dense)
        for tokens in token_counts:
            assert_matches_dense(layer, dense, torch.randn(tokens, 2 * ODD + 1), rtol=1e-4, atol=1e-4)
    dense = with_zeros(nn.Conv2d(5, 7, 3, padding=1), 0.1)
    layer = gl.sparse.SparseConv2d.from_dense(dense)
    assert_matches_dense(layer, dense, torch.randn(2, 5, 3, ODD), rtol=1e-4, atol=1e-4)
    check_read(random_mask((7, ODD), 0.3), torch.float32)


def run_tensor_products():
    irreps, options = (f"{ODD}x1o", "1o"), {"shared_weights": False, "internal_weights": False}
    ours = eq.ChannelwiseTensorProduct(*irreps, "1e", **options)
    with quick_e3nn():
        theirs = o3.TensorProduct(*irreps, str(ours.irreps_out), [path[:5] for path in ours.instructions], **options)
    inputs, edges = random_inputs(ours, 9), torch.randint(9, (2, 9))
    assert_same_function(ours, theirs, inputs)
    assert_same_function(lambda *x: eq.Convolution(ours)(*x, *edges), e3nn_convolution(theirs, *edges), inputs)


def run_potential():
    atoms = small.structure(0, (3, 3, 3), spacing=1.1)
    small.assert_right(gl.md.Calculator(small.new_network()).calculate_all([atoms])[0], atoms)


def forget_launches():
    """They hold their kernels, with or without guard pages."""
    for cached in (contraction._plan, linear._prepared, linear._route, int8._launch):
        cached.cache_clear()


def every_cpu_kernel():
    found = pkgutil.walk_packages(kernels.__path__, "gapless.kernels.")
    modules = [
        importlib.import_module(module.name)
        for module in found
        if ".cpu" in module.name or ".potential." in module.name
    ]
    return {x._body.__name__ for module in modules for x in vars(module).values() if isinstance(x, Generator)}


@pytest.mark.parametrize("side", guards.SIDES)
def test_no_kernel_leaves_its_buffers(monkeypatch, side):
    # Small cases must take the routes of large ones, on any CPU.
    monkeypatch.setattr("gapless.kernels.spmm.prefers_dense", lambda *_: False)
    monkeypatch.setattr("gapless.kernels.spmm.prefers_own_dense", lambda *_: True)
    monkeypatch.setattr(contraction, "_MOVED", 99)
    ran = guards.install(monkeypatch, side)
    forget_launches()
    run_ragged_ops()
    run_frozen_kernels()
    run_sparse_layers()
    run_tensor_products()
    run_potential()
    forget_launches()
    assert ran >= every_cpu_kernel()
