"""Ten times the batch must take about ten times the time and the memory, forward and backward."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import gapless as gl
from gapless.equivariant import ChannelwiseTensorProduct, Convolution

from ..harness import OURS, Case, Contender, Context, Results, Target

_TENTH, _GOAL = "a tenth", 12
_DEGREE = 40  # edges to a node


def _step(forward: Callable[[], torch.Tensor], leaves: list[torch.Tensor]) -> Contender:
    seed = torch.randn_like(forward())  # a loss would add torch's own large temporaries to the time

    def run() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(forward(), leaves, seed)

    run()  # plans that are made once would count as the first contender's memory
    return Contender(run)


def _growth(note: str, contender: Callable[[int], Contender]) -> Case:
    def ratio(figure: str, results: Results) -> float:
        return getattr(results[OURS], figure) / getattr(results[_TENTH], figure)

    targets = [
        Target(f"{name} over a tenth's", partial(ratio, figure), _GOAL, at_most=True)
        for name, figure in (("time", "seconds"), ("peak memory", "peak_bytes"))
    ]
    return Case(note, {_TENTH: partial(contender, 1), OURS: partial(contender, 10)}, targets, settle=True)


def encoder(context: Context) -> Case:
    model = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    items = [torch.randn(length, 256) for length in torch.randint(5, 120, (16,)).tolist()]

    def contender(times: int) -> Contender:
        return _step(lambda: model(gl.pack(items * times)).mean(1), list(model.parameters()))

    tokens = 10 * sum(map(len, items))
    return _growth(f"An encoder layer of width 256 on 160 items, {tokens:,} tokens; packing included.", contender)


def sparse_layer(context: Context) -> Case:
    layer = gl.sparse.prune(nn.Linear(768, 3072), 0.9)

    def contender(times: int) -> Contender:
        x = torch.randn(512 * times, 768, requires_grad=True)
        return _step(partial(layer, x), [x, *layer.parameters()])

    return _growth("A 3072 x 768 layer that is 90% sparse, on 5,120 tokens.", contender)


def convolution(context: Context) -> Case:
    hidden, harmonics = "32x0e + 32x1o + 32x2e", "0e + 1o + 2e"
    tp = ChannelwiseTensorProduct(hidden, harmonics, harmonics, shared_weights=False)
    conv = Convolution(tp)

    def contender(times: int) -> Contender:
        nodes, edges = 200 * times, 200 * times * _DEGREE
        shapes = (nodes, tp.irreps_in1.dim), (edges, tp.irreps_in2.dim), (edges, tp.weight_numel)
        operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
        return _step(partial(conv, *operands, *torch.randint(nodes, (2, edges))), operands)

    return _growth(f"{hidden} on 2,000 nodes, with {_DEGREE} edges to each in random order.", contender)


CASES = {"ragged encoder": encoder, "sparse layer": sparse_layer, "fused convolution": convolution}
