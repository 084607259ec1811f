"""How attention holds the operands of its products: as it computes them, or in bf16 pairs along the depth."""

import contextlib
from contextlib import AbstractContextManager

import torch

from ....jit import PAIR, Builder, Index, Matrix, Value, amx
from ....jit.pairs import load_pairs_across, load_pairs_down, pairs_in
from ....jit.tiles import load_tile, new_tile


class Factors:
    """A left operand has its depth *across* its columns, and a right one *down* its rows. Here both are plain tiles."""

    step = 1  # along the depth, in one lane

    def __init__(self, k: Builder, dtype: torch.dtype) -> None:
        self._k, self._dtype = k, dtype

    def prepared(self) -> AbstractContextManager[None]:
        """What a thread must be inside to multiply."""
        return contextlib.nullcontext()

    def new_across(self, rows: int, depth: int) -> Matrix:
        return new_tile(self._k, self._dtype, rows, -(-depth // self.step))

    def new_down(self, depth: int, columns: int) -> Matrix:
        return new_tile(self._k, self._dtype, -(-depth // self.step), columns)

    def load_across(self, tile: Matrix, source: Matrix, rows: Value, depth: Index) -> None:
        load_tile(self._k, tile, source, rows, depth)

    def load_down(self, tile: Matrix, source: Matrix, depth: Value, columns: Index, scale: Value | None = None) -> None:
        load_tile(self._k, tile, source, depth, columns, scale)

    def load_transposed(
        self, tile: Matrix, source: Matrix, rows: Value, depth: int, scale: Value | None = None
    ) -> None:
        """`source.T` as a right operand."""
        load_tile(self._k, tile, source.T, depth, rows, scale)

    def left(self, tile: Matrix, most_rows: int, rows: Value, columns: Value, transposed: bool = False) -> Matrix:
        """A tile of results, or its transpose, as a left operand."""
        return tile.T if transposed else tile


class PairedFactors(Factors):
    """Weights are rounded to bf16, as in torch's own kernel. Nothing is scaled, since that would round it again."""

    step = 2

    def __init__(self, k: Builder, most_queries: int) -> None:
        super().__init__(k, PAIR)
        self._most_queries = most_queries

    def prepared(self) -> AbstractContextManager[None]:
        return amx.configured(self._k) if amx.is_usable(self._k.target) else super().prepared()

    def load_across(self, tile: Matrix, source: Matrix, rows: Value, depth: Index) -> None:
        load_pairs_across(self._k, tile, source, rows, depth)

    def load_down(self, tile: Matrix, source: Matrix, depth: Value, columns: Index, scale: Value | None = None) -> None:
        assert scale is None
        load_pairs_down(self._k, tile, source, depth, columns)

    def load_transposed(
        self, tile: Matrix, source: Matrix, rows: Value, depth: int, scale: Value | None = None
    ) -> None:
        assert scale is None
        paired = self.new_across(self._most_queries, depth)
        self.load_across(paired, source, rows, depth)
        load_tile(self._k, tile, paired.T, pairs_in(depth), rows)

    def left(self, tile: Matrix, most_rows: int, rows: Value, columns: Value, transposed: bool = False) -> Matrix:
        if not transposed:
            self.load_across(paired := self.new_across(most_rows, self._most_queries), tile, rows, columns)
            return paired
        self.load_down(paired := self.new_down(most_rows, self._most_queries), tile, rows, columns)
        if not amx.is_usable(self._k.target):
            return paired.T
        moved = self.new_across(self._most_queries, most_rows)  # the matrix unit loads whole rows
        load_tile(self._k, moved, paired.T, columns, pairs_in(rows))
        return moved
