"""Which weights to keep: the largest ones, alone, in blocks, or n of every m."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F


class Structure(NamedTuple):
    block: tuple[int, int] = (1, 1)
    n_of_m: tuple[int, int] | None = None

    def scores(self, matrix: torch.Tensor) -> torch.Tensor:
        """The mean magnitude of each block, on the CPU. The weights that N:M keeps score infinity."""
        scores, (block, n_of_m) = matrix.float().abs().cpu().nan_to_num_(torch.inf, torch.inf), self
        if n_of_m:
            runs = F.pad(scores, (0, -scores.size(1) % n_of_m[1]), value=-1).unflatten(1, (-1, n_of_m[1]))
            return runs.scatter(2, runs.topk(n_of_m[0]).indices, torch.inf).flatten(1)[:, : scores.size(1)]
        if block == (1, 1) or not scores.numel():
            return scores
        size = (min(block[0], len(scores)), min(block[1], scores.size(1)))
        return F.avg_pool2d(scores[None], size, ceil_mode=True)[0]

    def masks(self, matrices: list[torch.Tensor], sparsity: float) -> list[torch.Tensor]:
        """That drop this share of all the matrices together."""
        found = []
        for matrix, keep in zip(matrices, _largest(list(map(self.scores, matrices)), sparsity), strict=True):
            if self.block != (1, 1):
                keep = keep.repeat_interleave(self.block[0], 0).repeat_interleave(self.block[1], 1)
            found.append(keep[: len(matrix), : matrix.size(1)].to(matrix.device))
        return found


def _largest(scores: list[torch.Tensor], sparsity: float) -> list[torch.Tensor]:
    """Masks that drop exactly the smallest share of all the scores; of equal ones, the first."""
    flat = torch.cat([part.flatten() for part in scores]).numpy()
    keep, dropped = np.ones(len(flat), dtype=bool), round(sparsity * len(flat))
    if dropped:
        threshold = np.partition(flat, dropped - 1)[dropped - 1]
        keep = (flat > threshold) | (flat == np.inf) & (sparsity < 1)
        if threshold < np.inf:
            keep[np.flatnonzero(flat == threshold)[dropped - np.count_nonzero(flat < threshold) :]] = True
    parts = torch.from_numpy(keep).split([part.numel() for part in scores])
    return [mask.view(part.shape) for mask, part in zip(parts, scores, strict=True)]
