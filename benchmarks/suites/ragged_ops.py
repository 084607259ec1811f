"""Single ops: what dispatch costs, and what the packed form saves."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import gapless as gl

from ..harness import OURS, Case, Contender, Context, Results, Target, speedup
from ..lengths import occupancy, sentence_pairs
from ..transformer import PEERS, Shape

WIDTH = Shape().width

CALLS = 1000


def overhead(context: Context, count: int, op: Callable[[Any], Any]) -> Case:
    x = gl.pack(torch.randn(1 + item % 2, 2, device=context.device) for item in range(count))

    def contender(operand: torch.Tensor, unwrap: Callable[[Any], torch.Tensor]) -> Contender:
        def run() -> torch.Tensor:
            for _ in range(CALLS - 1):
                op(operand)
            return op(operand)

        return Contender(run, lambda result: [unwrap(result)])

    def extra(results: Results) -> float:
        return (results[OURS].seconds - results["dense"].seconds) / CALLS * 1e6

    contenders = {
        "dense": partial(contender, x.values(), torch.clone),
        OURS: partial(contender, x, gl.RaggedTensor.values),
    }
    return Case(f"{CALLS} calls.", contenders, [Target("µs a call over dense", extra, 5, at_most=True)], budget=2)


def single_op(context: Context, op: Callable[[Any, Any], Any]) -> Case:
    """The operands exist already, as they do in the middle of a model."""
    lengths = sentence_pairs(context.data, wanted=0.35, batch=32)[0]
    items = [torch.randn(n, WIDTH, device=context.device) for n in lengths]
    weight, ragged = torch.randn(WIDTH, WIDTH, device=context.device), gl.pack(items)

    def danling() -> Any:
        from danling.tensors import NestedTensor

        return NestedTensor(items)

    def contender(make: Callable[[], Any], unwrap: Callable[[Any], torch.Tensor]) -> Contender:
        return Contender(partial(op, make(), weight), lambda result: [unwrap(result)])

    contenders = {
        "padded": partial(contender, ragged.padded, lambda y: y[ragged.mask()]),
        "torch.nested": partial(
            contender, lambda: torch.nested.nested_tensor(items, layout=torch.jagged), lambda y: y.values()
        ),
        "danling": partial(contender, danling, lambda y: y.concat),
        OURS: partial(contender, lambda: ragged, lambda y: y.values()),
    }
    targets = [speedup("padded", 1), speedup(PEERS, 1, "speed over the better peer")]
    return Case(f"32 sentences, occupancy {occupancy(lengths):.1%}, width {WIDTH}.", contenders, targets, budget=2)


CASES = {
    **{
        f"{name} on {count} tiny items": partial(overhead, count=count, op=op)
        for name, op in (("x + x", lambda x: x + x), ("F.relu", F.relu))
        for count in (2, 2000)
    },
    "add": partial(single_op, op=lambda x, _: x + x),
    "layer_norm": partial(single_op, op=lambda x, w: F.layer_norm(x, (WIDTH,), w[0], w[1])),
    "softmax": partial(single_op, op=lambda x, _: F.softmax(x, -1)),
    "linear": partial(single_op, op=F.linear),
}
