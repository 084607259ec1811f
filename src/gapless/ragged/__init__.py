"""Batches of items that differ in size, held without padding."""

from . import rules
from .collate import collate, register_collate
from .construct import from_packed, from_padded, pack
from .fallback import item_by_item
from .sampler import TokenBatchSampler
from .tensor import RaggedTensor

RaggedTensor._fallback = staticmethod(item_by_item)

__all__ = [
    "RaggedTensor", "TokenBatchSampler", "collate", "from_packed", "from_padded", "pack", "register_collate", "rules",
]  # fmt: skip
