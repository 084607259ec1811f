"""Generates vector code for the CPU at run time. It knows no operator; see docs/kernels.md."""

from .builder import Builder, round_up, routine
from .cache import cache_folder
from .halves import compute_dtype
from .kernel import Kernel, kernel, loaded_kernels
from .maths import exp
from .pointer import Pointer
from .target import Target, current_target, runnable_targets
from .values import Index, Value, Variable, fma, maximum, minimum, where

__all__ = [
    "Builder", "Index", "Kernel", "Pointer", "Target", "Value", "Variable", "cache_folder", "compute_dtype",
    "current_target", "exp", "fma", "kernel", "loaded_kernels", "maximum", "minimum", "round_up", "routine",
    "runnable_targets", "where",
]  # fmt: skip
