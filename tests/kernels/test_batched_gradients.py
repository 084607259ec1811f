"""Vectorised Jacobians and Hessians of every operator, against dense layers, e3nn and each item alone."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gapless as gl
from gapless.jit.kernel import loaded_kernels
from tests.kernels import batched_cases as cases
from tests.kernels.batched_cases import CASES, LENGTHS, randn
from tests.oracle import offsets_of

NEAR = {"rtol": 1e-10, "atol": 1e-10}
on_every_case = pytest.mark.parametrize("make", CASES)


@pytest.fixture(autouse=True)
def small_layers_run_sparse(monkeypatch):
    for module in ("gapless.kernels.spmm", "gapless.kernels.spmm.reading"):
        monkeypatch.setattr(f"{module}.prefers_dense", lambda *_: False)


@pytest.fixture(autouse=True)
def torchs_attention_has_a_second_derivative():
    with sdpa_kernel(SDPBackend.MATH):
        yield


def with_launches(function):
    """Its result, and the names of the kernels that it launched."""
    before = {kernel: kernel.launches for kernel in loaded_kernels()}
    result = function()
    launched = [kernel for kernel in loaded_kernels() if kernel.launches > before.get(kernel, 0)]
    return result, {kernel.name.partition("(")[0] for kernel in launched}


def leaves_of(case):
    return [x.clone().requires_grad_() for x in case.inputs]


def scalar(function):
    return lambda *inputs: function(*inputs).sin().sum()


def by_autograd(out, leaves, seeds, **options):
    return torch.autograd.grad(out, leaves, seeds, is_grads_batched=True, **options)


def by_vmap(out, leaves, seeds, **options):
    return torch.func.vmap(lambda seed: torch.autograd.grad(out, leaves, seed, **options))(seeds)


def one_by_one(out, leaves, seeds, **options):
    rows = [torch.autograd.grad(out, leaves, seed, retain_graph=True, **options) for seed in seeds]
    return tuple(torch.stack(grads) for grads in zip(*rows, strict=True))


@on_every_case
@pytest.mark.parametrize("batched", [by_autograd, by_vmap])
def test_a_batch_of_gradients_goes_through_the_kernels(make, batched):
    case = make()
    leaves = leaves_of(case)
    out = case.ours(*leaves)
    seeds = randn(3, *out.shape)
    found, launched = with_launches(lambda: batched(out, leaves, seeds))
    assert_close(found, one_by_one(case.theirs(*leaves), leaves, seeds), **NEAR)
    assert launched >= case.kernels


@on_every_case
@pytest.mark.parametrize("batched", [by_autograd, by_vmap])
def test_a_batch_of_gradients_can_be_differentiated(make, batched):
    case, found = make(), []
    leaves = leaves_of(case)
    for function, gradients in ((case.ours, batched), (case.theirs, one_by_one)):
        out = function(*leaves).sin()
        seeds = torch.arange(2.0 * out.numel()).view(2, *out.shape).double().cos()
        penalty = sum(grad.square().sum() for grad in gradients(out, leaves, seeds, create_graph=True))
        found.append(torch.autograd.grad(penalty, leaves))
    assert_close(*found, **NEAR)


@on_every_case
def test_jacobians(make):
    ours, theirs, inputs, _ = make()
    expected, by_all = functional.jacobian(theirs, inputs), tuple(range(len(inputs)))
    assert_close(functional.jacobian(ours, inputs, vectorize=True), expected, **NEAR)
    assert_close(torch.func.jacrev(ours, by_all)(*inputs), expected, **NEAR)
    assert_close(torch.func.jacfwd(ours, by_all)(*inputs), expected, **NEAR)
    assert_close(functional.jacobian(ours, inputs, vectorize=True, strategy="forward-mode"), expected, **NEAR)


@on_every_case
def test_hessians(make):
    ours, theirs, inputs, _ = make()
    expected, by_all = functional.hessian(scalar(theirs), inputs), tuple(range(len(inputs)))
    assert_close(functional.hessian(scalar(ours), inputs, vectorize=True), expected, **NEAR)
    forward_mode = {"vectorize": True, "outer_jacobian_strategy": "forward-mode"}
    assert_close(functional.hessian(scalar(ours), inputs, **forward_mode), expected, **NEAR)
    assert_close(torch.func.hessian(scalar(ours), by_all)(*inputs), expected, **NEAR)


@on_every_case
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_over_the_input(make):
    ours, theirs, (x, *others), _ = make()
    found = torch.func.vmap(lambda x: ours(x, *others))(torch.stack([x, 2 * x]))
    assert_close(found, torch.stack([theirs(x, *others), theirs(2 * x, *others)]), **NEAR)


@pytest.mark.parametrize("make", [cases.compact_linear_that_stores_its_zeros, cases.compact_weight_read_as_dense])
def test_vmap_over_sparse_weights_gives_the_pruned_ones_no_gradient(make):
    ours, theirs, (x, values), _ = make()
    ensemble, found = torch.stack([values, 2 * values]).requires_grad_(), []
    for function in (ours, theirs):
        out = torch.func.vmap(function, (None, 0))(x, ensemble)
        found.append((out, torch.autograd.grad(out.sin().sum(), ensemble)))
    assert_close(*found, **NEAR)


@pytest.mark.parametrize("make", [cases.compact_linear, cases.accelerated_linear_with_a_mask])
def test_a_jacobian_by_the_input_computes_no_gradient_for_the_weights(make):
    case = make()
    x, weights = leaves_of(case)
    found, launched = with_launches(lambda: functional.jacobian(lambda x: case.ours(x, weights), x, vectorize=True))
    assert_close(found, functional.jacobian(lambda x: case.theirs(x, weights), x), **NEAR)
    assert "sparse_product_of_few" in launched and "sparse_sampled" not in launched


@pytest.mark.parametrize("batched", [by_autograd, by_vmap])
def test_every_row_gets_the_same_dropout_mask(batched):
    x = randn(sum(LENGTHS), 1, 4).requires_grad_()
    heads = gl.from_packed(x, offsets_of(LENGTHS)).transpose(1, 2)
    out = F.dropout(F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)).values()
    seeds = randn(3, *out.shape)
    expected = one_by_one(out, [x], seeds)
    found, launched = with_launches(lambda: batched(out, [x], seeds))
    assert_close(found, expected, **NEAR)
    assert launched >= {"dropout", "attention_backward"}


@pytest.mark.parametrize("make", [cases.tensor_product, cases.accelerated_linear_with_zeros, cases.ragged_encoder])
def test_checkpointing(make):
    ours, theirs, inputs, _ = make()
    found = functional.jacobian(lambda *x: checkpoint(ours, *x, use_reentrant=False), inputs, vectorize=True)
    assert_close(found, functional.jacobian(theirs, inputs), **NEAR)


@pytest.mark.parametrize("make", [cases.tensor_product, cases.compact_linear])
def test_operators_that_went_through_the_dispatcher(make):
    case = make()
    leaves = leaves_of(case)
    with FlopCounterMode(display=False):
        out = case.ours(*leaves)
    seeds = randn(2, *out.shape)
    assert_close(by_autograd(out, leaves, seeds), one_by_one(case.theirs(*leaves), leaves, seeds), **NEAR)


@pytest.mark.parametrize("make", [cases.ragged_attention_with_a_bias, cases.compact_linear, cases.graph_convolution])
def test_every_backend(backend, make):
    case = make()
    leaves = leaves_of(case)
    out = case.ours(*leaves)
    seeds = randn(2, *out.shape)
    assert_close(by_autograd(out, leaves, seeds), one_by_one(case.theirs(*leaves), leaves, seeds), **NEAR)


def test_a_gpu_kernel_passes_its_first_runs_check_in_a_batched_backward(device, tmp_path, monkeypatch):
    """The check draws random numbers, which vmap forbids."""
    from gapless.kernels import first_run

    x, seeds = randn(5, 2).to(device).requires_grad_(), randn(3, 2, 2).to(device)
    sums = gl.from_packed(x, [0, 1, 5]).sum(1)
    for batched in (by_autograd, by_vmap):
        monkeypatch.setenv("GAPLESS_CACHE", str(tmp_path / batched.__name__))
        for guarded in first_run.everything():
            monkeypatch.setattr(guarded, "_verdicts", {})
        assert_close(batched(sums, [x], seeds, retain_graph=True)[0], seeds[:, [0, 1, 1, 1, 1]])
        assert [verdict for guarded in first_run.everything() for verdict in guarded._verdicts.values()] == [True]


def test_a_batch_with_no_rows():
    case = cases.compact_linear()
    leaves = leaves_of(case)
    out = case.ours(*leaves)
    assert [grad.shape for grad in by_vmap(out, leaves, randn(0, *out.shape))] == [(0, *x.shape) for x in leaves]


def test_nested_vmaps_and_a_batch_dim_that_is_not_first():
    case = cases.tensor_product()
    leaves = leaves_of(case)
    out = case.ours(*leaves)
    seeds = randn(2, *out.shape, 3)
    inner = torch.func.vmap(lambda seed: torch.autograd.grad(out, leaves, seed), in_dims=-1)
    expected = one_by_one(case.theirs(*leaves), leaves, seeds.movedim(-1, 1).flatten(0, 1))
    assert_close([grad.flatten(0, 1) for grad in torch.func.vmap(inner)(seeds)], expected, **NEAR)


@pytest.mark.parametrize("batched_ones", [(0,), (1,), ()])
def test_a_vmap_that_batches_only_some_gradients(batched_ones):
    """The derivative of a product is one operator with several results."""
    case, found = cases.tensor_product(), []
    leaves = leaves_of(case)
    fixed, rows = [torch.randn_like(x) for x in leaves], [randn(2, *x.shape) for x in leaves]

    def second_derivatives(grads, *row):
        seeds = [row[n] if n in batched_ones else fixed[n] for n in range(len(row))]
        return torch.autograd.grad(grads, leaves, seeds, create_graph=True)

    for function in (case.ours, case.theirs):
        grads = torch.autograd.grad(scalar(function)(*leaves), leaves, create_graph=True)
        found.append(torch.func.vmap(functools.partial(second_derivatives, grads))(*rows))
    assert_close(*found, **NEAR)
