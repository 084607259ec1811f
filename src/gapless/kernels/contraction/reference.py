"""A contraction in plain torch, with dense coefficients."""

from collections.abc import Sequence

import torch

from .plan import RECEIVER, SAMPLE, SENDER, SHARED, Block, Contraction, Edges, Path

_COMPONENTS = "abcdefghijklmnop"


def contract(
    contraction: Contraction, operands: Sequence[torch.Tensor], edges: Edges | None, counts: dict[str, int]
) -> list[torch.Tensor]:
    like, nodes = operands[0], dict(zip((SENDER, RECEIVER), edges or (), strict=False))
    rows = [
        x.index_select(0, nodes[kind]) if kind in nodes else x
        for x, (kind, _) in zip(operands, contraction.operands, strict=True)
    ]
    parts: list[list[tuple[torch.Tensor, torch.Tensor]]] = [[] for _ in contraction.results]
    for path in contraction.paths:
        for n, (block, _, result) in enumerate(path.factors):
            if result is not None:
                found = _derivative(path, n, rows, counts[SAMPLE], contraction.results[result].rows == SHARED)
                parts[result].append((_places(path, block, like).flatten(), found))
    results = []
    for (kind, size), found_parts in zip(contraction.results, parts, strict=True):
        total = like.new_zeros(1 if kind == SHARED else counts[SAMPLE], size)
        if found_parts:
            places, values = zip(*found_parts, strict=True)
            total = total.index_add(1, torch.cat(places), torch.cat(values, 1))
        index = nodes.get(kind)
        total = total if index is None else like.new_zeros(counts[kind], size).index_add(0, index, total)
        results.append(total[0] if kind == SHARED else total)
    return results


def _derivative(path: Path, by: int, rows: list[torch.Tensor], samples: int, summed: bool) -> torch.Tensor:
    like = rows[0]
    dense = torch.zeros([factor.block.dim for factor in path.factors], dtype=like.dtype, device=like.device)
    dense[path.terms.picks] = torch.tensor(path.terms.coefficients, dtype=like.dtype, device=like.device)
    tensors, names = [dense], [_COMPONENTS[: dense.dim()]]
    for n, (block, source, _) in enumerate(path.factors):
        if n != by and source is not None:
            tensors.append(_entries(rows[source], _places(path, block, like)))
            names.append("Z" * (rows[source].dim() - 1) + _letters(n, block))
    for letter, size in zip("ZUVW", (samples, path.channels, path.repeats, path.mixed or 1), strict=True):
        if not any(letter in name for name in names):
            tensors, names = [*tensors, like.new_ones(size)], [*names, letter]
    found = torch.einsum(f"{','.join(names)}->{'Z' * (not summed)}{_letters(by, path.factors[by].block)}", *tensors)
    return found.reshape(1, -1) if summed else found.flatten(1)


def _entries(x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """`x[..., places]`, whose gradient torch can't vectorise in forward mode."""
    return x.index_select(-1, places.flatten()).view(x.shape[:-1] + places.shape)


def _letters(factor: int, block: Block) -> str:
    return _COMPONENTS[factor] + "".join(letter for letter, stride in zip("UVW", block[3:], strict=True) if stride)


def _places(path: Path, block: Block, like: torch.Tensor) -> torch.Tensor:
    """Where each entry is in a row, with a dim for each index that the block has."""
    places = torch.tensor(block.offset, device=like.device)
    for size, stride in path.axes(block):
        if stride:
            places = places[..., None] + stride * torch.arange(size, device=like.device)
    return places
