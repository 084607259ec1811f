"""How a group of calls runs as one. A rule serves dense and ragged batches alike, since both have the batch in dim 0.

Each result is checked against the shapes that the calls have alone. A rule raises `Unbatchable` for what it can't do.
"""

from . import layers, pointwise, shape
from .table import RULES, Each, Group, Unbatchable, signature_of

__all__ = ["RULES", "Each", "Group", "Unbatchable", "signature_of"]
