"""A ragged call is captured as a dense one. That is sound only if its program treats each item alone."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from .fuse import written_by
from .graph import Node, Uncapturable, in_order
from .sizes import Size, symbols_of
from .sources import Sources
from .steps import Attention, Export, Grid, Map, Pick, RowIndex, Step, TorchOp, Unfold, Weighing
from .views import Buffer, View, axis_dims


def _refuse(what: str) -> NoReturn:
    raise Uncapturable(f"{what} has no kernel for a ragged batch")


class Itemwise:
    """All that has a ragged size must be in a kernel's rows, or derive from each item's sizes alone."""

    def __init__(self, ragged: frozenset[str], batch: Size, sources: dict[Node, Sources]) -> None:
        self._ragged, self._batch, self._sources = ragged, batch, sources

    def _is_ragged(self, sizes: Iterable[Any]) -> bool:
        return not self._ragged.isdisjoint(symbols_of(sizes))

    def nodes(self, nodes: Sequence[Node], early: Sequence[Node], read_by_torch: Sequence[Node]) -> None:
        for node in nodes:
            is_cut = node.name in ("slice", "narrow") and self._is_ragged([node.args[0].shape[node.args[1]]])
            if is_cut and not self._is_ragged([node.shape[node.args[1]]]):  # eagerly, that dim stays ragged
                _refuse("a slice of a fixed length")
        for node in in_order(early):
            is_each_items = not self._ragged.isdisjoint(self._sources[node].symbols)
            if is_each_items and (node in read_by_torch or self._sources[node].inputs):
                _refuse(node.name)
            if any(self._is_ragged([x]) and self._batch.name in symbols_of([x]) for x in node.leaves()):
                _refuse("the number of all positions")

    def steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, TorchOp):
                shapes = [size for operand in step.node.operands() for size in operand.shape]
                if self._is_ragged([*step.node.leaves(), *shapes]):
                    _refuse(step.node.name)
        for step in steps:
            made = written_by(step)
            if isinstance(made, Buffer) and self._is_ragged(made.space) and made.space[0] != self._batch:
                _refuse("a tensor whose batch dim is not its outermost")
            if isinstance(step, Export) and self._is_ragged(step.view.buffer.space):
                _refuse("a reshape")
            if isinstance(step, Attention) and self._is_ragged([step.scale]):
                _refuse("a scale that depends on the length")
            if any(self._is_ragged(grid.space) and grid.items != self._batch for grid in _grids(step)):
                _refuse("an op along some of an item's dims")
            for index in _indices(step):
                keeps_items = index.picks[:1] == (Pick(0),) and index.target[:1] == (self._batch,)
                if self._is_ragged(index.source) and not keeps_items:
                    _refuse("a slice of the items")

    def outputs(self, leaves: Sequence[Any], views: dict[Node, View]) -> None:
        for leaf in leaves:
            if isinstance(leaf, Node) and self._is_ragged(leaf.shape) and axis_dims(views.get(leaf)) is None:
                _refuse("an output's reshape")
            if self._is_ragged([leaf]):
                _refuse("a size as an output")


def _grids(step: Step) -> list[Grid]:
    if isinstance(step, Attention):
        return [step.mask.queries, step.mask.keys]
    if isinstance(step, Map) and step.pool:
        return [step.pool[1]]
    if isinstance(step, Weighing | Unfold) and step.window:
        return [step.window.cells, step.window.windows]
    return []


def _indices(step: Step) -> list[RowIndex]:
    reads = step.formula.reads() if isinstance(step, Map) else []
    return [read.index for read in reads if isinstance(read.index, RowIndex)]
