"""A tiny model for each part of the library, with the same computation in plain torch."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

import gapless as gl
from gapless.equivariant import ChannelwiseTensorProduct, Convolution


class Workload(NamedTuple):
    parameters: list
    draw: Callable  # a generator to a batch, with sizes of its own
    run: Callable  # a batch to a tensor
    plain: Callable  # the same without gapless's kernels

    def batch(self, seed):
        return self.draw(torch.Generator().manual_seed(seed))

    def step(self, seed):
        """The output and the gradients. It changes nothing, so threads may share it."""
        out = self.run(self.batch(seed))
        return out.detach(), torch.autograd.grad(out.square().mean(), self.parameters)

    def assert_right(self, seed, step):
        """Against plain torch, and bit for bit against the same step taken again."""
        with torch.no_grad():
            torch.testing.assert_close(step[0], self.plain(self.batch(seed)))
        torch.testing.assert_close(step, self.step(seed), rtol=0, atol=0)


def number(generator, least, most):
    return int(torch.randint(least, most + 1, (), generator=generator))


def sentences(generator):
    return [torch.randn(number(generator, 1, 60), 16, generator=generator) for _ in range(number(generator, 1, 6))]


def sparse_layer():
    layer = gl.sparse.prune(nn.Linear(16, 24), 0.8)
    return Workload(list(layer.parameters()), lambda g: torch.cat(sentences(g)), layer, layer.to_dense())


def transformer():
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    dense = copy.deepcopy(model)
    dense.load_state_dict(gl.sparse.prune(model, 0.8).state_dict())
    return Workload(
        list(model.parameters()),
        sentences,
        lambda items: model(gl.pack(items)).mean(1),
        lambda items: torch.stack([dense(item).mean(0) for item in items]),
    )


def mapped(interleave=True):
    model = nn.Sequential(nn.Linear(16, 8), nn.Tanh())

    def one(item):
        states = model(item)
        decider = states if interleave else item  # in order, waiting for the states would cost the batching
        return states.sum(0) if decider[0, 0] > 0 else states.mean(0)

    return Workload(
        list(model.parameters()),
        sentences,
        lambda items: torch.stack(gl.map(one, items, interleave=interleave)),
        lambda items: torch.stack(list(map(one, items))),
    )


def mapped_in_order():
    return mapped(interleave=False)


def convolution():
    conv = Convolution(ChannelwiseTensorProduct("4x0e + 4x1o", "0e + 1o", "0e + 1o"))

    def graph(generator):
        nodes, edges = number(generator, 1, 40), number(generator, 1, 300)
        x, y = torch.randn(nodes, 16, generator=generator), torch.randn(edges, 4, generator=generator)
        return x / 4, y / 4, None, *torch.randint(nodes, (2, edges), generator=generator)

    def plain(batch):
        x, y, _, senders, receivers = batch
        messages = torch.func.vmap(conv.tp)(x[senders], y)  # under torch.func, a product is plain torch
        return messages.new_zeros(len(x), messages.size(1)).index_add(0, receivers, messages)

    return Workload(list(conv.parameters()), graph, lambda batch: conv(*batch), plain)


WORKLOADS = [sparse_layer, transformer, mapped, mapped_in_order, convolution]
