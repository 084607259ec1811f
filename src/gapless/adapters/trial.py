"""Models that gapless 0.1 pickled name this class. `PackedForward` drops what they hold of it."""

from typing import NamedTuple


class Padding(NamedTuple):
    left: bool
    foreign: bool
