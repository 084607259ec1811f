"""`nn.MultiheadAttention`, and through it `nn.Transformer` and its parts."""

from typing import Any

import torch
import torch.nn.functional as F

from ...kernels.operator import cast_as_autocast
from ..dispatch import Op, mixes_items, rule
from ..form import BATCH, STATIC, Form
from ..masks import additive, needed_masks
from ..rearrange import make_static
from ..tensor import RaggedTensor, mark, stored
from .attention import as_sequences, attend
from .shape import positions

_TIME_MAJOR = (0, BATCH, STATIC)


@rule(F.multi_head_attention_forward)
def multi_head_attention(
    op: Op,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    embed_dim: int,
    heads: int,
    in_weight: Any,
    in_bias: torch.Tensor | None,
    bias_k: torch.Tensor | None,
    bias_v: torch.Tensor | None,
    add_zero_attn: bool,
    dropout: float,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor | None,
    *,
    training: bool,
    key_padding_mask: torch.Tensor | None,
    need_weights: bool,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    use_separate_proj_weight: bool,
    q_proj_weight: Any,
    k_proj_weight: Any,
    v_proj_weight: Any,
    static_k: torch.Tensor | None,
    static_v: torch.Tensor | None,
    average_attn_weights: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if static_k is not None or static_v is not None or {query.dim(), key.dim(), value.dim()} != {3}:
        raise mixes_items(op, "on a ragged batch needs inputs of 3 dims, and no static_k or static_v")
    if query.size(2) != embed_dim or embed_dim % heads:
        raise ValueError(f"attention with {heads} heads over {embed_dim} features got a query with {query.size(2)}.")
    inputs = [as_sequences(op, x, _TIME_MAJOR, other) for x, other in ((query, None), (key, value), (value, key))]
    weights = (q_proj_weight, k_proj_weight, v_proj_weight) if use_separate_proj_weight else in_weight.chunk(3)
    q, k, v = _project(inputs, weights, [None] * 3 if in_bias is None else in_bias.chunk(3), heads)

    # torch takes is_causal on trust unless it has to build a mask anyway.
    causal = is_causal and (attn_mask is None or (key_padding_mask is None and not need_weights))
    masks = _masks(None if causal else attn_mask, key_padding_mask, q.size(0), heads)
    extra = [] if bias_k is None or bias_v is None else [(bias_k, bias_v)]
    extra += [(stored(k).new_zeros(embed_dim),) * 2] * add_zero_attn
    dropout = dropout if training else 0.0
    probabilities: Any = None
    if need_weights or extra:
        mixed, probabilities = _attend_in_the_open(q, k, v, masks, causal, dropout, extra)
    else:
        mixed = attend(q, k, v, masks=masks, causal=causal, dropout=dropout)
    del q, k, v

    out: Any = mark(F.linear(stored(mixed).flatten(1), out_weight, out_bias), inputs[0]._form)
    if not isinstance(query, RaggedTensor):
        out = make_static(out, 0, len(query))
    if not need_weights:
        return out, None
    for dim, operand in ((3, key if isinstance(key, RaggedTensor) else value), (2, query)):
        if not isinstance(operand, RaggedTensor):
            probabilities = make_static(probabilities, dim, len(operand) + len(extra) * (dim == 3))
    return out, probabilities.mean(1) if average_attn_weights else probabilities


def _project(inputs: list[RaggedTensor], weights: Any, biases: Any, heads: int) -> list[RaggedTensor]:
    """Query, key and value as `(batch, heads, length, dim)`.

    Three products, not one that is three times as wide: its gradient would have to be copied together.
    """
    shared = {id(x): cast_as_autocast(stored(x))[0] for x in inputs}  # cast once, so backward saves one copy
    return [
        mark(
            F.linear(shared[id(x)], weight, bias).unflatten(1, (heads, -1)),
            Form(x._form.layout, (BATCH, STATIC, 0, STATIC)),
        )
        for x, weight, bias in zip(inputs, weights, biases, strict=True)
    ]


def _masks(
    attn_mask: torch.Tensor | None, padding_mask: torch.Tensor | None, batch: int, heads: int
) -> list[torch.Tensor]:
    """The masks as scaled_dot_product_attention takes them. Here, unlike there, True hides."""
    masks = []
    if attn_mask is not None:
        if attn_mask.dim() != 2 and (attn_mask.dim() != 3 or attn_mask.size(0) != batch * heads):
            raise ValueError(
                f"attn_mask must be (queries, keys) or ({batch * heads}, queries, keys), not {tuple(attn_mask.shape)}."
            )
        masks.append(attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, (batch, heads)))
    if padding_mask is not None:
        if padding_mask.dim() != 2 or padding_mask.size(0) != batch:
            raise ValueError(f"key_padding_mask must be ({batch}, keys), not {tuple(padding_mask.shape)}.")
        masks.append(padding_mask[:, None, None])
    return [~mask if mask.dtype == torch.bool else mask for mask in masks]


def _attend_in_the_open(
    q: RaggedTensor,
    k: RaggedTensor,
    v: RaggedTensor,
    masks: list[torch.Tensor],
    causal: bool,
    dropout: float,
    extra: list[Any],
) -> tuple[torch.Tensor, Any]:
    """Attention that also returns its weights, packed. `extra` holds keys and values that follow each item's."""
    scaled, values = q * q.size(3) ** -0.5, v.view_as(v)
    scores: Any = scaled @ k.mT
    for mask in needed_masks(masks, q._form.layout.counts, k._form.layout.counts):
        scores = scores + additive(mask, scores.dtype).to(scores.dtype)
    for pair in extra:
        extra_key, extra_value = (x.to(q.dtype).view(1, q.size(1), 1, -1).expand(q.size(0), -1, -1, -1) for x in pair)
        scores, values = torch.cat([scores, scaled @ extra_key.mT], 3), torch.cat([values, extra_value], 2)
    if causal:
        scores = scores.masked_fill(positions(scores, 3) > positions(scores, 2), -torch.inf)
    probabilities = F.dropout(scores.softmax(3), dropout)
    return probabilities @ values, probabilities
