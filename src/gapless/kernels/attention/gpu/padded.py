"""Attention through torch's own kernels on a padded batch. It may win where Triton has no tensor cores, as on a T4."""

import torch
import torch.nn.functional as F

from ... import segment
from ...offsets import Offsets
from ..plan import UNLIMITED, AttentionArguments


def applies(call: AttentionArguments) -> bool:
    """Each query must have a key to see, and a bias must be dense and need no rounding."""
    if call.bias is not None and (call.bias.dim() != 4 or call.bias.dtype != call.query.dtype):
        return False
    has_window = call.before < UNLIMITED or call.after < UNLIMITED
    return bool(call.keys.lengths.all()) and (call.queries is call.keys or not has_window)


def attend(call: AttentionArguments) -> torch.Tensor:
    """Differentiable."""
    group = call.query.size(1) // call.key.size(1)
    key, value = (_padded(x, call.keys).repeat_interleave(group, 1) for x in (call.key, call.value))
    with torch.autocast(key.device.type, enabled=False):
        out = F.scaled_dot_product_attention(
            _padded(call.query, call.queries), key, value, _mask(call), call.p, scale=call.scale
        )
    rows = segment.unpad(out.transpose(1, 2).flatten(2), call.queries.tensor, call.queries.total)
    return rows.unflatten(1, (call.query.size(1), call.value.size(2)))


def _padded(x: torch.Tensor, offsets: Offsets) -> torch.Tensor:
    """`(batch, heads, longest, dim)`"""
    return segment.pad(x.flatten(1), offsets.tensor, offsets.longest, 0).unflatten(2, x.shape[1:]).transpose(1, 2)


def _mask(call: AttentionArguments) -> torch.Tensor:
    """A query in the padding sees all the real keys, so that its gradient is zero and not NaN."""
    device = call.query.device
    i, j = torch.arange(call.queries.longest, device=device)[:, None], torch.arange(call.keys.longest, device=device)
    is_query = i < call.queries.on(device).diff().view(-1, 1, 1, 1)
    seen = j < call.keys.on(device).diff().view(-1, 1, 1, 1)
    if call.before < UNLIMITED or call.after < UNLIMITED:
        seen = seen & (((j >= i - call.before) & (j <= i + call.after)) | ~is_query)
    if call.bias is None:
        return seen
    return call.bias[:, :, : len(i), : len(j)].where(is_query, 0).where(seen, -torch.inf)
