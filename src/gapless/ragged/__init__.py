"""Batches of items that differ in size, held without padding."""

from . import rules
from .collate import collate, register_collate
from .construct import from_packed, from_padded, pack
from .custom import register_rule
from .entry import enter, under_mode
from .fallback import item_by_item
from .flattened import View
from .intercept import intercept
from .layout import Layout
from .numbers import Uneven
from .sampler import TokenBatchSampler
from .stand_ins import StandIn
from .tensor import RaggedTensor
from .watch import SizeMode

# These build on the classes that call them, so they are handed in from here.
RaggedTensor._fallback = staticmethod(item_by_item)
Layout.on_creation = staticmethod(intercept)
RaggedTensor._enter = View._enter = StandIn._enter = Uneven._enter = staticmethod(enter)
SizeMode.handle = staticmethod(under_mode)

__all__ = [
    "RaggedTensor", "TokenBatchSampler", "collate", "from_packed", "from_padded", "pack", "register_collate",
    "register_rule", "rules",
]  # fmt: skip
