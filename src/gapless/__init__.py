"""Never compute on zeros. The names here, in `sparse`, `equivariant` and `md` are the public API."""

import gc as _gc

# The new objects would set off a full collection, which takes longer over torch's heap than all of these imports.
_collects = _gc.isenabled()
_gc.disable()
try:
    from . import equivariant, md, sparse
    from .adapters import AccelerateReport, accelerate, freeze, generate, register_adapter, restore
    from .autobatch import MapReport, map
    from .compression import CompressReport, compress, load, save
    from .frozen.report import FreezeReport
    from .kernels.devices import SlowPathWarning
    from .measure.inspection import Inspection
    from .measure.waste import inspect
    from .ragged import RaggedTensor, TokenBatchSampler, from_packed, from_padded, pack, register_rule
    from .ragged.collate import collate, register_collate
finally:
    if _collects:
        _gc.enable()

__version__ = "0.1.0"
__all__ = [
    "AccelerateReport", "CompressReport", "FreezeReport", "Inspection", "MapReport", "RaggedTensor", "SlowPathWarning",
    "TokenBatchSampler", "accelerate", "collate", "compress", "equivariant", "freeze", "from_packed", "from_padded",
    "generate", "inspect", "load", "map", "md", "pack", "register_adapter", "register_collate", "register_rule",
    "restore", "save", "sparse",
]  # fmt: skip
