"""A captured call, lowered, fused and planned: all that is worked out once for any sizes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from ..ragged import RaggedTensor
from ..ragged.form import BATCH
from . import rules  # noqa: F401  (registers them)
from .arena import Plan
from .capture import Capture
from .fuse import fuse
from .graph import Node, Uncapturable, in_order
from .itemwise import Itemwise
from .lowering import Lowering, Shared
from .rewrite import simplify
from .rows import Rows
from .sizes import is_symbolic
from .steps import Attention, Export, Import, Kernel, Map, Mask, Step, TorchOp, Unfold, Weighing
from .views import Buffer, Space, axis_dims, new_view


class Program:
    """Its nodes are computed at one of three times.

    *Constants* are, now. *Early* ones need only the sizes and the masks, and are computed once for each of those.
    The rest are `steps`, which run in each call.
    """

    def __init__(self, captured: Capture, tensors: Sequence[torch.Tensor], shared: Shared) -> None:
        graph, self.signature, self.build = captured.graph, captured.signature, captured.build
        replaced = simplify(graph)
        self.inputs, self.orders = graph.inputs, captured.orders
        self.leaves = [replaced[x] if isinstance(x, Node) else x for x in captured.leaves]
        self.ragged = frozenset(self.signature.ragged)
        low = Lowering(graph, shared)
        for node in graph.nodes:
            low.add(node)
            if node.number is not None and isinstance(x := tensors[node.number], RaggedTensor):
                _start_ragged(low, node, x._form.dims)
        self.views = {node: low.views[node] for node in graph.outputs if node in low.views}
        self.sources = low.sources
        ends = [Export(node, view) for node, view in self.views.items()]
        steps = fuse(low.steps + list[Step](ends), [*graph.outputs, *graph.checks], shared)
        steps = [step for step in steps if step not in ends]

        self.masks: list[Mask] = list(dict.fromkeys(step.mask for step in steps if isinstance(step, Attention)))
        biases = [mask.bias for mask in self.masks if isinstance(mask.bias, Node)]
        self.mask_inputs = sorted(frozenset[int]().union(*(self.sources[bias].inputs for bias in biases)))
        self.early_checks = [node for node in graph.checks if self.is_early(node)]
        self.early_imports = [step for step in steps if isinstance(step, Import) and self.is_early(step.node)]
        steps = [step for step in steps if not (isinstance(step, TorchOp | Import) and self.is_early(step.node))]
        # What needs no kernel runs first, so that the kernels follow each other.
        self.steps = sorted(steps, key=self._needs_a_kernel)
        needed = [x for step in steps for x in step.reads() if isinstance(x, Node)] + graph.outputs
        self.early_nodes = [node for node in dict.fromkeys(needed) if self.is_early(node)]
        wanted = [*self.early_nodes, *self.early_checks, *biases, *(step.node for step in self.early_imports)]
        self.constants = self._constants(low, wanted)

        exported = [step.view.buffer.owner for step in steps if isinstance(step, Export)]
        exported += [view.buffer.owner for view in self.views.values()]
        imported = [step.out for step in steps if isinstance(step, Import)]
        self.outside = {buffer: 1 + n for n, buffer in enumerate(dict.fromkeys(exported + imported))}  # the arena
        self.imported = {*imported, *(step.out for step in self.early_imports)}
        self.packable = set[Space]() if self.ragged else self._packable()
        if self.ragged:
            check = Itemwise(self.ragged, self.signature.batch, self.sources)
            check.nodes(graph.nodes, wanted, self.early_nodes)
            check.steps([*self.steps, *self.early_imports])
            check.outputs(self.leaves, self.views)
        elsewhere = {*self.outside, *self.imported}
        self.plan = Plan(self.steps, elsewhere, Rows([graph.hints]).bytes_of)
        self.stages = self._stages()
        self.lasting: dict[Any, Any] = {}
        self.skips_padding = True  # until an output's padding is read

    def is_early(self, node: Node) -> bool:
        sources = self.sources[node]
        return not sources.is_late and sources.inputs.issubset(self.mask_inputs)

    def kernel_count(self) -> int:
        return sum(isinstance(step, Kernel) for step in self.steps)

    def torch_calls(self) -> Counter[str]:
        """The ops that torch runs on the results of kernels."""
        return Counter(
            step.node.name for step in self.steps if isinstance(step, TorchOp) and self._needs_a_kernel(step)
        )

    def _needs_a_kernel(self, step: Step) -> bool:
        if isinstance(step, Import) and step.node.number is not None:
            return False
        return not isinstance(step, TorchOp | Import) or self.sources[step.node].is_late

    def _stages(self) -> list[tuple[list[Any], list[Node | Buffer]]]:
        """Each run of kernels and each other step, with the tensors that nothing needs after it."""
        groups: list[list[Step]] = []
        for step in self.steps:
            if groups and isinstance(step, Kernel) and isinstance(groups[-1][0], Kernel):
                groups[-1].append(step)
            else:
                groups.append([step])
        needed: set[Any] = {*self.leaves, *(view.buffer.owner for view in self.views.values())}
        stages = []
        for group in reversed(groups):
            read = {x.owner if isinstance(x, Buffer) else x for step in group for x in step.reads()}
            stages.append((group, [x for x in read - needed if isinstance(x, Node) or x in self.outside]))
            needed.update(read)
        return stages[::-1]

    def _constants(self, low: Lowering, wanted: list[Node]) -> dict[Node, Any]:
        """Those that are wanted, or that something else needs directly."""
        varying = [node for node in in_order(wanted) if not self.sources[node].is_constant]
        needed = wanted + [x for node in varying for x in node.operands()]
        return {node: low.constant(node) for node in needed if self.sources[node].is_constant}

    def _packable(self) -> set[Space]:
        """The spaces whose rows only attention mixes, and that torch doesn't see before the call ends."""
        spaces = {mask.keys.space for mask in self.masks}
        for step in self.steps:
            if isinstance(step, Export):
                spaces.discard(step.view.buffer.space)
            elif isinstance(step, Map) and step.pool:
                spaces -= {step.pool[1].space, step.out.space}
            elif isinstance(step, Weighing | Unfold) and step.window:
                spaces -= {step.window.cells.space, step.window.windows.space}
            elif isinstance(step, Attention) and isinstance(step.mask.bias, Buffer):
                spaces -= {step.mask.queries.space, step.mask.keys.space, step.mask.bias.space}
        return spaces - {view.buffer.space for view in self.views.values() if axis_dims(view) is None}


def _start_ragged(low: Lowering, node: Node, kinds: tuple[int, ...]) -> None:
    """A ragged input's values are rows already. A ragged dim whose size an op fixes, as of colours, becomes columns."""
    rows = [kinds.index(kind) for kind in (BATCH, *range(max(kinds) + 1))]
    fixed = tuple(dim for dim in rows if not is_symbolic(node.shape[dim]))
    rows = [dim for dim in rows if dim not in fixed]
    columns = [dim for dim in range(len(kinds)) if dim not in rows]
    if len(rows) < 2 or any(is_symbolic(node.shape[dim]) for dim in columns):
        raise Uncapturable("no op fixes the size of a ragged batch's features, or one fixes its lengths")
    view = low.views[node] = new_view(node.shape, rows, columns, node.dtype)
    low.sources[node] = low.sources[node]._replace(is_late=True)
    low.steps.append(Import(node, view.buffer, (), (), (*rows, *columns) if fixed else ()))
