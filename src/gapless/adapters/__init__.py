"""Finds the parts of a model that gapless can speed up, and changes them in place. One file for each kind of model."""

from .apply import accelerate, restore
from .custom import register_adapter
from .freezing import freeze
from .prompts import generate
from .report import AccelerateReport

__all__ = ["AccelerateReport", "accelerate", "freeze", "generate", "register_adapter", "restore"]
