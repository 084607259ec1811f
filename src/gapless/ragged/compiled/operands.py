"""Gives each sample its version of an op's operands."""

import operator
from typing import Any

import torch
from torch.fx import Node

from ...dynamo_private import Trace, example_of, fixed, hint_of, symbols_in
from ...torch_private import expression_of
from .. import batch_dims
from ..batch_dims import Source
from ..numbers import for_the_program
from ..trees import leaves, mapped
from .batches import Batch
from .rehearsal import META, Known, Untraceable
from .samples import HUGE, SAMPLES, Sample

NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NO_LIMIT = 2**62  # from here on, as in a slice to the end


class Operands:
    """`values[node][sample]` is kept for each node that a rehearsed op gave or read."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.batches: list[Batch] = []
        self.values: dict[Node, dict[Sample, Any]] = {}
        self.known = {sample: Known() for sample in SAMPLES}
        self._from_a_batch: set[Node] = set()
        self._looked_at: set[Node] = set()

    def remember(self, node: Node, values: dict[Sample, Any]) -> None:
        """For a result of a rehearsed op."""
        self.values[node] = values
        self._from_a_batch.add(node)

    def has_a_length(self, example: Any, *batches: Batch) -> bool:
        """Whether a symbolic number or a tensor's shape involves a ragged size: of these batches, or else of any."""
        symbols = symbols_in(example)
        return any(not symbols.isdisjoint(symbols_in(batch.length)) for batch in batches or self.batches)

    def prepare(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The arguments with constants for the numbers that no sample changes. Dense tensors get their samples."""
        args, kwargs = mapped(self._prepared, (args, kwargs))
        if any(type(x) is int and HUGE <= abs(x) < _NO_LIMIT for x in leaves((args, kwargs))):
            raise Untraceable("it is given a number that is larger than the samples' lengths")
        if op in (operator.getitem, torch.Tensor.__getitem__, torch.Tensor.narrow, torch.narrow) and not kwargs:
            args = (self._long_enough(args[0], _cuts(args)), *args[1:])
        return args, kwargs

    def of(self, sample: Sample, leaf: Any) -> Any:
        """It runs inside the rehearsal, since the program's sizes turn a torch function mode on."""
        if not isinstance(leaf, Node):
            return leaf
        if leaf in self.values:
            return for_the_program(self.values[leaf][sample])
        if self._is_from_a_batch(leaf):
            args = mapped(lambda x: self.of(sample, x), tuple(leaf.args))
            return leaf.target(*args)  # type: ignore[operator]
        raise AssertionError(f"{leaf} was not prepared")

    def _prepared(self, leaf: Any) -> Any:
        if not isinstance(leaf, Node) or leaf in self.values:
            return leaf
        example = example_of(leaf)
        if isinstance(example, torch.Tensor):
            self.values[leaf] = self.hollow(leaf, [self._sizes(size, leaf) for size in example.shape])
            return leaf
        if leaf.target is torch.Size:
            return tuple(mapped(self._prepared, leaf.args[0]))
        if isinstance(example, torch.Size):
            sizes = [self._sizes(size, leaf) for size in example]
            self.values[leaf] = {sample: torch.Size(each[sample] for each in sizes) for sample in SAMPLES}
            return leaf
        if not isinstance(example, NUMBERS):
            raise Untraceable(f"it is given a {type(example).__name__}")
        if self._is_arithmetic_on_sizes(leaf):
            if self.has_a_length(example) and not expression_of(example).is_polynomial():
                raise Untraceable("it is given a ragged size that was divided, rounded or limited")
            for operand in leaf.all_input_nodes:
                self._keep(operand)
            return leaf
        numbers = self._sizes(example, leaf)
        if len(set(numbers.values())) == 1:
            return numbers[SAMPLES[0]]
        self.values[leaf] = numbers
        return leaf

    def _keep(self, node: Node) -> None:
        prepared = self._prepared(node)
        if prepared is not node:
            self.values[node] = dict.fromkeys(SAMPLES, prepared)

    def _is_arithmetic_on_sizes(self, node: Node) -> bool:
        operands = node.all_input_nodes
        return all(isinstance(example_of(x), NUMBERS) for x in operands) and self._is_from_a_batch(node)

    def _sizes(self, size: Any, owner: Node) -> dict[Sample, Any]:
        """A size that equals a batch's count follows it. Any other is fixed to its present value."""
        for batch in self.batches if type(size) in (int, torch.SymInt) and hint_of(size) is not None else ():
            # A fixed size is only known to count the items if the tensor comes from the batch.
            was_fixed = not symbols_in(batch.items) and batch.items > 1 and self._is_from_a_batch(owner)
            if (symbols_in(size) or was_fixed) and hint_of(size) == hint_of(batch.items) and size == batch.items:
                return {sample: layout.batch for sample, layout in batch.samples.items()}
            if symbols_in(size) and hint_of(size) == hint_of(batch.total) and size == batch.total:
                return {sample: layout.total for sample, layout in batch.samples.items()}
        return dict.fromkeys(SAMPLES, fixed(size))

    def hollow(self, node: Node, sizes: list[dict[Sample, int]]) -> dict[Sample, Any]:
        """A meta tensor of these sizes for each sample, with its dims in the same order in memory as the node's."""
        example, made = example_of(node), {}
        if example.layout != torch.strided or example.is_nested:
            raise Untraceable("it is given a sparse or nested tensor")
        order = list(range(example.dim()))
        if all(map(hint_of, example.stride())):
            order.sort(key=lambda dim: -(hint_of(example.stride(dim)) or 0))
        for sample, known in self.known.items():
            shape = [each[sample] for each in sizes]
            with torch.inference_mode(False):
                made[sample] = torch.empty_permuted(shape, order, dtype=example.dtype, device=META)
            known[made[sample]] = node
            batch_dims.note(made[sample], Source.BATCH if self._is_from_a_batch(node) else Source.SHARED)
        return made

    def _is_from_a_batch(self, node: Node) -> bool:
        if node not in self._looked_at:
            for each in node.graph.nodes:
                if each not in self._looked_at and not self._from_a_batch.isdisjoint(each.all_input_nodes):
                    self._from_a_batch.add(each)
                self._looked_at.add(each)
        return node in self._from_a_batch

    def _long_enough(self, table: Any, cuts: dict[int, Any]) -> Any:
        """For `table[:T]`. The samples get a table that covers their lengths, and real lengths must fit this one."""
        stops = {dim: example_of(stop) for dim, stop in cuts.items() if isinstance(stop, Node)}
        stops = {dim: stop for dim, stop in stops.items() if self.has_a_length(stop)}
        if not stops or type(self.values[table][SAMPLES[0]]) is not torch.Tensor:
            return table
        sizes = [self._sizes(size, table) for size in example_of(table).shape]
        for dim, stop in stops.items():
            self._trace.assume(stop <= fixed(example_of(table).size(dim)))
            sizes[dim] = dict.fromkeys(SAMPLES, 16 * HUGE)
        alias = self._trace.call(torch.ops.aten.alias.default, table).as_proxy().node
        self.values[alias] = self.hollow(alias, sizes)
        return alias


def _cuts(args: tuple[Any, ...]) -> dict[int, Any]:
    """Where `x[index]` or `x.narrow(dim, 0, length)` stops in each dim that it cuts."""
    if len(args) == 4:
        return {args[1]: args[3]} if args[2] == 0 else {}
    entries = [entry for entry in (args[1] if isinstance(args[1], tuple) else [args[1]]) if entry is not None]
    ellipsis = next((n for n, entry in enumerate(entries) if entry is ...), len(entries))
    return {n if n < ellipsis else n - len(entries): x.stop for n, x in enumerate(entries) if isinstance(x, slice)}
