"""Attention alone, against a loop of torch's own over the items."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import gapless as gl
from gapless.kernels import offsets

from .. import pruned
from ..harness import OURS, Case, Contender, Context, Results, Target, speedup
from ..lengths import documents, reviews, sentence_pairs

HEADS, DIM = 8, 64
GEMM_SIZE = 4096
LENGTHS = {"sentences": lambda data: sentence_pairs(data)[0], "reviews": reviews, "documents": documents}


def attention(
    context: Context, text: str, goal: float, backward: bool, dtype: torch.dtype = torch.float32, **options: Any
) -> Case:
    """Both start and end with packed `(total, heads, dim)` tensors, as projections give and take them."""
    lengths = LENGTHS[text](context.data)
    *inputs, seed = (
        torch.randn(sum(lengths), HEADS, DIM, dtype=dtype, device=context.device, requires_grad=backward)
        for _ in range(4)
    )
    bounds = torch.tensor([0, *lengths]).cumsum(0)

    def loop() -> torch.Tensor:
        items = zip(*(x.split(lengths) for x in inputs), strict=True)
        results = [
            F.scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in item), **options) for item in items
        ]
        return torch.cat([result[0].transpose(0, 1) for result in results])

    def ragged() -> torch.Tensor:
        offsets.forget()  # every batch is new in real use, so checking and planning count
        batches = (gl.from_packed(x, bounds).transpose(1, 2) for x in inputs)
        return F.scaled_dot_product_attention(*batches, **options).values()

    def contender(forward: Any) -> Contender:
        def run() -> list[torch.Tensor]:
            output = forward()
            return [output, *torch.autograd.grad(output, inputs, seed)] if backward else [output]

        return Contender(run, None if "dropout_p" in options else list)

    def gemm(make: Callable[[torch.Tensor], pruned.Product]) -> Contender:
        a, b = (torch.randn(GEMM_SIZE, GEMM_SIZE) for _ in range(2))
        return Contender(partial(make(b), a))

    def share_of_gemm(results: Results) -> float:
        products = (7 if backward else 2) / (2 if "is_causal" in options else 1)  # backward recomputes the scores
        ours = sum(n * n for n in lengths) * HEADS * DIM * products / results[OURS].seconds
        return ours / (GEMM_SIZE**3 / min(filter(None, (results[name].seconds for name in pruned.DENSE))))

    note = f"{len(lengths)} items of up to {max(lengths):,} tokens, {sum(lengths):,} in all; {HEADS} heads of {DIM}."
    case = Case(note, {"loop": partial(contender, loop), OURS: partial(contender, ragged)}, [speedup("loop", goal)])
    if dtype != torch.float32:
        case.tolerance = 1e-2
    elif text == "documents":
        case.contenders |= {name: partial(gemm, make) for name, make in pruned.DENSE.items()}
        case.targets.append(Target("share of the GEMM rate", share_of_gemm, 0.8))
    return case


CASES = {
    f"attention on {text}, {name}": partial(attention, text=text, goal=goal, **options)
    for text, plain in (("sentences", 2.5), ("reviews", 1), ("documents", 1))
    for name, goal, options in (
        ("forward", plain, {"backward": False}),
        ("forward and backward", plain, {"backward": True}),
        ("causal, forward and backward", plain, {"backward": True, "is_causal": True}),
        ("dropout 0.1, forward and backward", max(plain, 2), {"backward": True, "dropout_p": 0.1}),
    )
}
