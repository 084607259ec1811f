"""The random generator, and dropout, in plain torch.

The generator has no state: whether cell (row, column) is kept is a hash of the seed, the row and the
column. So a mask is the same on any target and any number of threads, and backward recomputes it.
"""

import torch

COLUMNS = 1024  # dropout sees its input as rows of this many elements
MULTIPLIERS = (0x7FEB352D, 0x846CA68B)  # from Chris Wellons's search for low-bias 32-bit hashes
_WORD = 0xFFFFFFFF


def threshold(p: float) -> int:
    """The signed 32-bit hash from which on a cell is kept."""
    return min(round(p * 2**32), _WORD) - 2**31


def gain(p: float) -> float:
    """What kept cells are multiplied by."""
    return 1 / (1 - p) if p < 1 else 0.0


def keeps(seed: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, p: float) -> torch.Tensor:
    """Whether each cell is kept. `rows` and `columns` are int64, and broadcast."""
    low, high = seed & _WORD, seed >> 32 & _WORD
    row_keys, column_keys = _mix(_mix(rows + low) ^ high), _mix(_mix(columns + high) + low)
    return (_scramble(row_keys ^ column_keys) ^ 2**31) - 2**31 >= threshold(p)


def dropout(x: torch.Tensor, seed: torch.Tensor, p: float) -> torch.Tensor:
    cells = torch.arange(x.numel(), device=x.device).view(x.shape)
    return x * keeps(seed, cells // COLUMNS, cells % COLUMNS, p) * gain(p)


def _scramble(x: torch.Tensor) -> torch.Tensor:
    x = x * MULTIPLIERS[0] & _WORD
    return (x ^ x >> 15) * MULTIPLIERS[1] & _WORD


def _mix(x: torch.Tensor) -> torch.Tensor:
    x = x & _WORD
    x = _scramble(x ^ x >> 16)
    return x ^ x >> 16
