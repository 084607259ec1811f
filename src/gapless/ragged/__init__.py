"""Batches of items that differ in size, held without padding."""

from . import rules
from .collate import collate, register_collate
from .construct import from_packed, from_padded, pack
from .custom import register_rule
from .fallback import item_by_item
from .layout import Layout
from .sampler import TokenBatchSampler
from .tensor import RaggedTensor
from .transforms import watch_transforms

# These two build on the classes that call them, so they are handed in from here.
RaggedTensor._fallback = staticmethod(item_by_item)
Layout.on_creation = staticmethod(watch_transforms)

__all__ = [
    "RaggedTensor", "TokenBatchSampler", "collate", "from_packed", "from_padded", "pack", "register_collate",
    "register_rule", "rules",
]  # fmt: skip
