"""Padded tensors whose padding is unknown: how `accelerate` runs the stock call on the real tokens alone.

An op runs only if a rule shows which of its results don't depend on the unknown cells. See docs/architecture.md.
"""

import functools

from ..torch_private import outside_mode
from . import dispatch, rules
from .attempt import Attempt
from .recipe import Modes
from .rules.products import each_row
from .tensor import PaddedTensor
from .tokens import ReadsPadding, Side

# These build on the class that calls them, so they are handed in from here.
# A call that was handed straight to the class, past an `Attempt`, runs with that set aside, as all others do.
PaddedTensor._call = staticmethod(functools.partial(outside_mode, Attempt, dispatch.call))
PaddedTensor._call_below = staticmethod(dispatch.call_below)

__all__ = ["Attempt", "Modes", "PaddedTensor", "ReadsPadding", "Side", "dispatch", "each_row", "rules"]
