"""A program at the sizes and masks of one call: its launches, ready to run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..jit.sequence import Argument, LaunchSequence, Place
from ..kernels.memory import LARGE_BYTES, new_result
from ..padded.values import unexpanded
from .arena import Arena
from .emit import Emitter
from .graph import Misfit, Node, in_order
from .masks import find_padding, sight_of
from .moves import exporter, importer, item_rows
from .program import Program
from .rows import ReadsPadding, Rows
from .sizes import Values, is_symbolic, symbols_of, value_of
from .steps import Export, Import, Kernel, Mask
from .views import Buffer

Results = dict[Any, Any]  # the tensors of nodes, and of the buffers that are outside the arena
Action = Callable[[Results, list[int]], None]  # it also takes the addresses of the arena and of those buffers


def bind(program: Program, items: list[Values], tensors: Sequence[torch.Tensor], skips_padding: bool) -> Binding:
    try:
        return Binding(program, items, tensors, skips_padding)
    except ReadsPadding:
        return Binding(program, items, tensors, False)


class Binding:
    def __init__(
        self, program: Program, items: list[Values], tensors: Sequence[torch.Tensor], skips_padding: bool
    ) -> None:
        self.program = program
        self.rows = rows = Rows(items, program.ragged, program.signature.batch)
        early = Early(program, rows, tensors)
        for check in program.early_checks:
            if early.is_ragged(check):
                early.each(check)
            else:
                early.value(check)
        biases = {mask: early.bias(mask) for mask in program.masks}
        if skips_padding and program.packable:
            find_padding(rows, biases, program.packable)
        sights = {mask: sight_of(rows, mask, bias) for mask, bias in biases.items()}
        self._known: Results = {node: early.value(node) for node in program.early_nodes}
        self._imported = {step.out: early.imported(step) for step in program.early_imports}
        self._offsets, self._scratch = program.plan.place(rows.bytes_of)
        self._sequences: list[LaunchSequence] = []
        emit = Emitter(rows, sights, self._place, program.lasting)
        self._actions = [(self._action(steps, emit), finished) for steps, finished in program.stages]
        scratch_bytes = max((sequence.scratch_bytes for sequence in self._sequences), default=0)
        self.arena_bytes = self._scratch + torch.get_num_threads() * scratch_bytes
        held = [*self._imported.values(), *(sight.bias for sight in sights.values())]
        held += [x for node, x in self._known.items() if node not in program.constants]
        self.held_bytes = sum(x.untyped_storage().nbytes() for x in held if type(x) is torch.Tensor) + rows.held_bytes()

    def run(self, tensors: Sequence[torch.Tensor], arena: Arena) -> Results:
        """Gives at least the outputs' nodes, or their buffers."""
        results = self._known | dict(zip(self.program.inputs, tensors, strict=True))
        addresses = [arena.address(self.arena_bytes)] + [0] * len(self.program.outside)
        for action, finished in self._actions:
            action(results, addresses)
            for x in finished:
                del results[x]
        return results | self._imported

    def _place(self, buffer: Buffer, offset: int) -> Argument:
        owner, start = buffer.owner, (buffer.column + offset) * buffer.dtype.itemsize
        if owner in self._offsets:
            return Place(0, self._offsets[owner] + start)
        tensor = self._imported.get(owner, owner.constant)
        if tensor is None:
            return Place(self.program.outside[owner], start)
        return Place(-1, tensor.data_ptr() + start)

    def _launching(self, steps: list[Kernel], emit: Emitter) -> Action:
        sequence, outside = LaunchSequence(list(map(emit, steps)), Place(0, self._scratch)), self.program.outside
        self._sequences.append(sequence)
        made = [
            (x, outside[x], _allocator(self.rows.count(x.space) * x.width, x.dtype))
            for step in steps
            if (x := step.out) in outside
        ]

        def launch(results: Results, addresses: list[int]) -> None:
            for buffer, number, allocate in made:
                tensor = results[buffer] = allocate()
                addresses[number] = tensor.data_ptr()
            sequence(addresses)

        return launch

    def _action(self, steps: list[Any], emit: Emitter) -> Action:
        """For a run of kernels, or one other step."""
        step, values = steps[0], self.rows.values
        if isinstance(step, Kernel):
            return self._launching(steps, emit)
        if isinstance(step, Import):
            return self._importing(step)
        if isinstance(step, Export):
            return self._exporting(step)

        def call(results: Results, addresses: list[int]) -> None:
            results[step.node] = step.node.run(results, values)

        return call

    def _importing(self, step: Import) -> Action:
        convert, number = importer(step, self.rows), self.program.outside[step.out]

        def bring_in(results: Results, addresses: list[int]) -> None:
            tensor = results[step.out] = convert(results[step.node])
            addresses[number] = tensor.data_ptr()

        return bring_in

    def _exporting(self, step: Export) -> Action:
        view, owner, imported = exporter(step.view, self.rows), step.view.buffer.owner, self._imported

        def hand_out(results: Results, addresses: list[int]) -> None:
            results[step.node] = view(imported[owner] if owner in imported else results[owner])

        return hand_out


def _allocator(cells: int, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    if cells * dtype.itemsize >= LARGE_BYTES:
        return functools.partial(new_result, (cells,), dtype)
    return functools.partial(torch.empty(0, dtype=dtype, device="cpu").new_empty, cells)


class Early:
    """Computes the nodes that need only sizes and masks. One that has a ragged size is computed for each item."""

    def __init__(self, program: Program, rows: Rows, tensors: Sequence[torch.Tensor]) -> None:
        self._program, self._rows = program, rows
        # Copies, since what is derived from them outlives the call.
        masks = {program.inputs[number]: tensors[number].clone() for number in program.mask_inputs}
        self._results: Results = program.constants | masks
        self._of_items: dict[Any, Results] = {}

    def is_ragged(self, node: Node) -> bool:
        return not self._program.ragged.isdisjoint(self._program.sources[node].symbols)

    def value(self, node: Node) -> Any:
        return node.evaluate(self._results, self._rows.values)

    def each(self, node: Node) -> list[tuple[Any, Values]]:
        """For each item as a batch of one, with the symbols' values there. Items of one size share it."""
        batch = self._program.signature.batch.name
        for each in in_order([node]):
            if batch in symbols_of(x for x in (*each.args, *each.kwargs.values()) if is_symbolic(x)):
                raise Misfit  # the batch's size is more than a dim of a shape, so the items may differ
        found = []
        for values in self._rows.items:
            alone = values | {batch: 1}
            results = self._of_items.setdefault(tuple(alone.values()), dict(self._program.constants))
            found.append((node.evaluate(results, alone), alone))
        return found

    def imported(self, step: Import) -> torch.Tensor:
        if not self.is_ragged(step.node):
            return importer(step, self._rows)(self.value(step.node))
        if step.out.space[:1] != (self._program.signature.batch,):
            raise Misfit
        parts = [item_rows(step, x, values) for x, values in self.each(step.node)]
        return importer(dataclasses.replace(step, shape=(), full=(), order=()), self._rows)(torch.cat(parts))

    def bias(self, mask: Mask) -> torch.Tensor | None:
        """`(items, heads, queries, keys)`, of which any size may be 1."""
        if not isinstance(mask.bias, Node):
            return None
        if not self.is_ragged(mask.bias):
            return unexpanded(self.value(mask.bias).reshape(self._rows.shape(mask.shape)))
        parts = [x.reshape([value_of(size, values) for size in mask.shape]) for x, values in self.each(mask.bias)]
        padded = parts[0].new_zeros(len(parts), *map(max, zip(*(x.shape[1:] for x in parts), strict=True)))
        for item, x in zip(padded, parts, strict=True):
            item[:, : x.size(2), : x.size(3)] = x[0]
        return padded
