"""Attention and block-sparse products in bf16, against torch's dense bf16 on the same instructions."""

from collections.abc import Callable
from functools import partial

import torch

import gapless as gl

from .. import pruned
from ..harness import OURS, Case, Contender, Context, speedup
from .ragged_attention import LENGTHS, attention

IN_FP32 = "gapless in fp32"


def _sparse(weight: torch.Tensor) -> pruned.Product:
    return gl.sparse.SparseLinear.from_dense(pruned.linear_of(weight))


def blocks(context: Context, block: tuple[int, int], sparsity: float, tokens: int) -> Case:
    weights = [pruned.bert_weight(shape, 5, sparsity, block).bfloat16() for shape in pruned.LAYERS]
    inputs = [torch.randn(tokens, weight.size(1)).bfloat16() for weight in weights]

    def contender(make: Callable[[torch.Tensor], pruned.Product], dtype: torch.dtype = torch.bfloat16) -> Contender:
        calls = [partial(make(weight.to(dtype)), x.to(dtype)) for weight, x in zip(weights, inputs, strict=True)]
        return Contender(torch.no_grad()(lambda: [call() for call in calls]), list)

    contenders = {name: partial(contender, make) for name, make in (pruned.DENSE | {OURS: _sparse}).items()}
    contenders[IN_FP32] = partial(contender, _sparse, torch.float32)
    targets = [speedup(pruned.DENSE, 1, "speed over the fastest dense"), speedup(IN_FP32, 1)]
    return Case("BERT-base's three shapes.", contenders, targets, rounds=7, budget=1, tolerance=1e-2)


CASES = {
    **{
        f"attention on {text}, {name}": partial(attention, text=text, goal=1, backward=backward, dtype=torch.bfloat16)
        for text in LENGTHS
        for name, backward in (("forward", False), ("forward and backward", True))
    },
    **{
        f"{block[0]}x{block[1]} blocks, {sparsity:.0%}": partial(blocks, block=block, sparsity=sparsity, tokens=384)
        for block in ((1, 1), (1, 4), (2, 2), (4, 1), (32, 32))
        for sparsity in (0.7, 0.9)
    },
}
