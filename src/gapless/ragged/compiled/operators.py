"""What a compiled graph works out from a batch's offsets. All of it runs on the host."""

from collections.abc import Callable

import numpy as np
import torch

from ...dynamo_private import new_unknown_size
from ...kernels.offsets import Integers, checked
from ...kernels.operator import Operator
from ..layout import Layout

PER_ITEM: dict[str, Callable[[Layout], Integers]] = {
    "lengths": lambda layout: layout.counts,
    "first rows": lambda layout: layout.starts[:-1],
    "last rows": lambda layout: layout.starts[1:] - 1,
    "item numbers": lambda layout: np.arange(layout.batch),
}
PER_ROW: dict[str, Callable[[Layout], Integers]] = {
    "owners": lambda layout: layout.cells[0],
    "positions": lambda layout: layout.cells[1][0],
}
TABLES = {"offsets": lambda layout: layout.starts, **PER_ITEM, **PER_ROW}


def layout_of(offsets: torch.Tensor) -> Layout:
    return Layout.of(checked(offsets).lengths)


def _check(offsets: torch.Tensor, total: int, least: int, most: int) -> torch.Tensor:
    found = checked(offsets, total)
    for item in np.flatnonzero((found.lengths < least) | (found.lengths > most)):
        length = found.lengths[item]
        limit = f"at least {least}" if length < least else f"at most {most}"
        raise ValueError(
            f"item {item} has length {length}, but the compiled function needs {limit}: it asserts that, cuts a table "
            "to the length, or picks a position of each item. Run it uncompiled to see where."
        )
    return found.tensor.clone()


def _fake_table(offsets: torch.Tensor, total: int, name: str) -> torch.Tensor:
    return offsets.new_empty(total if name in PER_ROW else offsets.size(0) - 1)


Operator(
    "checked_offsets(Tensor offsets, SymInt total, int least, int most) -> Tensor",
    _check,
    lambda offsets, *_: offsets.new_empty(offsets.shape, dtype=torch.int64),
)
Operator(
    "table_of_offsets(Tensor offsets, SymInt total, str name) -> Tensor",
    lambda offsets, total, name: torch.tensor(TABLES[name](layout_of(offsets)), device="cpu"),
    _fake_table,
)
# The size of its result is the answer, since the compiler follows sizes better than numbers.
Operator(
    "longest_item(Tensor offsets) -> Tensor",
    lambda offsets: offsets.new_empty(checked(offsets).longest),
    lambda offsets: offsets.new_empty(new_unknown_size(offsets)),
)
