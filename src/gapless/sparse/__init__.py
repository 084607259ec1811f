"""Pruned layers whose time and memory follow the weights that are left. See docs/sparse.md."""

from .distillation import distill
from .files import load, save
from .layers import SparseConv2d, SparseLinear
from .pretrained import from_pretrained
from .pruning import GradualPruning, prune
from .readers import read_matrix

__all__ = [
    "GradualPruning",
    "SparseConv2d",
    "SparseLinear",
    "distill",
    "from_pretrained",
    "load",
    "prune",
    "read_matrix",
    "save",
]
