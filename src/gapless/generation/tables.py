"""What a decoder derives from positions and masks, for all tokens up to some length.

It is read off the model's own code, run on a probe. A mask must amount to a causal window, with a bias that depends
only on the distance to the key.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..frozen.graph import Misfit, Node, Uncapturable
from ..frozen.moves import item_rows
from ..frozen.rows import Rows
from ..frozen.sizes import Values
from ..frozen.steps import Attention, Import, Mask
from ..frozen.views import Buffer
from ..kernels.paged import UNLIMITED, Layer, Variant
from .decoder import PROBE_PADDING, SHORTEST_PROBE, Decoder
from .slices import Slicer

LONGEST = 1 << 17
_HIDDEN = -5e3  # a bias this far below that of the query's own key leaves a key no weight
_QUERIES = 24  # of each of the three runs of a mask's rows that are checked


class Table(NamedTuple):
    rows: torch.Tensor  # `(reach, width)`
    counts_padding: bool  # whether a token's row is its column in the padded batch, and not its place in its item


class Sight(NamedTuple):
    """What a causal query sees: `(heads or 1, reach)` biases, of which the last is for its own key."""

    bias: torch.Tensor
    window: int


class Tables:
    """Raises `Uncapturable` if the model's code takes another path before `reach` tokens, or has no positions left."""

    def __init__(self, decoder: Decoder, reach: int) -> None:
        self.reach = reach = max(reach, SHORTEST_PROBE)
        if reach > LONGEST:
            raise Uncapturable(f"it may run to more than {LONGEST:,} tokens")
        long, short = _Probe(decoder, reach), _Probe(decoder, SHORTEST_PROBE)
        self.tables: dict[Buffer, Table] = {step.out: long.table(step) for step in decoder.tables}
        for step in decoder.tables:
            _require_close(short.table(step).rows, self.tables[step.out].rows[:SHORTEST_PROBE])
        self.counts_padding = any(table.counts_padding for table in self.tables.values())

        own = [step for step in decoder.attentions if not decoder.is_cross(step)]
        cross = [step for step in decoder.attentions if decoder.is_cross(step)]
        sights = {mask: long.sight(mask) for mask in {step.mask for step in own}}
        for mask, sight in sights.items():
            _require_close(short.sight(mask).bias, sight.bias[:, -SHORTEST_PROBE:], 1e-6 * reach)
        hides = {each.hides_source_padding(mask) for mask in {step.mask for step in cross} for each in (long, short)}
        if len(hides) > 1:
            raise Uncapturable("only some of its layers hide the padding of the encoder's output")
        self.hides_source_padding = hides == {True}

        self.layers: dict[Attention, Layer] = {}
        self.cells, self.source_cells = self._add_layers(own, sights), self._add_layers(cross, {})
        self.windows = {self.layers[step].window for step in own}

    def _add_layers(self, steps: list[Attention], sights: dict[Mask, Sight]) -> int:
        """Returns the cells of a page."""
        start, biases = 0, dict[Mask, torch.Tensor | None]()
        for step in steps:
            sight, heads = sights.get(step.mask), step.query.heads
            if sight and step.mask not in biases and sight.bias[:, -sight.window :].any():
                biases[step.mask] = sight.bias.expand(heads, -1).contiguous()
            bias, shape = biases.get(step.mask), (step.key.heads, heads // step.key.heads, step.key.dim, step.value.dim)
            variant = Variant(step.out.dtype, *shape, sight is not None, bias is not None)
            self.layers[step] = Layer(variant, start, step.scale, sight.window if sight else UNLIMITED, bias)
            start += variant.cells
        return start


class _Probe:
    def __init__(self, decoder: Decoder, length: int) -> None:
        self._inputs, self._length = decoder.probe(length), length
        found = decoder.signature.values_for([x.shape for x in self._inputs])
        if found is None:
            raise Uncapturable(f"its code takes another path by {length:,} tokens")
        self._values: Values = found[0]
        starts = torch.tensor([0, length // 2, length - _QUERIES], device=decoder.device)
        runs = starts[:, None] + torch.arange(_QUERIES, device=decoder.device)
        self._queries = runs.clamp(0, length - 1).unique()
        results: dict[Node, Any] = dict(zip(decoder.inputs, self._inputs, strict=True))
        self._slice = Slicer(results, self._values, self._queries)
        try:
            for check in decoder.checks:
                self._slice.whole(check)
        except Misfit:
            raise Uncapturable(f"its code takes another path by {length:,} tokens") from None

    def table(self, step: Import) -> Table:
        cells = item_rows(step, self._slice.whole(step.node), self._values).to(step.out.dtype)
        plain, padded = cells.reshape(2, self._length, -1)
        if step.limit is not None and not 0 <= plain.min() <= plain.max() < step.limit:
            raise Uncapturable(f"it may run past its table of {step.limit:,} positions")
        counts_padding = not _are_close(padded[PROBE_PADDING:], plain[:-PROBE_PADDING])
        if counts_padding:
            _require_close(padded[PROBE_PADDING:], plain[PROBE_PADDING:])
        return Table(plain.clone(memory_format=torch.contiguous_format), counts_padding)

    def sight(self, mask: Mask) -> Sight:
        if mask.bias is None:
            raise Uncapturable("its attention takes no mask")
        bias, queries = self._bias(mask, self._length), self._queries[:, None]
        own = bias.take_along_dim(queries[None, None], 3)
        bias = (bias - own).clamp(min=_HIDDEN)  # a softmax ignores what a whole row has
        last, keys = bias[0, :, -1], torch.arange(self._length, device=bias.device)
        expected = last[:, (self._length - 1 - queries + keys).clamp(max=self._length - 1)]
        expected = expected.masked_fill(keys > queries, _HIDDEN)
        is_real = self._queries >= PROBE_PADDING
        rounding = 1e-6 * float(own[0].abs().max())
        is_alike = _are_close(bias[0], expected, rounding) and _are_close(
            bias[1, :, is_real], expected.masked_fill(keys < PROBE_PADDING, _HIDDEN)[:, is_real], rounding
        )
        if not is_alike or own[0].min() <= _HIDDEN / 5:
            raise Uncapturable("its attention is not causal, or its mask depends on more than the distance")
        farthest = int((last > _HIDDEN).any(0).nonzero()[0])
        return Sight(last.clone(), self._length - farthest if farthest else UNLIMITED)

    def hides_source_padding(self, mask: Mask) -> bool:
        if mask.bias is None and not mask.is_causal:
            return False
        is_real = self._inputs.source_mask.bool()[:, None, None]
        if mask.bias is not None:
            bias = self._bias(mask, is_real.size(3)).clamp(min=_HIDDEN)
            if (bias == torch.where(is_real, 0, _HIDDEN)).all():
                return True
        raise Uncapturable("its attention to the encoder's output has a mask or a bias of its own")

    def _bias(self, mask: Mask, keys: int) -> torch.Tensor:
        """`(2, heads or 1, the queries that are checked, keys)`"""
        assert isinstance(mask.bias, Node)
        bias = self._slice(mask.bias, -2)
        items, heads, _, columns = Rows([self._values]).shape(mask.shape)
        bias = bias.reshape(items, heads, -1, columns).expand(2, -1, len(self._queries), keys)
        return torch.where(bias, 0.0, -torch.inf).float() if bias.dtype == torch.bool else bias.float()


def _are_close(a: torch.Tensor, b: torch.Tensor, rounding: float = 0) -> bool:
    return torch.allclose(a.double(), b.double(), rtol=1e-6, atol=1e-6 + rounding)


def _require_close(a: torch.Tensor, b: torch.Tensor, rounding: float = 0) -> None:
    if not _are_close(a, b, rounding):
        raise Uncapturable("what it computes from a position depends on the length or on the padding")
