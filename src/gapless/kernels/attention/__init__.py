"""Attention over packed items of different lengths."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from ...dtypes import compute_dtype
from ...torch_private import is_observed
from ..devices import backend, needs_reference, on_gpu, queue_of
from ..dropout import new_seed
from ..offsets import Offsets, checked
from ..operator import FLOATS, Operator, require_alike
from ..places import places
from . import reference
from .plan import UNLIMITED, AttentionArguments


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    query_offsets: torch.Tensor,
    key_offsets: torch.Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] = (None, None),
    bias: torch.Tensor | None = None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """`softmax(query @ key.mT * scale + bias) @ value` within each item and head.

    Args:
        query: `(total queries, heads, dim)`.
        key: `(total keys, key heads, dim)`. Each key head serves `heads / key heads` consecutive heads.
        value: `(total keys, key heads, value dim)`.
        query_offsets: `(batch + 1,)`, on the host.
        key_offsets: `(batch + 1,)`, on the host.
        scale: `1 / sqrt(dim)` by default.
        causal: query `i` sees no key after `i`, both counted from the item's start.
        window: `(before, after)`: query `i` sees keys `i - before` to `i + after`. None is no limit.
        bias: `(batch, heads, queries, keys)`, of which each item takes its leading corner and any size
            may be 1; or `(sum of queries x keys, heads)`, each item's matrix in row-major order.
        dropout: the probability of dropping a weight.

    Returns:
        `(total queries, heads, value dim)`. A query that sees no key gives zeros.
    """
    before, after = (UNLIMITED if limit is None else min(limit, UNLIMITED) for limit in window)
    if scale is None:
        scale = 1 / math.sqrt(max(query.size(-1), 1))
    seed = new_seed() if dropout else None
    settings = (float(scale), before, min(after, 0) if causal else after, float(dropout))
    arguments = (query, key, value, query_offsets, key_offsets, bias, seed, *settings)
    if needs_reference(query):
        _check_shapes(query, key, value)
        return reference.attention(*arguments)
    if on_gpu(query) and not (torch.compiler.is_compiling() or is_observed()):
        from .gpu import routes

        return routes.attend(_checked_call(*arguments), lambda call: _forward(*call.plain)[0])
    return _forward(*arguments)[0]


def _check_shapes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    require_alike("attention", query=query, key=key, value=value)
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 3 and q[2] == k[2] and k[:2] == v[:2] and q[1] and k[1]) or q[1] % k[1]:
        raise ValueError(
            f"attention got query {tuple(q)}, key {tuple(k)} and value {tuple(v)}. Each must be (total, heads, "
            "dim): query and key with one dim, key and value with one total and heads that divide the query's."
        )


def _check_bias(bias: torch.Tensor, call: AttentionArguments) -> None:
    query, queries, keys = call.query, call.queries, call.keys
    if bias.dtype not in FLOATS or bias.device != query.device:
        raise TypeError(
            f"attention on {query.device} needs a floating mask or bias there, not {bias.dtype} on {bias.device}. "
            "Convert with .to()."
        )
    heads = query.size(1)
    pairs, shape = call.pairs, tuple(bias.shape)
    if len(shape) == 4 and shape[0] in (1, queries.count) and shape[1] in (1, heads):
        for name, size, offsets in (("queries", shape[2], queries), ("keys", shape[3], keys)):
            if size != 1 and size < offsets.longest:
                raise ValueError(
                    f"the attention mask or bias covers {size} {name}, but item {offsets.lengths.argmax()} has "
                    f"{offsets.longest}. Build it for the longest item."
                )
    elif shape not in ((pairs, 1), (pairs, heads)):
        raise ValueError(
            f"an attention mask or bias of shape {shape} fits neither ({queries.count}, {heads}, queries, keys) "
            f"nor the packed ({pairs}, {heads})."
        )


def _checked_call(*arguments: Any) -> AttentionArguments:
    query, key, value, query_offsets, key_offsets, bias, seed, scale, before, after, p = arguments
    _check_shapes(query, key, value)
    queries, keys = checked(query_offsets, len(query)), checked(key_offsets, len(key))
    if queries.count != keys.count:
        raise ValueError(f"attention got {queries.count} items of queries but {keys.count} of keys.")
    if not (0 <= before <= UNLIMITED and 0 <= after <= UNLIMITED):
        raise ValueError(f"an attention window must not be negative, but is ({before}, {after}).")
    call = AttentionArguments(query, key, value, queries, keys, bias, seed, scale, before, after, p)
    if bias is not None:
        _check_bias(bias, call)
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must be between 0 and 1, not {p}.")
    return call


def _fake_forward(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any) -> tuple[torch.Tensor, ...]:
    total, heads, _dim = query.shape
    stats = query.new_empty((heads, 2, total), dtype=compute_dtype(query.dtype))
    return query.new_empty((total, heads, value.size(2))), stats


def _run_backward(
    grad: torch.Tensor, out: torch.Tensor, stats: torch.Tensor, bias_grad: bool, *arguments: Any
) -> tuple[torch.Tensor, ...]:
    call = _checked_call(*arguments)
    total, heads, _ = call.query.shape
    require_alike("attention_backward", query=call.query, grad=grad, out=out)
    fits = (stats.shape, stats.dtype, stats.device) == ((heads, 2, total), compute_dtype(out.dtype), out.device)
    if not (fits and grad.shape == out.shape == (total, heads, call.value.size(2))):
        raise ValueError("attention_backward needs the results of attention on the same arguments.")
    *grads, pair_grad = backend(__name__, grad).run_backward(call, grad, out, stats.contiguous(), bias_grad)
    if bias_grad and call.bias is not None:
        return *grads, _fold_bias_grad(pair_grad, call.bias, call)
    return *grads, grad.new_empty(0)


def _fold_bias_grad(pair_grad: torch.Tensor, bias: torch.Tensor, call: AttentionArguments) -> torch.Tensor:
    """Sums the gradient of each pair into the entry of the bias that it read."""
    pair_grad = pair_grad.sum_to_size(len(pair_grad), bias.size(1))
    if bias.dim() == 2:
        return pair_grad.to(bias.dtype)
    batch, heads, rows, columns = bias.shape
    entries = _entries(call.queries, call.keys, batch, rows, columns, bias.device, queue_of(bias.device))
    folded = pair_grad.new_zeros(batch * rows * columns, heads).index_add_(0, entries, pair_grad)
    return folded.view(batch, rows, columns, heads).permute(0, 3, 1, 2).to(bias.dtype).contiguous()


@functools.lru_cache(maxsize=3)  # an encoder's, a decoder's, and those between the two
def _entries(
    queries: Offsets, keys: Offsets, batch: int, rows: int, columns: int, device: torch.device, _: Hashable
) -> torch.Tensor:
    starts = np.arange(queries.count) * (rows * columns if batch > 1 else 0)
    strides = np.array([columns if rows > 1 else 0, 1 if columns > 1 else 0])
    return places(torch.empty(0, device=device), np.stack((queries.lengths, keys.lengths), 1), starts, strides)


def _fake_backward(
    grad: torch.Tensor, out: Any, stats: Any, bias_grad: bool, *arguments: Any
) -> tuple[torch.Tensor, ...]:
    of_bias = arguments[5].new_empty(arguments[5].shape) if bias_grad else grad.new_empty(0)
    return *(x.new_empty(x.shape) for x in arguments[:3]), of_bias


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:7])
    ctx.settings = inputs[7:]


def _differentiate(ctx: Any, grad: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    out, stats, *tensors = ctx.saved_tensors
    wanted = tensors[5] is not None and ctx.needs_input_grad[5]
    if torch.is_grad_enabled() and not (torch.compiler.is_compiling() or is_observed()):  # for a second derivative
        *grads, pair_grad = reference.gradients(grad, out, wanted, *tensors, *ctx.settings)
        bias_grad = _fold_bias_grad(pair_grad, tensors[5], _checked_call(*tensors, *ctx.settings)) if wanted else None
    else:
        *grads, bias_grad = _backward(grad, out, stats, wanted, *tensors, *ctx.settings)
    return *grads, None, None, bias_grad if wanted else None, None, None, None, None, None


_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, Tensor? bias, "
    "Tensor? seed, float scale, int before, int after, float p"
)
_forward = Operator(
    f"attention({_ARGUMENTS}) -> (Tensor, Tensor)",
    lambda *arguments: backend(__name__, arguments[0]).run_forward(_checked_call(*arguments)),
    _fake_forward,
)
_backward = Operator(
    f"attention_backward(Tensor grad, Tensor out, Tensor stats, bool bias_grad, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)
_forward.differentiate(_save, _differentiate)
_backward.refuse_gradient(
    "traced attention has no second derivative. Run it eagerly, or write it as softmax(q @ k.mT) @ v."
)
