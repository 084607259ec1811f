"""The specification of the paged cache."""

import torch

from .plan import FIELDS, PAGE, Layer, Memory, Reads


def _of_layer(pages: torch.Tensor, layer: Layer) -> torch.Tensor:
    """`(pages, PAGE, heads, dim + value dim)`"""
    cells = pages[:, layer.start : layer.start + layer.variant.cells]
    return cells.unflatten(1, (layer.variant.heads, PAGE, -1)).transpose(1, 2)


def append(key: torch.Tensor, value: torch.Tensor, layer: Layer, memory: Memory, slots: torch.Tensor) -> None:
    """`key` and `value` are `(tokens, key heads, dim)`, and `slots` has one for each token."""
    rows, first = torch.cat((key, value), 2), 0
    for block in memory.blocks:
        page = slots // PAGE - first
        is_here = (page >= 0) & (page < len(block))
        _of_layer(block, layer)[page[is_here], slots[is_here] % PAGE] = rows[is_here]
        first += len(block)


def attend(query: torch.Tensor, layer: Layer, memory: Memory, reads: Reads) -> torch.Tensor:
    """From `(tokens, heads, dim)` to `(tokens, heads, value dim)`."""
    variant = layer.variant
    stored = torch.cat([_of_layer(block, layer) for block in memory.blocks]).flatten(0, 1)
    out = query.new_empty(*query.shape[:2], variant.value_dim)
    for row, tokens, first_slot, keys in reads.pieces[1:].view(-1, len(FIELDS)).tolist():
        seen = stored[reads.slots[first_slot : first_slot + keys]].float().repeat_interleave(variant.group, 1)
        key, value = seen.transpose(0, 1).split((variant.dim, variant.value_dim), 2)
        scores = query[row : row + tokens].float().transpose(0, 1) @ key.mT * layer.scale
        if variant.is_causal:
            places = torch.arange(keys, device=query.device)
            distance = places[keys - tokens :, None] - places
            if layer.bias is not None:
                scores = scores + layer.bias.flip(1)[:, distance.clamp(min=0)]
            scores = scores.masked_fill((distance < 0) | (distance >= layer.window), -torch.inf)
        out[row : row + tokens] = (scores.softmax(2) @ value).transpose(0, 1)
    return out
