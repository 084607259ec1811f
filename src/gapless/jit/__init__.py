"""Generates vector code for the CPU at run time. It knows no operator; see docs/kernels.md."""

from .builder import CACHE_LINE, Builder, round_up, routine
from .cache import cache_folder
from .kernel import Kernel, Launch, described_kernel, kernel, loaded_kernels
from .maths import exp, gelu
from .pointer import Matrix, Pointer
from .target import Target, current_target, runnable_targets
from .values import PAIR, Index, Value, Variable, fma, join, maximum, minimum, where

__all__ = [
    "CACHE_LINE", "PAIR", "Builder", "Index", "Kernel", "Launch", "Matrix", "Pointer", "Target", "Value", "Variable",
    "cache_folder", "current_target", "described_kernel", "exp", "fma", "gelu", "join", "kernel", "loaded_kernels",
    "maximum", "minimum", "round_up", "routine", "runnable_targets", "where",
]  # fmt: skip
