"""`F.scaled_dot_product_attention` on the variable-length kernel."""

from typing import Any

import torch
import torch.nn.functional as F

from ...kernels.attention import attention
from ...kernels.operator import cast_as_autocast
from ..dispatch import Op, mixes_items, rule
from ..form import BATCH, STATIC
from ..layout import require_same_batch, require_same_lengths
from ..masks import read_masks
from ..rearrange import cut_to, make_ragged, make_static, with_static
from ..sizes import Length
from ..tensor import RaggedTensor, mark, stored

_HEADS_FIRST = (BATCH, STATIC, 0, STATIC)


def as_sequences(
    op: Op, x: torch.Tensor, dims: tuple[int, ...], lengths_of: torch.Tensor | None = None
) -> RaggedTensor:
    """`x` with exactly these dims. A dense `x` has one length for all, or is cut to that of `lengths_of`."""
    batch_dim, dim = dims.index(BATCH), dims.index(0)
    if not isinstance(x, RaggedTensor):
        x = make_ragged(x, [dim], batch_dim)
        if isinstance(lengths_of, RaggedTensor):
            x = x.narrow(dim, 0, lengths_of.size(dim))
    assert isinstance(x, RaggedTensor)
    if x._form.dims != dims:
        raise mixes_items(
            op,
            f"needs the batch in dim {batch_dim} and the sequence in dim {dim}, but the batch is in dim "
            f"{x._form.batch_dim}. Check batch_first, or transpose the input",
        )
    return x


def attend(
    query: RaggedTensor, key: RaggedTensor, value: RaggedTensor, *, masks: list[torch.Tensor], **options: Any
) -> RaggedTensor:
    """Attention on `(batch, heads, length, dim)` operands."""
    queries, keys = query._form.layout, key._form.layout
    require_same_batch("attend across", queries.batch, keys.batch)
    require_same_lengths("use as keys and values", keys.counts, value._form.layout.counts)
    q, k, v = cast_as_autocast(stored(query), stored(key), stored(value))
    window, bias = read_masks(masks, queries.counts, keys.counts, q.dtype)
    return mark(attention(q, k, v, queries.offsets, keys.offsets, window=window, bias=bias, **options), query._form)


@rule(F.scaled_dot_product_attention)
def scaled_dot_product_attention(
    op: Op,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    given = query, key, value
    query, key, value = (
        with_static(x, range(1, x.dim() - 2), spare=x.dim() - 2) if isinstance(x, RaggedTensor) else x
        for x in (query, key, value)
    )
    forms, rank = [x._form for x in (query, key, value) if isinstance(x, RaggedTensor)], query.dim()
    if not forms or any(BATCH in form.dims[-2:] for form in forms):
        raise mixes_items(op, "needs a ragged query, key or value, with the batch dim before the last two")
    if {key.dim(), value.dim()} != {rank} or {form.dims for form in forms} != {
        (BATCH, *[STATIC] * (rank - 3), 0, STATIC)
    }:
        if (
            attn_mask is None
            or (mask := _cut_mask(attn_mask, query, key, forms[0].batch_dim - len(forms[0].dims))) is attn_mask
        ):
            return NotImplemented
        return op(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if enable_gqa and rank > 3 and (rank > 4 or key.size(1) != value.size(1)):
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    operands, masks = [query, key, value], [] if attn_mask is None else [attn_mask]
    heads = query.shape[1:-2]
    # The kernel shares key heads itself. Any other broadcast is spelled out, into one dim of heads.
    if rank != 4 or key.size(1) != value.size(1) or not (enable_gqa or key.size(1) in (1, *heads)):
        heads = torch.broadcast_shapes(*(x.shape[1:-2] for x in operands))
        operands = [_one_head_dim(x, heads) for x in operands]
        masks = [_one_head_dim(_cut_heads(mask, given), heads) if mask.dim() > 2 else mask for mask in masks]
    q, k, v = (x if isinstance(x, RaggedTensor) else x.expand(forms[0].layout.batch, -1, -1, -1) for x in operands)
    sequences = (as_sequences(op, x, _HEADS_FIRST, other) for x, other in ((q, None), (k, v), (v, k)))
    result: Any = attend(*sequences, masks=masks, scale=scale, causal=is_causal, dropout=dropout_p)
    if not isinstance(query, RaggedTensor):
        result = make_static(result, 2, query.size(-2))
    return result if rank == 4 else result.reshape((result.size(0), *heads, *result.shape[2:]))


def _cut_mask(mask: torch.Tensor, query: torch.Tensor, key: torch.Tensor, batch_dim: int) -> torch.Tensor:
    """The part of the mask that each item would be given alone. `batch_dim` counts from the end."""
    whole = mask[(None,) * (query.dim() - mask.dim())]
    pairs = zip(whole.shape, (*query.shape[:-1], key.size(-2)), strict=False)
    lengths = {
        dim: size.each
        for dim, (given, size) in enumerate(pairs)
        if isinstance(size, Length) and not isinstance(given, Length) and given != 1
    }
    return cut_to("mask", whole, lengths, whole.dim() + batch_dim) if lengths else mask


def _cut_heads(mask: torch.Tensor, operands: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """A dense mask that spans a ragged dim of heads, all of one size, gives its first entries."""
    for dim in range(max(-mask.dim(), 1 - operands[0].dim()), -2):
        sizes = [x.size(dim) for x in operands]
        if any(isinstance(size, Length) for size in sizes) and type(mask.size(dim)) is int:
            mask = mask.narrow(dim, 0, min(max(map(int, sizes)), mask.size(dim)))
    return mask


def _one_head_dim(x: torch.Tensor, heads: torch.Size) -> torch.Tensor:
    x = x[(None,) * (len(heads) + 3 - x.dim())]
    return x.expand(-1, *heads, -1, -1).unsqueeze(1).flatten(1, -3)
