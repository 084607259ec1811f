"""Never compute on zeros. The names here, in `sparse` and in `equivariant` are the public API."""

from . import equivariant, sparse
from .adapters import accelerate
from .autobatch import MapReport, map
from .kernels.devices import SlowPathWarning
from .ragged import RaggedTensor, TokenBatchSampler, collate, from_packed, from_padded, pack, register_collate

__version__ = "0.1.0"
__all__ = [
    "MapReport",
    "RaggedTensor",
    "SlowPathWarning",
    "TokenBatchSampler",
    "accelerate",
    "collate",
    "equivariant",
    "from_packed",
    "from_padded",
    "map",
    "pack",
    "register_collate",
    "sparse",
]
