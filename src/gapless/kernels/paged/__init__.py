"""Attention against a paged cache, for generation. Only `generation/` uses it, and that builds its tables.

Each back end has `append(key, value, layer, memory, slots)` and `attend(query, layer, memory, reads)`.
"""

from .plan import PAGE, UNLIMITED, Layer, Memory, Reads, Variant, piece_table

__all__ = ["PAGE", "UNLIMITED", "Layer", "Memory", "Reads", "Variant", "piece_table"]
