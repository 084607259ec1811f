"""Pruned layers and a pruned BERT-base on a GPU. The weights are random, so that no download is needed."""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn

import gapless as gl

from .. import pruned
from ..harness import OURS, Case, Contender, Context, speedup

SHAPES = [(768, 768), (3072, 768), (768, 3072)]
BATCH = 32, 128


def products(context: Context, side: int, dtype: torch.dtype, tokens: int) -> Case:
    layers = [gl.sparse.prune(nn.Linear(columns, rows), 0.9, (side, side)) for rows, columns in SHAPES]
    weights = [layer.weight.detach().clone().to(dtype) for layer in layers]
    inputs = [torch.randn(tokens, weight.size(1), dtype=dtype) for weight in weights]

    def contender(make: Any) -> Contender:
        made = [make(weight) for weight in weights]
        return Contender(torch.no_grad()(lambda: [layer(x) for layer, x in zip(made, inputs, strict=True)]), list)

    makers: dict[str, Any] = {"cuBLAS": pruned.linear_of}
    makers |= {"cuSPARSE": pruned.torch_csr} if dtype == torch.float32 else {}
    makers |= {"torch BSR": partial(pruned.torch_bsr, side=side)} if side > 1 else {}
    targets = [speedup(name, 3) for name in ("cuBLAS", "cuSPARSE") if name in makers]
    makers[OURS] = lambda weight: gl.sparse.SparseLinear.from_dense(pruned.linear_of(weight))
    contenders = {name: partial(contender, make) for name, make in makers.items()}
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    return Case("BERT-base's three shapes, 90% sparse.", contenders, targets, rounds=9, budget=1, tolerance=tolerance)


def bert(context: Context) -> Case:
    import transformers

    dense = transformers.BertModel(transformers.BertConfig()).eval().requires_grad_(False)
    sparse = gl.sparse.prune(copy.deepcopy(dense), 0.9)
    dense.load_state_dict(sparse.state_dict())
    ids = torch.randint(1000, 20000, BATCH)

    def contender(model: nn.Module) -> Contender:
        return Contender(torch.inference_mode()(lambda: [model(ids).last_hidden_state]), list)

    contenders = {"dense": partial(contender, dense), OURS: partial(contender, sparse)}
    note = "{} sequences of {} tokens, 90% sparse, in fp32.".format(*BATCH)
    return Case(note, contenders, [speedup("dense", 3)], rounds=9, budget=1, tolerance=1e-4)


CASES = {
    **{
        f"{name}, {tokens} tokens": partial(products, side=side, dtype=dtype, tokens=tokens)
        for name, side, dtype in (
            ("unstructured, fp32", 1, torch.float32),
            ("2x2 blocks, fp32", 2, torch.float32),
            ("32x32 blocks, bf16", 32, torch.bfloat16),
        )
        for tokens in (2048, 32768)
    },
    "BERT-base": bert,
}
