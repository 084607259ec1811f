"""Operators on plain tensors and offsets. They know nothing of the types that users hold.

In each folder, `__init__.py` checks arguments and defines gradients, `reference.py` is the specification
in plain torch, `cpu` generates vector code, and `gpu` is Triton.
"""

from . import contraction, spmm  # noqa: F401  (they tag their per-token operators before `ragged` reads the tags)
