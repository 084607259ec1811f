"""Tells whether a changed model still gives the same answer."""

import math

import torch


def difference(found: torch.Tensor, expected: torch.Tensor, masks: list[torch.Tensor]) -> float:
    """At the real positions, over the norm that is expected. NaNs and infinities must be in the same places."""
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return math.inf
    for mask in masks if found.is_floating_point() else ():
        for dim in range(1, found.dim()):
            if (len(found), found.size(dim)) == mask.shape and not found.movedim(dim, 1)[~mask].any():
                found, expected = found.movedim(dim, 1)[mask], expected.movedim(dim, 1)[mask]
                break
    differs = (found != expected) & ~(found.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    found, expected = (x.to(torch.promote_types(x.dtype, torch.float64)) for x in (found, expected))
    return float(
        ((found - expected)[differs].norm() / expected[expected.isfinite()].norm()).nan_to_num(math.inf, math.inf)
    )


def tolerance(dtype: torch.dtype) -> float:
    """What rounding may pile up to in a deep model."""
    return torch.finfo(dtype).eps ** 0.5 if dtype.is_floating_point or dtype.is_complex else 0.0
