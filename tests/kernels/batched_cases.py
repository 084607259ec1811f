"""For each operator, a function of dense tensors that runs it, and an independent one that gives the same answer."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn.utils import prune

import gapless as gl
from gapless import equivariant as eq
from gapless.equivariant.symmetric import symmetric_text
from gapless.kernels.contraction import contract
from tests.products import e3nn_convolution, o3, quick_e3nn, random_inputs
from tests.pruned import compacted, random_mask, sparse_names

LENGTHS = [3, 1, 2]


class Case(NamedTuple):
    ours: Callable
    theirs: Callable
    inputs: tuple
    kernels: set  # that its backward pass must launch


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def with_zeros(model, kept=2):
    """In fp64, with `kept` of every 7 weights left. The share decides whether a compact layer stores its zeros."""
    with torch.no_grad():
        for weight in model.double().parameters():
            if weight.dim() > 1:
                weight *= (torch.arange(weight.numel()) % 7 < kept).view(weight.shape)
    return model


def tensor_product():
    irreps, options = ("2x0e+1o", "0e+1o", "0e+1o"), {"internal_weights": False, "shared_weights": True}
    with quick_e3nn():
        theirs = o3.FullyConnectedTensorProduct(*irreps, **options)
    ours = eq.FullyConnectedTensorProduct(*irreps, **options)
    return Case(ours, theirs, tuple(random_inputs(ours, 2)), {"contraction"})


def graph_convolution():
    options = {"internal_weights": False, "shared_weights": False}
    product = eq.ChannelwiseTensorProduct("2x0e", "0e+1o", **options)
    with quick_e3nn():
        paths = [path[:5] for path in product.instructions]
        theirs = o3.TensorProduct("2x0e", "0e+1o", str(product.irreps_out), paths, **options)
    edges, convolution = torch.tensor([[0, 1, 1], [1, 0, 1]]), eq.Convolution(product)
    inputs = (randn(2, 2), *random_inputs(product, 3)[1:])
    return Case(lambda *inputs: convolution(*inputs, *edges), e3nn_convolution(theirs, *edges), inputs, {"sort_edges"})


def symmetric_contraction():
    coefficients = randn(2, 3, 3, 2) * random_mask((2, 3, 3, 2), 0.4)
    text = symmetric_text([[coefficients]], channels=2, dim=3)

    def theirs(x, weights):
        x, weights = x.view(-1, 2, 3), weights.view(-1, 2, 2)
        return torch.einsum("oijw,nci,ncj,nwc->nco", coefficients, x, x, weights).flatten(1)

    return Case(lambda *inputs: contract(text, inputs)[0], theirs, (randn(2, 6), randn(2, 4)), {"contraction"})


def compact(dense, x, kernels, call=lambda run, x: run(x)):
    """A function of the input and of each sparse weight's stored values."""
    sparse = compacted(copy.deepcopy(dense))
    names = sparse_names(sparse)

    def ours(x, *values):
        return call(lambda *inputs: functional_call(sparse, dict(zip(names, values, strict=True)), inputs), x)

    def spread(name, values):
        weight = dense.get_parameter(name).detach()
        if values.numel() == weight.numel():
            return values.view(weight.shape) * (weight != 0)
        return weight.flatten().index_put(weight.flatten().nonzero(as_tuple=True), values.flatten()).view(weight.shape)

    def theirs(x, *values):
        weights = {name: spread(name, each) for name, each in zip(names, values, strict=True)}
        return call(lambda *inputs: functional_call(dense, weights, inputs), x)

    return Case(ours, theirs, (x, *(sparse.get_parameter(name).detach().clone() for name in names)), kernels)


def compact_linear():
    return compact(with_zeros(nn.Linear(6, 5)), randn(2, 6), {"sparse_product_of_few", "sparse_sampled"})


def compact_linear_that_stores_its_zeros():
    return compact(with_zeros(nn.Linear(6, 5), kept=4), randn(2, 6), {"sparse_sampled", "sparse_move"})


def compact_convolution():
    conv = with_zeros(nn.Conv2d(2, 3, 2, padding=1, stride=2))
    return compact(conv, randn(1, 2, 3, 2), {"sparse_product", "sparse_sampled"})


def compact_attention():
    """It cuts `.weight` into parts."""
    attention = with_zeros(nn.MultiheadAttention(4, 2, batch_first=True))
    return compact(attention, randn(1, 3, 4), {"sparse_sampled"}, lambda run, x: run(x[:, :2], x, x)[0])


class ReadsItsWeight(nn.Linear):
    def forward(self, x):
        return x @ self.weight.tanh().T


def compact_weight_read_as_dense():
    return compact(with_zeros(ReadsItsWeight(6, 5)), randn(2, 6), {"sparse_move"})


def accelerated(stock, name, x, kernels):
    """A function of the input and of the parameter with this name."""
    fast = gl.accelerate(copy.deepcopy(stock))

    def function_of(model):
        return lambda x, weight: functional_call(model, {name: weight}, (x,))

    return Case(function_of(fast), function_of(stock), (x, stock.get_parameter(name).detach().clone()), kernels)


def masked(layer):
    with torch.no_grad():  # so that it can be copied
        return prune.l1_unstructured(layer.double(), "weight", 0.8)


def accelerated_linear_with_zeros():
    return accelerated(with_zeros(nn.Linear(6, 5)), "weight", randn(2, 6), {"sparse_product_of_few"})


def accelerated_linear_with_a_mask():
    kernels = {"sparse_product_of_few", "sparse_sampled", "sparse_move"}
    return accelerated(masked(nn.Linear(6, 5)), "weight_orig", randn(2, 6), kernels)


def accelerated_convolution():
    conv = masked(nn.Conv2d(2, 3, 2, padding=1, stride=2))
    return accelerated(conv, "weight_orig", randn(1, 2, 3, 2), {"sparse_product", "sparse_sampled"})


def ragged(function, kernels, *others, channels=2):
    """A function of a padded batch, and of `others`. The oracle runs it on each item alone."""

    def ours(x, *others):
        result = function(gl.from_padded(x, LENGTHS), *others)
        return result.padded() if isinstance(result, gl.RaggedTensor) else result

    def theirs(x, *others):
        items = [function(x[None, n, :length], *others)[0] for n, length in enumerate(LENGTHS)]
        return torch.stack([F.pad(item.T, (0, max(map(len, items)) - len(item))).T for item in items])

    return Case(ours, theirs, (randn(len(LENGTHS), max(LENGTHS), channels), *others), kernels)


def ragged_encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0, batch_first=True).double()

    def pooled(x, weight):
        return functional_call(layer, {"self_attn.in_proj_weight": weight}, (x,)).mean(1, keepdim=True)

    return ragged(pooled, {"attention_backward", "segment_spread"}, randn(12, 4), channels=4)


def ragged_attention_with_a_bias():
    def attend(x, bias):
        heads, longest = x.unsqueeze(1), x.size(1)
        return F.scaled_dot_product_attention(heads, heads, heads, bias[:, :, :longest, :longest]).squeeze(1)

    return ragged(attend, {"attention_backward"}, randn(1, 1, 3, 3))


def ragged_segments():
    kernels = {f"segment_{name}" for name in ("reduce", "spread", "extreme_backward", "softmax_backward", "cumsum")}
    return ragged(lambda x: x.softmax(1).cumsum(1) * x.amax(1, keepdim=True) + x.sum(1, keepdim=True), kernels)


def ragged_products():
    return ragged(lambda x: (x @ x.mT).tanh() @ x, {"ragged_matmul"})


def ragged_windows():
    def convolve(x, weight):
        return F.conv_transpose1d(F.avg_pool1d(F.conv1d(x.mT, weight, padding=1), 3, 1, 1), weight, padding=1).mT

    return ragged(convolve, {"window_fold", "window_unfold"}, randn(2, 2, 3))


def ragged_sparse_layer():
    dense = with_zeros(nn.Linear(6, 5))
    sparse = gl.sparse.SparseLinear.from_dense(dense)

    def ours(*items):
        return sparse(gl.pack(items)).padded()

    def theirs(*items):
        return nn.utils.rnn.pad_sequence([dense(item) for item in items], batch_first=True)

    return Case(ours, theirs, (randn(2, 6), randn(1, 6)), {"sparse_product_of_few"})


def accelerated_language_model():
    """A Hugging Face model on a padded batch. The function pools the real tokens' outputs."""
    pytest.importorskip("transformers")
    from tests.small_models import batch, small

    stock = small("bert", "").double()
    inputs, name = batch(stock, lengths=LENGTHS), "embeddings.LayerNorm.weight"

    def function_of(model):
        def hidden_states(scales):
            out = functional_call(model, {name: scales.repeat(8)}, kwargs=inputs).last_hidden_state
            return (out * inputs["attention_mask"][..., None]).sum(1)[:, :2]

        return hidden_states

    fast = gl.accelerate(copy.deepcopy(stock))
    return Case(function_of(fast), function_of(stock), (randn(4),), {"attention_backward"})


CASES = [
    tensor_product, graph_convolution, symmetric_contraction,
    compact_linear, compact_linear_that_stores_its_zeros, compact_convolution, compact_attention,
    compact_weight_read_as_dense,
    accelerated_linear_with_zeros, accelerated_linear_with_a_mask, accelerated_convolution,
    ragged_encoder, ragged_attention_with_a_bias, ragged_segments, ragged_products, ragged_windows, ragged_sparse_layer,
    accelerated_language_model,
]  # fmt: skip
