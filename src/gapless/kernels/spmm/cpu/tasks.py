"""How the kernels for many tokens cut a pattern: into slabs, into tasks, and into the matrix unit's blocks."""

import itertools
import math
from typing import Any

import torch

from ....jit import amx, current_target
from ..pattern import Pattern
from ..plan import Plan
from .walk import sizes_for

_SHORT_SEGMENT = 10  # nonzeros: with fewer, reloading the sums costs more than a slab that outgrows L1
_TRANSPOSE = 4  # of a row or a column, in nonzeros
_NARROWEST = 8  # pairs: with a narrower block, the matrix unit mostly waits for its loads


def cut(pattern: Pattern, plan: Plan, dtype: torch.dtype, panels: int | None) -> tuple[int, int]:
    """The parts of the rows and the shares of the slabs with which the last thread ends soonest.

    Each task transposes its own rows and columns, so more tasks are more work. In a product, each of the `panels` has
    tasks of its own, which take all slabs. In a sampled product, with None, a task takes all panels.
    """
    threads, bands = torch.get_num_threads(), len(plan.bands) - 1

    def finish(choice: tuple[int, int]) -> float:
        parts, shares = choice
        task = pattern.count / (parts * shares) + _TRANSPOSE * (pattern.rows / parts + pattern.columns / shares)
        return -(-(panels or 1) * parts * shares // threads) * task

    def choose() -> tuple[int, int]:
        fewest = max(-(-pattern.rows // sizes_for(current_target(), dtype).rows), 1)
        slabs = 1 if panels is not None else -(-pattern.columns // _depth(pattern, plan, dtype))
        parts = range(fewest, max(min(bands, fewest + threads), fewest) + 1)
        return min(itertools.product(parts, range(1, max(min(slabs, threads), 1) + 1)), key=finish)

    return pattern.remember((cut, threads, dtype, panels), choose)


def walking(pattern: Pattern, plan: Plan, dtype: torch.dtype, tokens: int, parts: int) -> dict[str, Any]:
    """The arguments that `Walk` declares, for about so many parts."""
    sizes, depth = sizes_for(current_target(), dtype), _depth(pattern, plan, dtype)
    cuts = plan.parts(sizes.rows, parts)
    counts = {"part_count": len(cuts) - 1, "band_count": len(plan.bands) - 1, "panels": -(-tokens // sizes.width)}
    extents = {"columns": pattern.columns, "tokens": tokens, "depth": depth, "parts": cuts}
    return plan.arguments | plan.segments(depth) | counts | extents


def matrix_depth(paired: Pattern) -> int:
    """The pairs in one step of the matrix unit, or 0 if the pattern's blocks don't fit it."""
    height, depth = math.gcd(paired.block[0], paired.rows), math.gcd(paired.block[1], paired.columns, amx.SIDE)
    return depth if paired.count and height % amx.SIDE == 0 and depth >= _NARROWEST else 0


def _depth(pattern: Pattern, plan: Plan, dtype: torch.dtype) -> int:
    deepest = sizes_for(current_target(), dtype).depth
    return deepest if plan.heights[0] > 1 or pattern.density * deepest / 2 < _SHORT_SEGMENT else deepest // 2
