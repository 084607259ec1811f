"""MACE's symmetric contraction, a polynomial in each channel's components, as a sparse contraction."""

from collections.abc import Sequence

import numpy as np
import torch

from ..kernels.contraction import SAMPLE, Block, Contraction, Factor, Operand, Path, Terms


def symmetric_text(outputs: Sequence[Sequence[torch.Tensor]], channels: int, dim: int) -> str:
    """It takes x as `(nodes, channels * dim)` and the weights as `(nodes, all weights * channels)`.

    Each output irrep has a tensor `(components, dim, ..., dim, weights)` of coefficients for each power of x.
    """
    x = Factor(Block(0, dim, 1, dim), 0, None)
    paths, weights, offset = [], 0, 0
    for powers in outputs:
        components = len(powers[0])
        out = Factor(Block(offset, components, 1, components), None, 0)
        for dense in powers:
            weight = Factor(Block(weights, dense.size(-1), channels, 1), 1, None)
            if (terms := monomials(dense)).coefficients:
                paths.append(Path((out, *[x] * (dense.dim() - 2), weight), terms, channels))
            weights += dense.size(-1) * channels
        offset += components * channels
    operands = Operand(SAMPLE, channels * dim), Operand(SAMPLE, weights)
    return Contraction(operands, (Operand(SAMPLE, offset),), tuple(paths)).text


def monomials(dense: torch.Tensor) -> Terms:
    """Sums the terms that differ only in the order of x's components. Many cancel, to within the dtype's rounding."""
    places = dense.nonzero().numpy(force=True)
    values = dense[dense != 0].double().numpy(force=True)
    places[:, 1:-1].sort(axis=1)
    places, owners = np.unique(places, axis=0, return_inverse=True)
    sums = np.bincount(owners.reshape(-1), values, len(places))
    kept = np.abs(sums) > 8 * torch.finfo(dense.dtype).eps * np.abs(values).max(initial=0)
    return Terms(tuple(sums[kept].tolist()), tuple(map(tuple, places[kept].T.tolist())))
