"""Runs code that is written for one example as a padding-free batch. See docs/autobatch.md."""

from .report import MapReport
from .run import map

__all__ = ["MapReport", "map"]
