"""Variable-length attention in plain torch, one item at a time."""

from itertools import pairwise

import torch

from ...jit import compute_dtype
from ..dropout.reference import gain, keeps


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    query_offsets: torch.Tensor,
    key_offsets: torch.Tensor,
    bias: torch.Tensor | None,
    seed: torch.Tensor | None,
    scale: float,
    before: int,
    after: int,
    p: float,
) -> torch.Tensor:
    heads, dtype, device = query.size(1), compute_dtype(query.dtype), query.device
    q, k, v = (x.to(dtype).repeat_interleave(heads // x.size(1), 1).transpose(0, 1) for x in (query, key, value))
    results, pairs = [v[:, :0]], 0
    bounds = zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True)
    for item, ((q0, q1), (k0, k1)) in enumerate(bounds):
        scores = q[:, q0:q1] @ k[:, k0:k1].mT * scale
        rows, columns = scores.shape[1:]
        if bias is not None and bias.dim() == 2:
            scores = scores + bias[pairs : pairs + rows * columns].T.unflatten(1, (rows, columns))
        elif bias is not None:
            scores = scores + bias[item if len(bias) > 1 else 0, :, :rows, :columns]
        i, j = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
        scores = scores.masked_fill((j < i - before) | (j > i + after), -torch.inf)
        blind = scores.isneginf().all(-1, keepdim=True)  # a query that sees no key gives zeros
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        if seed is not None:
            head = torch.arange(heads, device=device)[:, None, None]
            weights = weights * keeps(seed, (q0 + i) * heads + head, j, p) * gain(p)
        results.append(weights @ v[:, k0:k1])
        pairs += rows * columns
    return torch.cat(results, 1).transpose(0, 1).to(query.dtype)
