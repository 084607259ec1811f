"""Time, memory and waste: for `inspect`, the command line and the benchmarks."""

from .memory import peak_bytes
from .timing import interleave, seconds

__all__ = ["interleave", "peak_bytes", "seconds"]
