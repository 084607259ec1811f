"""One pass through a decoder, as the engine hands it to a back end."""

from typing import NamedTuple, Protocol

import torch

from ..kernels.offsets import Integers
from ..kernels.paged import Memory
from .decoder import Decoder
from .tables import Tables


class Keys(NamedTuple):
    """Where attention finds them. The tables are those of `paged.Reads`."""

    memory: Memory
    pieces: Integers
    slots: Integers


class Work(NamedTuple):
    """The arrays have an entry for each token, except for `wanted`."""

    ids: Integers
    positions: Integers  # within the items
    columns: Integers  # in the padded batch
    slots: Integers  # for their keys and values
    wanted: Integers  # the tokens that get logits, in rising order
    own: Keys
    source: Keys | None


class Runner(Protocol):
    """A back end: that of `cpu` or of `gpu`."""

    decoder: Decoder
    tables: Tables
    most_tokens: int  # of a pass

    def store_source(self, states: torch.Tensor, slots: Integers, memory: Memory) -> None: ...

    def run(self, work: Work, logits: torch.Tensor) -> None: ...
