"""Ragged batches in `torch.compile`. Importing this imports the compiler, and hooks into it.

The rules plan on the host, from the lengths, so the compiler can't trace through them. Each op is *rehearsed* instead:
its rule runs on a few sample batches that have no data, and the ATen ops that it calls are recorded. If the recordings
differ only in what the graph can compute from the offsets, those ops go into the graph. Otherwise the graph breaks.
"""

from .hooks import install

install()
