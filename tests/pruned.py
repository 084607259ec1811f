"""Pruned dense layers, and the check that a sparse one gives their answers."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import gapless as gl
from gapless.kernels.spmm import Pattern, cpu
from gapless.sparse.convert import is_pruned
from gapless.sparse.parameter import Nonzeros
from gapless.sparse.sites import sites_of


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
        owner, _, attribute = name.rpartition(".")
        grad = getattr(model.get_submodule(owner), attribute).grad
        found[name] = None if grad is None else grad.clone()
    return found


def sparse_names(model):
    """Of the parameters that hold only nonzeros."""
    return [name for name, x in model.named_parameters() if isinstance(x, Nonzeros)]


def compacted(model):
    """With compact layers in place of those that have zeros or masks."""
    whole = [m for m in model.modules() if (sites := sites_of(m)) and not any(map(is_pruned, sites))]
    return gl.sparse.prune(model, 0, exclude=whole)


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
    for name in sparse_names(sparse):
        if (grad := results[1][2][name]) is not None:
            grad *= dense.get_parameter(name) != 0
    assert_close(*results, **tolerances)


def check_read(mask, dtype):
    """The kernel that picks a pattern's values out of a dense matrix, some of whose nonzeros are elsewhere."""
    matrix = (torch.randn(mask.shape) * (mask ^ (torch.rand(mask.shape) < 0.1))).to(dtype)
    values, nonzeros, missed = cpu.read(matrix, Pattern.of(mask))
    assert torch.equal(values, matrix[mask])
    assert (nonzeros, missed) == (matrix.count_nonzero(), matrix[~mask].count_nonzero())


def tiny_bert():
    """A classifier whose encoder is 80% zeros."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=20, initializer_range=0.2, **sizes)
    )
    with_zeros(model.bert.encoder)
    return model


def mlp():
    return nn.Sequential(nn.Linear(96, 128), nn.Tanh(), nn.Linear(128, 80), nn.Tanh(), nn.Linear(80, 4)).double()


def train(model, x, optimiser):
    for _ in range(3):
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()


def decay_by_rank(model, x):
    matrices, others = ([p for p in model.parameters() if (len(p.shape) > 1) == wanted] for wanted in (True, False))
    assert all(p.ndim == 2 for p in matrices)
    train(model, x, torch.optim.AdamW([{"params": matrices, "weight_decay": 1}, {"params": others, "weight_decay": 0}]))


def initialise_by_rank(model, x):
    for p in model.parameters():
        if p.dim() > 1:
            nn.init.xavier_uniform_(p)


def freeze_by_name(model, x):
    for name, p in model.named_parameters():
        p.requires_grad = name != "0.weight"
    train(model, x, torch.optim.SGD(model.parameters(), 0.1))


def average_through_state_dict(model, x):
    state = model.state_dict()
    old = {name: value.clone() for name, value in state.items()}
    train(model, x, torch.optim.SGD(model.parameters(), 0.1))
    for name, value in state.items():
        value.mul_(0.5).add_(old[name], alpha=0.5)


def swap_data(model, x):
    backup = model[0].weight.data
    model[0].weight.data = backup * 3
    model(x)
    model[0].weight.data = backup
    for p in model.parameters():
        p.data = p.data * 2


def write_through_data(model, x):
    for p in model.parameters():
        p.data.add_(0.01)


# What programs do to a model's parameters. Each takes the model and an input.
TRAINING_CODE = {
    "decay by rank": decay_by_rank,
    "initialise by rank": initialise_by_rank,
    "freeze by name": freeze_by_name,
    "average through state_dict": average_through_state_dict,
    "Adafactor": lambda model, x: train(model, x, torch.optim.Adafactor(model.parameters())),
    "swap data": swap_data,
    "write through data": write_through_data,
}
