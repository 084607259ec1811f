"""Removes a graph's placeholders, and makes its outputs ragged again after each run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ...dynamo_private import example_of
from ...torch_private import as_plain_tensors, never_compiled, storage_id, version_of
from ..flattened import Flattened, View, flattened
from ..form import Form
from ..layout import Layout
from ..sizes import BatchSize
from ..tensor import RaggedTensor, mark, stored
from .frame import Frame, placeholder
from .operands import NUMBERS
from .operators import layout_of
from .rehearsal import Untraceable

Restore = Callable[[Any, list[Layout]], Any]


class _Finished(NamedTuple):
    """The compiled bytecode calls `as_subclass` on such an output, which would drop a real batch's lengths."""

    tensor: torch.Tensor

    @never_compiled
    def as_subclass(self, kind: type) -> torch.Tensor:
        return self.tensor


def finish(frame: Frame, module: GraphModule, compile_graph: Callable[[], Any]) -> Callable[..., Any]:
    graph, batches = module.graph, frame.operands.batches
    if any(version_of(base) != version for base, version in frame.copied_views.values()):
        raise Untraceable("it writes to a batch of which it has taken a position or a slice")
    for batch in batches:
        batch.offsets.args = (*batch.offsets.args[:2], *batch.bounds())
    output = graph.output_node()
    given: Any = output.args[0]
    if None in given:  # what Dynamo makes of a symbolic float while a torch function mode is on
        raise Untraceable("a float that comes from a size outlives the graph")
    plain = [node.args[0] if node in frame.variables else node for node in given]
    inputs = graph.find_nodes(op="placeholder")
    written = [storage_id(x) for x in map(example_of, inputs) if isinstance(x, torch.Tensor) and version_of(x)]
    if len(set(written)) < len(written):  # the compiler would pass their base instead, which may be a ragged batch
        raise Untraceable("it writes to one of two inputs that share their memory")
    examples = [example_of(node) for node in (*inputs, *plain) if isinstance(node, Node)]
    visible = {storage_id(x) for x in examples if isinstance(x, torch.Tensor)}
    restores = {n: restore for n, node in enumerate(given) if (restore := _restorer(frame, node, visible))}
    offsets = [batch.offsets for batch in batches]  # as outputs, their checks can't be dropped
    output.args = ((*plain, *offsets),)
    _remove_placeholders(module)
    calls = [node for node in graph.nodes if node.op.startswith("call") and node not in offsets]
    computes = any(not isinstance(example_of(node), NUMBERS) for node in calls)
    compiled, count = compile_graph() if computes else module.forward, len(given)

    def run(*args: Any) -> list[Any]:
        with as_plain_tensors():  # the base of an input's values is the batch
            results = list(compiled(*args))
        layouts = [layout_of(each) for each in results[count:]] if restores else []
        for place, restore in restores.items():
            results[place] = restore(results[place], layouts)
        return results[:count]

    return run


def _restorer(frame: Frame, node: Node, visible: set[int]) -> Restore | None:
    """None for an output that is right as it is. `visible` is the memory that other code can reach."""
    if node in frame.batch_sizes:
        return lambda items, layouts: BatchSize(items)
    if node not in frame.variables:
        return None
    if node in frame.copied_views and storage_id(frame.copied_views[node][0]) in visible:
        raise Untraceable("both a batch and a position or a slice of it outlive the graph")
    sample = frame.sample_of(node)
    if type(sample) is View:
        return lambda values, layouts: _Finished(values)
    if type(sample) not in (RaggedTensor, Flattened):
        raise Untraceable("a tensor that was made from a ragged size, or from row numbers, outlives the graph")
    number, strides = frame.operands.batches.index(frame.batch_of(node)), sample._strides
    dims = sample._form.dims if type(sample) is RaggedTensor else None
    is_time_major = dims is None and sample._time_major

    def restore(values: torch.Tensor, layouts: list[Layout]) -> _Finished:
        layout = layouts[number]
        x: Any = mark(stored(values), Form(layout, dims)) if dims else flattened(stored(values), layout, is_time_major)
        x._strides = strides
        return _Finished(x)

    return restore


def _remove_placeholders(module: GraphModule) -> None:
    """Also the arithmetic on ragged sizes, and the assertions about them, which the offsets' check has taken over."""
    doomed: dict[Node, None] = {}
    for node in module.graph.nodes:
        operands = node.all_input_nodes
        if node.target is placeholder:
            doomed[node] = None
        elif any(operand in doomed for operand in operands):
            is_on_numbers = all(isinstance(example_of(x), NUMBERS) for x in operands)
            if node.op == "output" or not is_on_numbers or isinstance(example_of(node), torch.Tensor):
                raise Untraceable("a ragged size outlives the graph, or reaches an op that can't be traced")
            doomed[node] = None
    for node in reversed(doomed):
        module.graph.erase_node(node)
    module.recompile()
