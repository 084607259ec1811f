"""Variable-length attention in plain torch, one item at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch

from ...dtypes import compute_dtype
from ..dropout.reference import gain, keeps


def attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *settings: Any) -> torch.Tensor:
    """The settings are those of `_weights`."""
    q, k, v = (_heads_first(x, query) for x in (query, key, value))
    results = [(weights * kept) @ v[:, keys] for _, keys, weights, kept in _weights(q, k, *settings)]
    return torch.cat([v[:, :0], *results], 1).transpose(0, 1).to(query.dtype)


def gradients(grad: torch.Tensor, out: torch.Tensor, of_bias: bool, *arguments: Any) -> list[torch.Tensor]:
    """Of query, key, value and each pair's bias. They are spelled out, since no autograd runs inside an operator."""
    (query, key, value), settings, scale = arguments[:3], arguments[3:], arguments[7]
    q, k, v, g, o = (_heads_first(x, query) for x in (query, key, value, grad, out))
    found, of_pairs = [torch.zeros_like(x) for x in (q, k, v)], [q.new_empty(0, len(q))]
    for queries, keys, weights, kept in _weights(q, k, *settings):
        of_scores = weights * (g[:, queries] @ v[:, keys].mT * kept - (g[:, queries] * o[:, queries]).sum(2, True))
        found[0][:, queries] = of_scores @ k[:, keys] * scale
        found[1][:, keys] = of_scores.mT @ q[:, queries] * scale
        found[2][:, keys] = (weights * kept).mT @ g[:, queries]
        of_pairs += [of_scores.flatten(1).T] * of_bias
    shared = [x.unflatten(0, (like.size(1), -1)).sum(1) for x, like in zip(found, arguments, strict=False)]
    return [*(x.transpose(0, 1).to(query.dtype).contiguous() for x in shared), torch.cat(of_pairs)]


def _heads_first(x: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    return x.to(compute_dtype(x.dtype)).repeat_interleave(query.size(1) // x.size(1), 1).transpose(0, 1)


def _weights(
    q: torch.Tensor,
    k: torch.Tensor,
    query_offsets: torch.Tensor,
    key_offsets: torch.Tensor,
    bias: torch.Tensor | None,
    seed: torch.Tensor | None,
    scale: float,
    before: int,
    after: int,
    p: float,
) -> Iterator[tuple[slice, slice, torch.Tensor, Any]]:
    """Each item's queries and keys, its softmax, and what dropout multiplies that by."""
    heads, device, pairs = len(q), q.device, 0
    bounds = zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True)
    for item, ((q0, q1), (k0, k1)) in enumerate(bounds):
        scores = q[:, q0:q1] @ k[:, k0:k1].mT * scale
        rows, columns = scores.shape[1:]
        if bias is not None and bias.dim() == 2:
            scores = scores + bias[pairs : pairs + rows * columns].T.unflatten(1, (rows, columns)).to(q.dtype)
        elif bias is not None:
            scores = scores + bias[item if len(bias) > 1 else 0, :, :rows, :columns].to(q.dtype)
        i, j = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
        scores = scores.masked_fill((j < i - before) | (j > i + after), -torch.inf)
        blind = scores.isneginf().all(-1, keepdim=True)  # a query that sees no key gives zeros
        weights, head = scores.masked_fill(blind, 0).softmax(-1), torch.arange(heads, device=device)[:, None, None]
        kept = 1 if seed is None else keeps(seed, (q0 + i) * heads + head, j, p).to(q.dtype) * gain(p)
        yield slice(q0, q1), slice(k0, k1), weights.masked_fill(blind, 0), kept
        pairs += rows * columns
