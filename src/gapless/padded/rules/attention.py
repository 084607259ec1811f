"""Attention on the variable-length kernel. The mask's values tell which queries see only known keys."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ...kernels.attention import attention
from ...kernels.devices import host_tensor, on_device
from ...kernels.offsets import running_sum
from ...kernels.operator import FLOATS, cast_as_autocast
from ...ragged.dispatch import Op
from ...torch_private import storage_id, version_of
from ..rows import Booleans, Rows
from ..table import rule
from ..tokens import Tokens
from ..values import at_rows, data_of, from_rows, known_rows, spanning, unexpanded, unknown_of

# Models hide a key by adding -10,000 or less, which bf16 rounds to -9,984. Its weight is then exactly zero, as long as
# the query sees some key that is lowered by much less.
HIDDEN, _SEEN = -9e3, -1e3
_TOKEN_DIMS = (0, 2)  # of (batch, heads, length, dim)
_REMEMBERED = 4  # masks: an encoder's, a decoder's, the one between them, and a sliding window's


class Sight(NamedTuple):
    """What a mask says, as the kernel takes it."""

    queries: Rows  # those whose results are known
    offsets: tuple[torch.Tensor, torch.Tensor]
    window: tuple[int | None, int | None] = (None, None)
    bias: torch.Tensor | None = None


class Band(NamedTuple):
    """A mask by which query `i` sees the `keys`, `(batch or 1, length)`, from `i - before` to `i + after`."""

    before: int
    after: int
    keys: Booleans


@rule(F.scaled_dot_product_attention)
def scaled_dot_product_attention(
    op: Op,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if any(x.dim() != 4 for x in (query, key, value)) or unknown_of(attn_mask) is not None:
        return NotImplemented
    if (is_causal and attn_mask is not None) or not (enable_gqa or key.shape[1] in (1, query.shape[1])):
        return NotImplemented
    mask = data_of(attn_mask)
    if is_causal:
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=data_of(query).device).tril()
    return attend(query, key, value, mask, scale, dropout_p)


def attend(
    query: Any, key: Any, value: Any, mask: Band | torch.Tensor | None, scale: float | None, dropout: float
) -> Any:
    """For `(batch, heads, length, dim)` operands. The mask is a `Band`, a tensor or None. True takes part."""
    (batch, heads, length, _), width = query.shape, key.shape[2]
    if key.shape[:3] != value.shape[:3] or key.shape[0] != batch or query.dtype not in FLOATS:
        return NotImplemented
    keys, values = known_rows(key, _TOKEN_DIMS), known_rows(value, _TOKEN_DIMS)
    if keys is not values:
        keys = Rows.of(keys.mask & values.mask)
    if isinstance(mask, torch.Tensor):
        mask.expand(batch, heads, length, width)  # for its error
        mask = mask[(None,) * (4 - mask.dim())]
    tokens = next((x.tokens for x in (query, key, value) if getattr(x, "tokens", None)), None)
    queries = known_rows(query, _TOKEN_DIMS)
    if isinstance(mask, Band):
        sight = _of_band(mask, queries, keys, batch)
    else:
        sight = _remembered(tokens, mask, queries, keys, batch)
    if sight is None or not sight.queries.count or not keys.count:
        return NotImplemented
    q, k, v = cast_as_autocast(_packed(query, sight.queries), _packed(key, keys), _packed(value, keys))
    result = attention(q, k, v, *sight.offsets, scale=scale, window=sight.window, bias=sight.bias, dropout=dropout)
    return from_rows(result, sight.queries, _TOKEN_DIMS, (batch, heads, length, value.shape[3]))


def _packed(x: Any, rows: Rows) -> torch.Tensor:
    """`(rows, heads, dim)`"""
    dims = spanning(_TOKEN_DIMS, x.shape)
    data: Any = at_rows(x, rows, dims, 4) if dims else data_of(x)
    return data.reshape(-1, x.shape[1], x.shape[3]).expand(rows.count, -1, -1)


def _of_band(band: Band, queries: Rows, keys: Rows, batch: int) -> Sight | None:
    """None unless the band's keys are just the known positions, and those are one run in each item."""
    is_key = keys.mask.reshape(batch, -1)
    runs = is_key[:, 0] + (is_key[:, 1:] > is_key[:, :-1]).sum(1)
    if queries is not keys or (band.keys != is_key).any() or (runs > 1).any():
        return None
    offsets, farthest = host_tensor(running_sum(is_key.sum(1))), is_key.shape[1] - 1
    before, after = (None if limit == farthest else limit for limit in (band.before, band.after))
    return Sight(queries, (offsets, offsets), (before, after))


def _remembered(tokens: Tokens | None, mask: torch.Tensor | None, queries: Rows, keys: Rows, batch: int) -> Sight:
    """A model gives all its layers one mask. `Attempt` sees the writes that its version doesn't count."""
    if tokens is None or mask is None or mask.requires_grad or unexpanded(mask).size(1) > 1:
        return _read(mask, queries, keys, batch)
    key = (queries, keys, storage_id(mask), version_of(mask), mask.storage_offset(), mask.shape, mask.stride())
    for other_key, _, sight in tokens.sights:
        if other_key == key:
            return sight
    sight = _read(mask, queries, keys, batch)
    tokens.sights = [*tokens.sights, (key, mask, sight)][-_REMEMBERED:]
    return sight


def _read(mask: torch.Tensor | None, queries: Rows, keys: Rows, batch: int) -> Sight:
    is_query, is_key = queries.mask.reshape(batch, -1), keys.mask.reshape(batch, -1)
    is_query = is_query & ~_spoiled(mask, is_key)
    offsets = host_tensor(running_sum(is_query.sum(1))), host_tensor(running_sum(is_key.sum(1)))
    sight = Sight(Rows.of(is_query), offsets)
    if mask is None or not is_query.any() or not is_key.any():
        return sight
    mask = _without_padding(_without_padding(mask if mask.requires_grad else unexpanded(mask), is_query, 2), is_key, 3)
    if not mask.requires_grad and mask.size(1) == 1:
        window = _window(mask[:, 0], is_query.sum(1), is_key.sum(1))
        if window is not None:
            return sight._replace(window=window)
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)
    return sight._replace(bias=mask)


def _spoiled(mask: torch.Tensor | None, is_key: Booleans) -> Booleans:
    """`(batch, queries or 1)`: the queries that give weight to an unknown key."""
    if mask is None:
        return ~np.all(is_key, axis=1, keepdims=True)
    mask, unknown = unexpanded(mask.detach()), on_device(~is_key, mask.device)[:, None]
    if mask.dtype == torch.bool:
        return (mask.any(1) & unknown).any(2).numpy(force=True)
    sees_unknown = (~(mask.amax(1) <= HIDDEN) & unknown).any(2)
    sees_little = (mask.amax(3) < _SEEN).any(1)  # its weights are then spread over hidden keys
    return (sees_unknown | sees_little).numpy(force=True)


def _without_padding(mask: torch.Tensor, is_known: Booleans, dim: int) -> torch.Tensor:
    """With each item's known positions at the start of `dim`, and cut to the longest."""
    longest = int(is_known.sum(1).max())
    if mask.size(dim) == 1:
        return mask
    if (is_known[:, :-1] >= is_known[:, 1:]).all():
        return mask.narrow(dim, 0, longest)
    order = on_device(np.argsort(~is_known, axis=1, kind="stable")[:, :longest], mask.device)
    order = order[:, None, :, None] if dim == 2 else order[:, None, None, :]
    return mask.take_along_dim(order, dim)


def _window(mask: torch.Tensor, queries: np.ndarray, keys: np.ndarray) -> tuple[int | None, int | None] | None:
    """`(before, after)`, if within each item query `i` sees just the keys from `i - before` to `i + after`."""
    rows, columns = (torch.arange(int(lengths.max()), device=mask.device) for lengths in (queries, keys))
    has_row, has_column = (at < on_device(n, mask.device)[:, None] for at, n in ((rows, queries), (columns, keys)))
    seen = mask if mask.dtype == torch.bool else mask == 0
    is_pair = has_row[:, :, None] & has_column[:, None, :]
    is_hidden = is_pair & ~seen
    if not is_hidden.any():
        return None, None
    if mask.dtype != torch.bool and (is_hidden & ~(mask <= HIDDEN)).any():
        return None
    distance = columns - rows[:, None]
    distances = distance[(is_pair & seen).any(0)]
    if not len(distances) or not (seen & is_pair).any(2)[has_row].all():
        return None
    before, after = max(-int(distances.min()), 0), max(int(distances.max()), 0)
    if (is_hidden.any(0) & (distance >= -before) & (distance <= after)).any():
        return None
    return before, after
