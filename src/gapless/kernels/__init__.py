"""Operators on plain tensors and offsets. They know nothing of the types that users hold.

In each folder, `__init__.py` checks arguments and defines gradients, `reference.py` is the specification
in plain torch, `cpu` generates vector code, and `gpu` is Triton.
"""

# They tag their per-token operators before `ragged` reads the tags.
from . import contraction  # noqa: F401
from .spmm import reading  # noqa: F401
