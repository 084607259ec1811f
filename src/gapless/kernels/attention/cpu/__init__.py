"""Fused, tiled attention for CPUs.

Scores are held as (keys, queries) with the queries along the lanes, so a softmax needs no horizontal
operation and any head size works. Operands are copied into tiles first: a head's rows lie kilobytes apart
and would evict each other from L1, and the copy also converts halves. Scratch memory has a fixed size.
"""

from typing import Any

import torch

from ....dtypes import compute_dtype
from ....jit import Launch, current_target
from ...dropout.cpu import Dropper
from ...memory import new_result
from ..plan import AttentionArguments, Problem, Variant, backward_plan, forward_plan, pair_strides
from .backward import attention_backward
from .forward import attention_forward
from .steps import Heads, tiling


def _problem(call: AttentionArguments, heads: int) -> Problem:
    return Problem(call.queries, call.keys, heads, call.before, call.after, torch.get_num_threads())


def _arguments(call: AttentionArguments, out: torch.Tensor, stats: torch.Tensor) -> dict[str, Any]:
    total, heads, _ = call.query.shape
    found = Heads.arguments(query=call.query, key=call.key, value=call.value, out=out)
    found.update(stats=stats, total=total, heads=heads, group=heads // call.key.size(1))
    found.update(scale=call.scale, before=call.before, after=call.after)
    if call.bias is not None:
        found.update(pair_strides("bias", call.bias))
    if call.seed is not None:
        found.update(Dropper.arguments(call.seed, call.p))
    return found


def run_forward(call: AttentionArguments) -> tuple[torch.Tensor, torch.Tensor]:
    variant, (total, heads, _) = call.variant, call.query.shape
    out = new_result((total, heads, variant.value_dim), variant.dtype)
    stats = new_result((heads, 2, total), compute_dtype(variant.dtype))
    tile, _, resident = tiling(current_target(), variant, operands=1)
    plan = forward_plan(_problem(call, heads), tile, resident)
    work = plan.scores * (variant.dim + variant.value_dim)
    attention_forward(variant).launch(len(plan.tasks), work, table=plan.tasks, **_arguments(call, out, stats))
    return out, stats


def forward_launch(variant: Variant, problem: Problem, **fixed: Any) -> Launch:
    """It takes the query, key, value, result and stats, and any bias. `fixed` has their strides."""
    tile, _, resident = tiling(current_target(), variant, operands=1)
    plan = forward_plan(problem, tile, resident)
    changing = ("query", "key", "value", "out", "stats", *["bias"] * (variant.bias is not None))
    fixed |= {"total": problem.queries.total, "heads": problem.heads, "before": problem.before, "after": problem.after}
    work = plan.scores * (variant.dim + variant.value_dim)
    return Launch(attention_forward(variant), len(plan.tasks), work, changing, table=plan.tasks, **fixed)


def run_backward(
    call: AttentionArguments, grad: torch.Tensor, out: torch.Tensor, stats: torch.Tensor, bias_grad: bool
) -> tuple[torch.Tensor, ...]:
    """The gradients of query, key, value and, as `(pairs, heads)`, the bias. The last is empty unless asked for."""
    variant, (total, heads, dim) = call.variant, call.query.shape
    dtype = compute_dtype(variant.dtype)
    plan = backward_plan(_problem(call, call.key.size(1)), tiling(current_target(), variant, operands=2).keys)
    query_grad = new_result((total + len(plan.spare_rows), heads, dim), dtype)
    key_grad, value_grad = (new_result(x.shape, x.dtype) for x in (call.key, call.value))
    pair_grad = new_result((call.pairs * bias_grad, heads), dtype).zero_()
    arguments = _arguments(call, out, stats) | pair_strides("bias_grad", pair_grad)
    arguments |= Heads.arguments(grad=grad, query_grad=query_grad, key_grad=key_grad, value_grad=value_grad)
    work = 2 * plan.scores * (variant.dim + variant.value_dim)
    attention_backward(variant, bias_grad).launch(len(plan.tasks), work, table=plan.tasks, **arguments)
    if len(plan.spare_rows):
        query_grad = query_grad[:total].index_add(0, plan.spare_rows, query_grad[total:])
    return query_grad.to(variant.dtype), key_grad, value_grad, pair_grad
