"""A language model's forward pass with no cache, proved to work on each token alone except in its attention.

Such a pass can run on any tokens of any sequences, once its attention reads the earlier keys from a cache.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from ..frozen import rules  # noqa: F401  (registers them)
from ..frozen.capture import Capture, capture
from ..frozen.fuse import fuse
from ..frozen.graph import Node, Uncapturable
from ..frozen.lowering import Lowering, Shared
from ..frozen.rewrite import simplify
from ..frozen.sizes import Values, is_symbolic, symbols_of
from ..frozen.steps import Attention, Export, Grid, Import, Kernel, Map, Product, RowIndex, Step, TorchOp
from ..frozen.views import Axis, Buffer, Columns, View
from ..frozen.widen import stored, widen

PROBE_PADDING = 3  # of the second item of a probe
SHORTEST_PROBE = 11
_SOURCE_MASK = [[1, 1, 1, 1, 0], [0, 1, 0, 1, 1]]


class Inputs(NamedTuple):
    """Of a forward pass, each `(batch, length, ...)`. The last two are an encoder's."""

    ids: torch.Tensor
    mask: torch.Tensor
    positions: torch.Tensor
    states: torch.Tensor
    source_mask: torch.Tensor


def probe(length: int, width: int, dtype: torch.dtype, device: torch.device) -> Inputs:
    """Two items, of which the second is padded on the left. `width` and `dtype` are the encoder's."""
    positions = torch.arange(length, device=device) - torch.tensor([[0], [PROBE_PADDING]], device=device)
    source_mask = torch.tensor(_SOURCE_MASK, device=device)
    states = torch.zeros(*source_mask.shape, width, dtype=dtype, device=device)
    return Inputs(torch.zeros_like(positions), (positions >= 0).long(), positions.clamp(min=0), states, source_mask)


def capture_decoder(model: nn.Module, logits: Callable[..., torch.Tensor], inputs: Inputs, widens: bool) -> Capture:
    """`logits` takes the inputs, and gives `(batch, length, vocabulary)`."""
    captured = capture(model, logits, tuple(inputs), {}, inputs)
    if widens:
        widen(captured.graph)
    simplify(captured.graph)
    return captured


class Decoder:
    """Its `kernels` have a row for each token, or for each position of the encoder's output: the *source*.

    They read three kinds of buffer that no kernel writes: `ids`, `states`, and the `tables`, which positions decide.
    """

    def __init__(self, captured: Capture, inputs: Inputs, shared: Shared, is_for_gpu: bool) -> None:
        graph, self.signature, self.is_for_gpu = captured.graph, captured.signature, is_for_gpu
        self.inputs, self.checks, self.hints = graph.inputs, graph.checks, graph.hints
        self._sample, self.device = inputs, inputs.ids.device
        self.tokens, self.source = self.inputs[0].shape, self.inputs[-1].shape
        if not all(is_symbolic(size) and size.is_Symbol for size in self.tokens):
            raise Uncapturable("its code needs the batch size or the length as a plain number")
        low = Lowering(graph, shared, is_for_gpu)
        for node in graph.nodes:
            low.add(node)
        self._sources, (output,) = low.sources, graph.outputs
        if output not in low.views:
            raise Uncapturable(f"no kernel runs its {output.name}")
        self.logits = low.views[output]
        steps = fuse([*low.steps, Export(output, self.logits)], [output, *graph.checks], shared)[:-1]

        self.kernels = [step for step in steps if isinstance(step, Kernel)]
        self.attentions = [step for step in steps if isinstance(step, Attention)]
        imports = [step for step in steps if isinstance(step, Import)]
        self.ids = [step for step in imports if step.node is self.inputs[0] and step.limit is not None]
        self.states = [step for step in imports if self._is_states(step)]
        self.tables = [step for step in imports if step not in (*self.ids, *self.states)]
        self.vocabulary = min((step.limit or 0 for step in self.ids), default=0)
        self._check(steps)

    def probe(self, length: int) -> Inputs:
        return probe(length, self._sample.states.size(2), self._sample.states.dtype, self.device)

    def sizes(self, rows: int) -> Values:
        """The symbols' values at which both spaces have so many rows."""
        return dict.fromkeys(self.hints, rows) | {self.tokens[0].name: 1}

    def takes_source(self, length: int) -> bool:
        shapes = [x.shape for x in self._sample[:3]] + [(2, max(length, 2), *x.shape[2:]) for x in self._sample[3:]]
        return self.signature.values_for(shapes) is not None

    def is_cross(self, step: Attention) -> bool:
        return step.mask.keys.space != self.tokens

    def _is_states(self, step: Import) -> bool:
        node = stored(step.node)
        is_in_order = list(step.order) == sorted(step.order) and step.out.width == self._sample.states.size(2)
        return node is self.inputs[3] and step.out.space == self.source and is_in_order

    def _is_early(self, node: Node) -> bool:
        """Whether sizes, masks and positions decide it."""
        sources = self._sources[node]
        return not sources.is_late and sources.inputs.isdisjoint((0, 3))

    def _check(self, steps: list[Step]) -> None:
        for step in steps:
            if isinstance(step, TorchOp) and not self._is_early(step.node) and stored(step.node) is not self.inputs[3]:
                raise Uncapturable(f"no kernel runs its {step.node.name} on each token")
            if isinstance(step, Kernel) and not self._keeps_rows_apart(step):
                raise Uncapturable("more than its attention mixes the tokens")
        for step in self.tables:
            sources = self._sources[step.node]
            reads_source = 4 in sources.inputs or sources.symbols & symbols_of(self.source[1:])
            if step.out.space != self.tokens or not self._is_early(step.node) or reads_source:
                raise Uncapturable("it uses a tensor that is neither a constant nor decided by each token's position")
        if not all(map(self._is_early, self.checks)):
            raise Uncapturable("its Python code looks at the tokens")
        if not self.ids or all(map(self.is_cross, self.attentions)) or not self._is_plain(self.logits):
            raise Uncapturable("it is no Transformer from ids to logits")

    def _keeps_rows_apart(self, step: Kernel) -> bool:
        space = step.out.space
        if isinstance(step, Attention):
            own, source = (Grid(x, x[0], x[1:]) for x in (self.tokens, self.source))
            has_early_mask = step.mask.bias is None or (
                isinstance(step.mask.bias, Node) and self._is_early(step.mask.bias)
            )
            is_aligned = step.mask.queries == own and step.mask.keys in (own, source)
            return is_aligned and has_early_mask and not is_symbolic(step.scale)
        if space not in (self.tokens, self.source):
            return False
        if isinstance(step, Map):
            reads = step.formula.reads()
            rows = [read.index if isinstance(read.index, Buffer) else read.buffer for read in reads]
            moves_rows = step.pool is not None or any(isinstance(read.index, RowIndex) for read in reads)
            return not moves_rows and all(x.space == space or x.constant is not None for x in rows)
        return isinstance(step, Product) and step.window is None and step.matrices[0].shape.groups == 1

    def _is_plain(self, logits: View) -> bool:
        """Whether each row of a buffer of their own starts with a token's logits."""
        axes = tuple((Axis(n, size),) for n, size in enumerate(self.tokens))
        if len(logits.dims) != 3 or logits.dims[:2] != axes or logits.offset or logits.buffer.whole:
            return False
        return self.kernels[-1].out is logits.buffer and logits.columns([2]) == [Columns(self.words, 1)]

    @property
    def words(self) -> int:
        """How many logits a token has."""
        return self.logits.dims[2][0].size
