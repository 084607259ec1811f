"""Where the kernels keep an atom's features."""

import torch

from ..equivariant.irreps import Irrep, Irreps
from ..jit import CACHE_LINE, current_target, round_up
from ..kernels.memory import new_result
from ..kernels.potential.plan import Block


def lanes_of(dtype: torch.dtype) -> int:
    return current_target().vector_bytes // dtype.itemsize


def odd_lines(size: int, dtype: torch.dtype) -> int:
    """Rounds up to an odd number of cache lines. Rows at that distance spread over all of the cache's sets."""
    line = CACHE_LINE // dtype.itemsize
    return (-(-size // line) | 1) * line


class Layout:
    """Each irrep is one block, which has a run of channels for each component. Each entry starts a vector in it."""

    def __init__(self, irreps: Irreps, dtype: torch.dtype) -> None:
        self.irreps, self.dtype = irreps, dtype
        widths = [round_up(mul, lanes_of(dtype)) for mul, _ in irreps]
        self.blocks: dict[Irrep, Block] = {}
        entries, end = {}, 0
        for irrep in dict.fromkeys(irrep for _, irrep in irreps):
            numbers = [n for n, entry in enumerate(irreps) if entry.ir == irrep]
            width, start = sum(widths[n] for n in numbers), end
            self.blocks[irrep] = Block(start, irrep.dim, width, width)
            for n in numbers:
                entries[n] = Block(start, irrep.dim, width, widths[n])
                start += widths[n]
            end += irrep.dim * width
        self.entries = [entries[n] for n in range(len(irreps))]
        self.size = odd_lines(end, dtype)

    def channels(self, irrep: Irrep) -> torch.Tensor:
        """Where e3nn's channels of an irrep are among the block's."""
        own = [(block, mul) for block, (mul, each) in zip(self.entries, self.irreps, strict=True) if each == irrep]
        return torch.cat([torch.arange(mul) + block.offset for block, mul in own]) - self.blocks[irrep].offset

    def places(self) -> torch.Tensor:
        """Where each number of a row in e3nn's layout is."""
        found = [
            (block.offset + torch.arange(mul)[:, None] + block.stride * torch.arange(block.dim)).flatten()
            for block, (mul, _) in zip(self.entries, self.irreps, strict=True)
        ]
        return torch.cat(found)

    def components(self) -> tuple[int, ...]:
        """Where the channels of each component of each entry start."""
        return tuple(block.offset + n * block.stride for block in self.entries for n in range(block.dim))

    def empty(self, rows: int) -> torch.Tensor:
        return new_result((rows, self.size), self.dtype)
