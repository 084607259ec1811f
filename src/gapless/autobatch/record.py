"""What is kept of the nodes that ran together, until their backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..torch_private import version_of
from .batches import Batch, Row
from .calls import current_state
from .flow import Flow, may_save_its_operands
from .graph import Node, located

# The number of a value that the record makes; a tensor that existed already; or an earlier result with no gradient.
Source = int | Batch | Row

MOST_COPIED = 1 << 16  # elements of an input that is about to be overwritten


class Reach(NamedTuple):
    """What one backward pass reaches: the flow in each node, and the sources that get a gradient from a node."""

    flows: dict[int, Flow]
    sources: set[Source]


def takes_gradient(x: torch.Tensor) -> bool:
    """A view that was taken under `no_grad` claims to need one. Once its base has changed, torch refuses it any."""
    try:
        return x.requires_grad and (x.grad_fn is not None or x.is_leaf)
    except RuntimeError:
        return False


class Change:
    """A tensor that may be written to, and its `values` before that. Without them, it is taken to have changed.

    Autograd is not told of a change through `.data` or NumPy, so in the loop a backward pass reads the changed values.
    A batch holds copies, and would not. `key` is the id of the record's input that this tensor is, if it is one.
    """

    def __init__(self, tensor: torch.Tensor, key: int | None, values: torch.Tensor | None) -> None:
        self.alias = tensor.detach()  # with its graph, the record would keep itself alive
        self.key, self._values, self._version = key, values, version_of(tensor)

    def is_seen_by_autograd(self) -> bool:
        return version_of(self.alias) != self._version

    def has_happened(self) -> bool:
        if self._values is None:
            return True
        if self.is_seen_by_autograd() or torch.equal(self.alias, self._values):
            return False
        return not torch.allclose(self.alias, self._values, rtol=0, atol=0, equal_nan=True)


class Record:
    """Its nodes are flat lists, mostly of ints, since objects that outlive a `map` would slow the garbage collector.

    results: the values that leave the record with a gradient.
    inputs: by their id, the tensors that it reads; or copies, of those that were overwritten.
    holders: the user's tensor for each value that still had one when the nodes ran.
    """

    def __init__(self, nodes: list[Node]) -> None:
        self.state = current_state()
        self.numbers = [node.number for node in nodes]
        self.programs = [node.program for node in nodes]
        self.input_counts = [len(node.inputs) for node in nodes]
        self.sources: list[Any] = [
            value if type(value) is not tuple else located(value) if value[0].columns else value[0].number + value[1]
            for node in nodes
            for value in node.inputs
        ]
        self.draws = {node.number: node.draws for node in nodes if node.draws}
        self.groups: list[list[int]] = []
        self.results: list[int] = []
        self.holders: dict[int, weakref.ref[torch.Tensor]] = {}
        self.inputs = {id(source.tensor): source.tensor for source in self.sources if type(source) is Batch}
        self.inputs.update((id(x), x) for program in set(self.programs) for x in program.held)
        self.versions = dict(zip(self.inputs, map(version_of, self.inputs.values()), strict=True))
        self.changes: list[Change] = []
        self._originals: dict[int, torch.Tensor] = {}  # kept alive, so that their ids stay theirs

    def reach(self, results: Sequence[int]) -> Reach:
        """From the results that have a gradient. It visits every node, so it is spelled out for speed."""
        asked, wanted, flows = set(results), set[Source](), dict[int, Flow]()
        sources, stop = self.sources, len(self.sources)
        for number, program, count in zip(self.numbers[::-1], self.programs[::-1], self.input_counts[::-1]):  # noqa: B905
            outputs: tuple[int, ...]
            if len(program.metas) == 1:
                outputs = (0,) if number in wanted or number in asked else ()
            else:
                outputs = tuple([n for n in range(len(program.metas)) if number + n in wanted or number + n in asked])
            flow = program.signature.flows.get(outputs)
            if flow is None:
                flow = program.signature.flows[outputs] = Flow(program, count, outputs)
            flows[number] = flow
            stop -= count
            for n in flow.inputs:
                wanted.add(sources[stop + n])
            for n in flow.reused:
                wanted.add(number + n)
        return Reach(flows, wanted)

    def idle_nodes(self, reach: Reach, results: Sequence[int]) -> set[int]:
        """Those with a step that gets no gradient. Zeros are harmless in a view of a value that does get one."""
        if all(flow.is_whole for flow in set(reach.flows.values())):
            return set()
        live: set[Source] = reach.sources | set(results)
        idle, start = set(), 0
        for number, program, count in zip(self.numbers, self.programs, self.input_counts, strict=True):
            flow = reach.flows[number]
            if not flow.is_whole and flow.is_view and self.sources[start] in live:
                live.update(range(number, number + len(program.metas)))
            elif not flow.is_whole:
                idle.add(number)
            start += count
        return idle

    def mixes(self, reach: Reach, idle: set[int]) -> bool:
        """Whether a step ran as one batch for calls that get a gradient and calls that don't."""
        for group in self.groups:
            if idle.isdisjoint(group):
                continue
            if not idle.issuperset(group) or len({reach.flows[number].steps for number in group}) > 1:
                return True
        return False

    def original(self, key: int) -> torch.Tensor:
        return self._originals.get(key, self.inputs[key])

    def before_write(self, key: int) -> None:
        """Keeps the input's values for a replay. A copy of a large buffer for each write would cost too much."""
        x = self.inputs[key]
        if id(x) == key and x.numel() <= MOST_COPIED and version_of(x) == self.versions[key]:
            with torch.inference_mode(False), torch.enable_grad():
                self.inputs[key] = x.clone() if takes_gradient(x) else x.detach().clone()
            self.versions[key] = version_of(self.inputs[key])
            self._originals[key] = x

    def saved_inputs(self, reach: Reach) -> set[int]:
        """The ids of the inputs whose values this backward pass may need."""
        found, start = set[int](), 0
        for number, program, count in zip(self.numbers, self.programs, self.input_counts, strict=True):
            flow = reach.flows[number]
            steps = [program.steps[at] for at in flow.steps]
            if any(may_save_its_operands(step.call) for step in steps):
                sources = [self.sources[start + n] for n in flow.inputs]
                found.update(id(source.tensor) for source in sources if type(source) is Batch)
                found.update(id(x) for step in steps for x in step.operands if type(x) is not int)
            start += count
        return found
