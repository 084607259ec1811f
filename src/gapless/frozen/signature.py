"""Which calls a program fits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..ragged import RaggedTensor
from ..ragged.form import BATCH, STATIC
from ..ragged.tensor import stored
from ..torch_private import SymbolicTensors
from .graph import Uncapturable
from .sizes import Values, is_symbolic, settled


class Signature:
    """Inputs that agree in a dim share a symbol for it. The sizes 0 and 1 stay as they are."""

    def __init__(self, tensors: Sequence[torch.Tensor], symbolic: SymbolicTensors) -> None:
        self._places: list[list[tuple[int, int]]] = []  # for each symbol, the inputs and dims that have it
        self._fixed: list[tuple[int, int, int]] = []
        self.shapes: list[list[Any]] = []
        self.batch: Any = None  # the symbols of a ragged call
        self.ragged: list[Any] = []
        self._numbers: dict[Any, int] = {}
        for number, x in enumerate(tensors):
            kinds = x._form.dims if isinstance(x, RaggedTensor) else (STATIC,) * x.dim()
            self.shapes.append(
                [self._size(symbolic, number, *each) for each in enumerate(zip(kinds, shape_of(x), strict=True))]
            )
        self.hints = [int(np.max(shape_of(tensors[places[0][0]])[places[0][1]])) for places in self._places]

    def _size(self, symbolic: SymbolicTensors, number: int, dim: int, found: tuple[int, Any]) -> Any:
        kind, size = found
        if kind < 0 and size < 2:
            self._fixed.append((number, dim, size))
            return size
        key = size.tobytes() if kind >= 0 else (0 if kind == BATCH else dim, size)
        if key not in self._numbers:
            self._numbers[key] = len(self._places)
            self._places.append([])
            symbolic.new_size(max(int(np.max(size)), 2))
        self._places[self._numbers[key]].append((number, dim))
        symbol = symbolic.sizes[self._numbers[key]]
        if kind == BATCH:
            self.batch = symbol
        elif kind >= 0:
            self.ragged.append(symbol)
        return symbol

    def finish(self, symbolic: SymbolicTensors, names: list[str]) -> None:
        """Keeps only plain data."""
        self._holds, self._names = symbolic.assumptions(), names
        self.batch, ragged = settled(self.batch), list(filter(is_symbolic, map(settled, self.ragged)))
        if self.ragged and not (ragged and all(is_symbolic(x) and x.is_Symbol for x in (self.batch, *ragged))):
            raise Uncapturable("it needs a ragged batch's sizes as plain numbers")
        self.ragged = [size.name for size in ragged]
        del self.shapes, self._numbers

    def values_for(self, shapes: Sequence[Sequence[Any]]) -> list[Values] | None:
        """The symbols' values, for each item of a ragged call; None if the program doesn't fit."""
        if any(shapes[number][dim] != size for number, dim, size in self._fixed):
            return None
        sizes = [[shapes[number][dim] for number, dim in places] for places in self._places]
        if not self.ragged:
            rows = [[first for first, *_ in sizes]] if all(len(set(same)) == 1 for same in sizes) else []
        elif all(np.array_equal(first, other) for first, *others in sizes for other in others):
            rows = np.stack(np.broadcast_arrays(*(first for first, *_ in sizes)), axis=1).tolist()
        else:
            rows = []
        if not rows or not all(min(row, default=2) >= 2 and self._holds(row) for row in set(map(tuple, rows))):
            return None
        return [dict(zip(self._names, row, strict=True)) for row in rows]


def shape_of(x: torch.Tensor) -> Sequence[Any]:
    """A ragged dim has an array of the items' lengths."""
    if not isinstance(x, RaggedTensor):
        return x.shape
    (layout, dims), static = x._form, iter(stored(x).shape[1:])
    return [
        layout.batch if kind == BATCH else next(static) if kind == STATIC else layout.lengths(kind) for kind in dims
    ]
