"""Traces the ops on ragged batches in one graph.

A tensor that isn't plain, and a ragged size, has a *placeholder* node. The traced code holds those, while the ops that
the rules call go into the graph beside them. `exits` removes the placeholders before the graph is compiled.
"""

import operator
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from ...dynamo_private import Trace, Variable, example_of, node_of
from ...torch_private import version_of
from ..flattened import Flattened
from ..form import Form
from ..numbers import for_a_rule
from ..sizes import BatchSize, Length
from ..stand_ins import Separate
from ..tensor import RaggedTensor, mark
from ..trees import leaves, mapped
from .batches import Batch
from .general import Count, Table, depends_on_lengths, general
from .operands import Operands
from .rehearsal import Recording, Result, Step, Untraceable
from .samples import SAMPLES, WITH_AN_EMPTY_ITEM, Sample


def placeholder(*values: torch.Tensor) -> Any:
    raise AssertionError("a placeholder is removed before its graph runs")


class Frame:
    def __init__(self, trace: Trace, variable_type: type) -> None:
        self.trace, self._variable_type = trace, variable_type
        self.operands = Operands(trace)
        self.variables: dict[Node, Variable] = {}  # of the placeholders that are tensors
        self.batch_sizes: set[Node] = set()
        self.copied_views: dict[Node, tuple[Any, int]] = {}  # each one's base, and the version of that when it was read
        self._samples = list(SAMPLES)

    def sample_of(self, node: Node) -> Any:
        return self.operands.values[node][SAMPLES[0]]

    def batch_of(self, node: Node) -> Batch:
        """Of a ragged or flattened tensor."""
        sample = self.sample_of(node)
        layout = sample._form.layout if isinstance(sample, RaggedTensor) else sample._layout
        return next(batch for batch in self.operands.batches if batch.samples[SAMPLES[0]] is layout)

    def batch_for(self, values: Node, offsets: Node) -> Batch:
        batches = self.operands.batches
        for batch in batches:
            if offsets in (batch.given_offsets, batch.offsets) and example_of(values).size(0) == batch.total:
                return batch
        batches.append(Batch(self.trace, values, offsets, len(batches)))
        return batches[-1]

    def ragged(self, values: Node, batch: Batch, dims: tuple[int, ...], strides: Any = None) -> Variable:
        """The batch that has these packed values."""
        totals = {sample: layout.total for sample, layout in batch.samples.items()}
        static = [dict.fromkeys(SAMPLES, int(size)) for size in example_of(values).shape[1:]]
        made = self.operands.hollow(values, [totals, *static])
        for sample, x in made.items():
            mark(x, Form(batch.samples[sample], dims))._strides = strides
        return self._tensor(made, {})

    def call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variable:
        """Adds an op on nodes and constants."""
        args, kwargs = self.operands.prepare(op, args, kwargs)
        nodes = [x for x in leaves((args, kwargs)) if isinstance(x, Node)]
        tensors = [example_of(x) for x in nodes if x in self.variables or isinstance(example_of(x), torch.Tensor)]
        device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        steps, results, emitted = dict[Sample, list[Step]](), dict[Sample, Any](), dict[tuple[int, int], Variable]()
        try:
            for sample in list(self._samples):
                try:
                    steps[sample], results[sample] = self._rehearse(sample, device, op, args, kwargs)
                except (ValueError, IndexError, RuntimeError):
                    if sample is not WITH_AN_EMPTY_ITEM:
                        raise
                    self._refuse_empty_items(nodes)
                if len(steps) > 1:
                    program = self._general(steps)
                    self._general({sample: self._outline(result) for sample, result in results.items()})
            for number, step in enumerate(program):
                operands, keywords = mapped(lambda x: self._emitted(x, emitted), (step.args, step.kwargs))
                result = self.trace.call(step.op, *operands, **keywords)
                parts = result.items if isinstance(node_of(result), tuple | list) else [result]
                emitted.update({(number, place): part for place, part in enumerate(parts)})
        finally:
            for known in self.operands.known.values():
                known.settle({position: node_of(variable) for position, variable in emitted.items()})
        return self._variable(results, {node_of(variable): variable for variable in emitted.values()})

    def _rehearse(self, sample: Sample, device: torch.device, op: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        recording = Recording(self.operands.known[sample], device)
        try:
            with recording.running():
                args, kwargs = mapped(lambda x: self.operands.of(sample, x), (args, kwargs))
                result = mapped(for_a_rule, op(*args, **kwargs))
        finally:
            if recording.failure:
                raise Untraceable(recording.failure)
        return recording.steps, result

    def _refuse_empty_items(self, nodes: list[Node]) -> None:
        """The op raises for an empty item, as `x[:, 0]` does. So will the graph, for the batches that the op reads."""
        self._samples.remove(WITH_AN_EMPTY_ITEM)
        for batch in self.operands.batches:
            if any(self.operands.has_a_length(example_of(node), batch) for node in nodes):
                self.trace.assume(batch.length >= 1)

    def _general(self, trees: dict[Sample, Any]) -> Any:
        layouts = [[batch.samples[sample] for sample in trees] for batch in self.operands.batches]
        return general(list(trees.values()), layouts)

    def _outline(self, result: Any) -> Any:
        """All of a result that must be the same for each sample."""

        def outline(x: Any) -> Any:
            if isinstance(x, Length):
                return "length", self._batch_with(x)
            if not isinstance(x, torch.Tensor):
                return x
            if isinstance(x, Separate) or x.requires_grad:
                raise Untraceable("it gives a tensor for each item, or a new leaf that requires gradients")
            if isinstance(x, RaggedTensor) and x._form.layout.axes > 1:
                raise Untraceable("it gives a tensor with several ragged dims")
            is_linked = getattr(x, "_link", None) is not None
            return type(x).__name__, x.dtype, is_linked, [outline(size) for size in self._shape_of(x)]

        return [outline(x) for x in leaves(result)]

    def _shape_of(self, x: torch.Tensor) -> list[Any]:
        with Recording(self.operands.known[SAMPLES[0]], x.device).running():
            return [for_a_rule(size) for size in x.shape]

    def _batch_with(self, length: Length) -> int:
        for number, batch in enumerate(self.operands.batches):
            if any(np.array_equal(length.each, layout.counts) for layout in batch.samples.values()):
                return number
        raise Untraceable("it gives the items other lengths")

    def _emitted(self, leaf: Any, emitted: dict[tuple[int, int], Variable]) -> Any:
        if isinstance(leaf, Result):
            return node_of(emitted[leaf.position])
        if isinstance(leaf, Count):
            return self.operands.batches[leaf.batch].count(leaf)
        if isinstance(leaf, Table):
            return self.operands.batches[leaf.batch].table(leaf, [self._emitted(size, {}) for size in leaf.shape])
        if isinstance(leaf, torch.Tensor):
            return node_of(self.trace.call(torch.tensor, leaf.tolist(), dtype=leaf.dtype, device="cpu"))
        return leaf

    def _variable(self, results: dict[Sample, Any], emitted: dict[Node, Variable]) -> Variable:
        """What the traced code gets for these results."""
        first = results[SAMPLES[0]]
        if isinstance(first, tuple | list):
            parts = [{sample: result[n] for sample, result in results.items()} for n in range(len(first))]
            return self.trace.sequence(type(first), [self._variable(part, emitted) for part in parts])
        if isinstance(first, torch.Tensor):
            return self._tensor(results, emitted)
        if isinstance(first, Length):
            variable = self.trace.number(self.operands.batches[self._batch_with(first)].length, placeholder)
        elif isinstance(first, BatchSize):
            variable = self._batch_size(results)
        else:
            found = self._emitted(self._general(results), {})
            return self.trace.call(operator.pos, found) if isinstance(found, Node) else self.trace.constant(found)
        self.operands.remember(node_of(variable), results)
        return variable

    def _batch_size(self, results: dict[Sample, Any]) -> Variable:
        """It must be a node even where it is fixed, since `B * T` differs from `3 * T`."""
        items = self._emitted(self._general(results), {})
        variable = self.trace.number(example_of(items) if isinstance(items, Node) else items, operator.pos, items)
        self.batch_sizes.add(node_of(variable))
        return variable

    def _tensor(self, results: dict[Sample, Any], emitted: dict[Node, Variable]) -> Variable:
        first = results[SAMPLES[0]]
        for node, variable in self.variables.items():
            if self.sample_of(node) is first:  # the op worked in place
                return variable
        values = self._general({sample: self.operands.known[sample].get(x) for sample, x in results.items()})
        if values is None or example_of(values).dtype != first.dtype:
            raise Untraceable("its result isn't what its recorded ops give")
        if type(first) is torch.Tensor:
            variable = emitted.get(values) or self.trace.call(torch.ops.aten.alias.default, values)
        else:
            variable = self._placeholder(results, values)
        self.operands.remember(node_of(variable), results)
        return variable

    def _placeholder(self, results: dict[Sample, Any], values: Node) -> Variable:
        first = results[SAMPLES[0]]
        sizes = self._variable({sample: self._shape_of(x) for sample, x in results.items()}, {})
        shape = [example_of(size) if isinstance(size, Node) else size for size in node_of(sizes)]
        variable = self.trace.subclass(self._variable_type, type(first), shape, placeholder, values)
        node = node_of(variable)
        self.variables[node] = variable
        if isinstance(first, Flattened) and not any(first._layout in x.samples.values() for x in self.operands.batches):
            raise depends_on_lengths()
        if getattr(first, "_link", None) is not None:
            root = self.operands.known[SAMPLES[0]].get(first._link.root())
            assert isinstance(root, Node)
            base = example_of(root)
            self.copied_views[node] = base, version_of(base)
        return variable
