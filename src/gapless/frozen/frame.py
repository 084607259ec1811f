"""Lines up the operands of a formula, which broadcast, with the rows and columns of its result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..kernels.linear import DTYPES
from ..kernels.rowwise import Formula
from .graph import Node
from .lowering import Lowering
from .sizes import Size, are_equal, is_symbolic
from .steps import Pick, Read, RowIndex
from .views import Axis, Buffer, Columns, Dim, View, contiguous_strides, merged, regrouped, run_of


class Unaligned(Exception):
    """An operand can't be read row by row with the others."""


def table_read(table: torch.Tensor, ids: Buffer) -> Formula:
    """The rows of an embedding, for ids that have been checked."""
    return Formula(
        "read", (), Read(Buffer((len(table),), table.size(1), table.dtype, table.contiguous()), 0, (1,), ids)
    )


class Frame:
    """The factors of a result. Its rows are those of the operand that has the most axes.

    The columns are ordered as that operand's are in memory, except that those of dim `last` come last.
    """

    def __init__(self, low: Lowering, shape: Sequence[Size], operands: Sequence[Any], last: int | None = None) -> None:
        views = [low.views[x] for x in operands if isinstance(x, Node) and x in low.views]
        views += [x for x in operands if isinstance(x, View)]
        if not views:
            raise Unaligned
        main = max(views, key=lambda view: (len(view.buffer.space), len(view.factors())))
        self._low, self._shape, self.space = low, tuple(shape), main.buffer.space
        self.dims: list[Dim] = []
        for dim, size in zip(((),) * (len(shape) - len(main.dims)) + main.dims, shape, strict=True):
            if not dim and type(size) is not int:
                raise Unaligned
            is_columns = all(isinstance(factor, Columns) for factor in dim)
            is_split = len(merged(dim)) > 1
            self.dims.append(dim if is_split or not is_columns else run_of(size, dim[-1].stride if dim else 1))  # type: ignore[union-attr]
        # A place is a dim and a factor of it.
        places = [(d, n) for d, dim in enumerate(self.dims) for n, x in enumerate(dim) if isinstance(x, Columns)]
        self._places = sorted(places, key=lambda place: (place[0] == last, -self._columns(place).stride))
        if last is not None and [isinstance(factor, Columns) for factor in self.dims[last]] != [True]:
            raise Unaligned
        self.shape = tuple(self._columns(place).size for place in self._places) or (1,)

    def _columns(self, place: tuple[int, int]) -> Any:
        return self.dims[place[0]][place[1]]

    def read(self, x: Any) -> Formula:
        """Of a node or a number."""
        if is_symbolic(x):
            x = Node(torch.ops.aten.scalar_tensor.default, (x,), {}, (), torch.float32)
            self._low.add(x)
        if not isinstance(x, Node):
            if isinstance(x, complex):
                raise Unaligned
            return Formula("number", (), float(x))
        if x in self._low.views:
            return self.read_view(self._low.views[x])
        if x.name == "embedding" and x.dtype in DTYPES and (formula := self._looked_up(x, *x.args[:2])):
            return formula
        return self.read_view(self._imported(x, x.shape))

    def _looked_up(self, node: Node, weight: Node, ids: Node) -> Formula | None:
        """An embedding of positions is read from its table, which saves a copy for each item."""
        table = self._low.table(weight)
        if (
            table is None
            or not self.space
            or self._places != [(len(self.dims) - 1, 0)]
            or self.shape != node.shape[-1:]
        ):
            return None
        return table_read(table, self._imported(ids, (*ids.shape, 1), len(table)).buffer)

    def read_view(self, view: View) -> Formula:
        if view.buffer.dtype not in DTYPES:
            raise Unaligned
        strides, picks = dict.fromkeys(self._places, 0), {}
        for d, dim in enumerate(((),) * (len(self.dims) - len(view.dims)) + view.dims):
            if not dim:
                continue
            parts = regrouped(dim, [factor.size for factor in self.dims[d]], self._low.hints)
            if parts is None:
                raise Unaligned
            for n, (own, (found, *more)) in enumerate(zip(self.dims[d], parts, strict=True)):
                if more or type(found) is not type(own):
                    raise Unaligned
                if isinstance(found, Axis) and isinstance(own, Axis):
                    picks[found.number] = Pick(own.number)
                elif isinstance(found, Columns):
                    strides[d, n] = found.stride
        index = RowIndex(view.buffer.space, self.space, tuple(picks[n] for n in range(len(picks))))
        is_same = index.source == index.target and all(pick.axis == n for n, pick in enumerate(index.picks))
        read = Read(view.buffer, view.offset, tuple(strides.values()) or (0,), None if is_same or not picks else index)
        return Formula("read", (), read)

    def _imported(self, node: Node, shape: Sequence[Size], limit: int | None = None) -> View:
        """With a dim for each factor. It gets a row for each of the frame's, each item's, or just one.

        With a `limit`, it holds ids, and always gets the frame's rows.
        """
        shape = (1,) * (len(self.dims) - len(shape)) + tuple(shape)
        if node.dtype.is_complex or not all(n == 1 or are_equal(n, m) for n, m in zip(shape, self._shape, strict=True)):
            raise Unaligned
        factors = [(d, factor) for d, dim in enumerate(self.dims) for factor in dim]
        sizes = [1 if shape[d] == 1 else factor.size for d, factor in factors]
        axes = sorted((factor.number, n) for n, (_, factor) in enumerate(factors) if isinstance(factor, Axis))
        rows = [n for _, n in axes]
        if limit is None and all(sizes[n] == 1 for n in rows[1:]):
            rows = rows[:1]
            full = sizes
        else:
            full = [factors[n][1].size if n in rows else size for n, size in enumerate(sizes)]
        columns = [n for n, (_, factor) in enumerate(factors) if isinstance(factor, Columns)]
        columns.sort(
            key=lambda n: self._places.index((factors[n][0], n - [d for d, _ in factors].index(factors[n][0])))
        )
        dtype = node.dtype if node.dtype in DTYPES else torch.float32
        view = self._low.imported(node, sizes, full, rows, columns, dtype if limit is None else torch.int64, limit)
        dims = [tuple(view.factors([n for n, (d, _) in enumerate(factors) if d == dim])) for dim in range(len(shape))]
        return View(view.buffer, tuple(dims))

    def result(self, formula: Formula, dtype: torch.dtype, reduced: int | None = None) -> View:
        """If the formula is a reduction, the `reduced` dim gets the size 1."""
        shape = self.shape if reduced is None else (*self.shape[:-1], 1)
        strides = dict(zip(self._places, contiguous_strides(shape), strict=False))
        dims = [
            tuple(x if isinstance(x, Axis) else Columns(x.size, strides[d, n]) for n, x in enumerate(dim))
            for d, dim in enumerate(self.dims)
        ]
        view = View(self._low.mapped(formula, shape, self.space, dtype), tuple(dims))
        return view if reduced is None else view.with_dim(reduced, ())
