"""Runs a part of a record again, for gradients that the calls outside that part must not touch."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..torch_private import version_of
from .batches import Batch, Integer
from .calls import in_state
from .execute import Executor
from .graph import Node, Program, Step, Value, located
from .record import Reach, Record, takes_gradient
from .report import MapReport


class Replay:
    """`aliases` stand for the record's inputs, so that the gradients stop there and fire none of the inputs' hooks.

    `tracked` are the ids of the inputs that took a gradient when the record ran.
    """

    def __init__(self, record: Record, tracked: Sequence[int]) -> None:
        self._record, self.aliases = record, dict[int, Batch]()
        self._tracked, self._creates_graph = set(tracked), torch.is_grad_enabled()
        self._programs: dict[Program, Program] = {}
        self._values: dict[int, Value] = {}

    def run(self, results: Sequence[int], reach: Reach) -> list[torch.Tensor]:
        """The results again. Calls run together only if they did before, and their gradients take the same way."""
        record = self._record
        with in_state((True, record.state[1])):
            nodes, executor = self._nodes(results), Executor(MapReport())
            for group in record.groups:
                parts: dict[Hashable, list[Node]] = {}
                for number in filter(nodes.__contains__, group):
                    flow = reach.flows[number]
                    key = number if self._creates_graph else (flow.steps, *flow.inputs)
                    parts.setdefault(key, []).append(nodes[number])
                for part in parts.values():
                    executor.run(part)
            return [batch.row(row) for batch, row in (located(self._values[number]) for number in results)]

    def _nodes(self, results: Sequence[int]) -> dict[int, Node]:
        record, needed, kept = self._record, set[Any](results), []
        stop = len(record.sources)
        for at in reversed(range(len(record.numbers))):
            number, program, start = record.numbers[at], record.programs[at], stop - record.input_counts[at]
            if not needed.isdisjoint(range(number, number + len(program.metas))):
                kept.append((number, program, record.sources[start:stop]))
                needed.update(record.sources[start:stop])
            stop = start
        nodes = {}
        for number, program, sources in reversed(kept):
            node = Node(self._program(program), list(map(self._value, sources)), -1, number, sys._getframe())
            node.draws = record.draws.get(number)
            nodes[number] = node
            self._values.update((number + n, (node, n)) for n in range(len(program.metas)))
        return nodes

    def _value(self, source: Any) -> Value:
        if type(source) is int:
            return self._values[source]
        if type(source) is Integer:
            return source
        if type(source) is Batch:
            return self._alias(source.tensor)
        batch, row = source
        return Batch(batch.row(row), None)

    def _program(self, program: Program) -> Program:
        if program not in self._programs:
            steps = [
                Step(step.call, tuple(n if isinstance(n, int) else self._alias(n).tensor for n in step.operands))
                for step in program.steps
            ]
            self._programs[program] = Program(steps, program.results, program.metas, program.signature)
        return self._programs[program]

    def _alias(self, original: torch.Tensor) -> Batch:
        key = id(original)
        if key not in self.aliases:
            x = self._record.inputs[key]
            is_detached = key in self._tracked and not takes_gradient(x)  # since the record ran
            if version_of(x) != self._record.versions[key] or (is_detached and self._creates_graph):
                raise RuntimeError(
                    f"a tensor of shape {tuple(x.shape)} that gapless.map read has since been changed in place, and "
                    "this backward pass must compute a part of the batch again. Change a clone of it instead."
                )
            if is_detached:
                x = x.detach().requires_grad_()
            self.aliases[key] = Batch(x.view_as(x) if takes_gradient(x) else x.detach(), None)
        return self.aliases[key]
