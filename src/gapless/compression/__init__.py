"""Makes a model smaller and faster within a loss that the user allows, and saves frozen models."""

from .folders import load, save
from .report import CompressReport
from .search import compress

__all__ = ["CompressReport", "compress", "load", "save"]
