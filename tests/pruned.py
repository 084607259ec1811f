"""Pruned dense layers, and the check that a sparse one gives their answers."""

import copy

import torch
from torch import nn
from torch.testing import assert_close


def random_mask(shape, density, block=(1, 1)):
    rows, columns = shape[0], torch.Size(shape[1:]).numel()
    blocks = torch.rand(-(-rows // block[0]), -(-columns // block[1])) < density
    return blocks.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns].reshape(shape)


def with_zeros(model, density=0.2, block=(1, 1)):
    """Zeros written into every matrix and kernel, as another tool's pruning leaves them."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter *= random_mask(parameter.shape, density, block)
    return model


def dense_gradients(model):
    """By stock name, whichever weights are sparse."""
    found = {}
    for name, _ in model.named_parameters():
        owner, _, attribute = name.removesuffix("_values").rpartition(".")
        grad = getattr(model.get_submodule(owner), attribute).grad
        found[name.removesuffix("_values")] = None if grad is None else grad.clone()
    return found


def assert_matches_dense(sparse, dense, *inputs, call=nn.Module.__call__, **tolerances):
    """Values without and with autograd, the inputs' gradients, and the gradients of the weights that are left."""
    dense = copy.deepcopy(dense)
    with torch.no_grad():
        assert_close(call(sparse, *inputs), call(dense, *inputs), **tolerances)
    results = []
    for model in (sparse, dense):
        model.zero_grad()
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        out = call(model, *leaves)
        out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype))
        results.append([out, [x.grad for x in leaves], dense_gradients(model)])
    for name, _ in sparse.named_parameters():
        if name.endswith("_values") and (grad := results[1][2][name.removesuffix("_values")]) is not None:
            grad *= dense.get_parameter(name.removesuffix("_values")) != 0
    assert_close(*results, **tolerances)


def tiny_bert():
    """A classifier whose encoder is 80% zeros."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=20, initializer_range=0.2, **sizes)
    )
    with_zeros(model.bert.encoder)
    return model
