"""A pruned layer in inference: BERT-base's three shapes in turn, and real patterns from other pruning methods."""

from collections.abc import Callable
from functools import partial

import torch

import gapless as gl

from .. import pruned
from ..harness import OURS, Case, Contender, Context, speedup

GOALS = {0.7: 2, 0.8: 3, 0.9: 5.5, 0.95: 9}
PATTERNS = [
    "transformer-magnitude-0.7-query",
    *(f"transformer-{method}-0.9-ffn{n}" for method in ("magnitude", "l0", "variational") for n in (1, 2)),
    "transformer-magnitude-0.95-ffn1",
    "resnet50-magnitude-0.9-1x1",
]


def products(weights: list[torch.Tensor], tokens: int, goal: float, side: int = 1) -> Case:
    inputs = [torch.randn(tokens, weight.size(1)) for weight in weights]
    sparsity = 1 - sum(int(w.count_nonzero()) for w in weights) / sum(w.numel() for w in weights)

    def contender(make: Callable[[torch.Tensor], pruned.Product], compared: bool = True) -> Contender:
        layers = [make(weight) for weight in weights]
        run = torch.no_grad()(lambda: [layer(x) for layer, x in zip(layers, inputs, strict=True)])
        return Contender(run, list if compared else None)

    peers = pruned.PEERS | ({"torch BSR": partial(pruned.torch_bsr, side=side)} if side > 1 else {})
    peers = {} if sparsity < 0.69 else {name: peer for name, peer in peers.items() if name != "SciPy" or tokens <= 128}
    makers = pruned.DENSE | peers | {OURS: lambda w: gl.sparse.SparseLinear.from_dense(pruned.linear_of(w))}
    contenders = {name: partial(contender, make) for name, make in makers.items()}
    if tokens in (1, 128) and sparsity > 0.69:
        contenders["dense bf16"] = partial(contender, pruned.bfloat16, compared=False)
    targets = [speedup(pruned.DENSE, goal, "speed over the fastest dense")]
    targets += [speedup(peers, 1, "speed over the fastest sparse peer")] * bool(peers)
    return Case(f"{len(weights)} products, {sparsity:.1%} sparse.", contenders, targets, rounds=7, budget=1.5)


def bert(context: Context, sparsity: float, tokens: int, block: tuple[int, int] = (1, 1)) -> Case:
    """With few tokens, time is that of reading the weights, so all 12 layers run, as they would in the model."""
    layers = range(12) if tokens <= 16 else [5]
    weights = [pruned.bert_weight(shape, layer, sparsity, block) for layer in layers for shape in pruned.LAYERS]
    goal = (7 if block != (1, 1) else GOALS.get(sparsity, 0.97)) if tokens >= 128 else 0.97
    return products(weights, tokens, 3 if (tokens, sparsity) == (1, 0.9) else goal, min(block))


def one_layer(context: Context, shape: str, tokens: int) -> Case:
    """One layer again and again, so that even its dense weights stay in cache."""
    return products([pruned.bert_weight(shape, 5, 0.9, (1, 1))], tokens, 3 if tokens == 1 else GOALS[0.9])


def collected(context: Context, name: str) -> Case:
    mask = gl.sparse.read_matrix(context.data / "sparse" / f"{name}.smtx").to_dense()
    reached = [goal for sparsity, goal in GOALS.items() if 1 - mask.mean() >= sparsity - 0.005]
    return products([mask * torch.randn_like(mask)], 384, max(reached, default=0.97))


CASES = {
    **{
        f"{sparsity:.0%}, {tokens} tokens": partial(bert, sparsity=sparsity, tokens=tokens)
        for sparsity in (0.2, 0.5, 0.6, *GOALS)
        for tokens in (1, 16, 128, 384, 2048)
    },
    **{
        f"{block[0]}x{block[1]} blocks, {tokens} tokens": partial(bert, sparsity=0.9, tokens=tokens, block=block)
        for block in ((1, 4), (2, 2), (4, 1), (16, 1), (32, 32))
        for tokens in (128, 2048)
    },
    **{
        f"only {shape}, {tokens} tokens": partial(one_layer, shape=shape, tokens=tokens)
        for shape in pruned.LAYERS
        for tokens in (1, 384)
    },
    **{name: partial(collected, name=name) for name in PATTERNS},
}
