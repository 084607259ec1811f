"""Runs a decoder on a GPU: torch's products and pointwise ops on packed tokens, and our Triton kernels on the cache."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ..frozen.steps import Attention, Heads, Kernel, Map, Product, Read
from ..frozen.views import Buffer
from ..kernels.devices import on_device
from ..kernels.offsets import Integers
from ..kernels.paged import Memory, Reads
from ..kernels.paged import gpu as paged
from ..kernels.rowwise.reference import evaluate
from .decoder import Decoder
from .tables import Tables
from .work import Work

Values = dict[Buffer, torch.Tensor]  # each `(rows, width)`. No products are joined, so each buffer is its own


class Pass(NamedTuple):
    """A `Work` on the device."""

    ids: torch.Tensor
    positions: torch.Tensor
    columns: torch.Tensor
    slots: torch.Tensor
    wanted: torch.Tensor
    own: tuple[Memory, Reads]
    source: tuple[Memory, Reads] | None


class Runner:
    most_tokens = 8192  # of a pass

    def __init__(self, decoder: Decoder, tables: Tables) -> None:
        self.decoder, self.tables = decoder, tables
        self._last_reader = {x: step for step in decoder.kernels for x in step.reads()}
        self._formulas = {x: (x.formula.numbered(), x.formula.reads()) for x in decoder.kernels if isinstance(x, Map)}
        self._constants = {x: x.constant.to(decoder.device) for x in self._last_reader if x.constant is not None}

    def store_source(self, states: torch.Tensor, slots: Integers, memory: Memory) -> None:
        values = {step.out: states.to(step.out.dtype) for step in self.decoder.states}
        new = on_device(slots, self.decoder.device)
        for step in self.decoder.kernels:
            if step.out.space == self.decoder.source:
                values[step.out] = self._rows(step, values)
            elif isinstance(step, Attention) and self.decoder.is_cross(step):
                self._append(step, values, memory, new)
            self._drop_inputs(step, values)

    def run(self, work: Work, logits: torch.Tensor) -> None:
        self.launch(self.upload(work), logits)

    def upload(self, work: Work) -> Pass:
        """In one copy. Each array starts on 16 bytes, so that Triton compiles no kernel again for its alignment."""
        arrays = [*work[:5], *work.own[1:], *(work.source[1:] if work.source else ())]
        even = [np.pad(array, (0, len(array) % 2)) for array in arrays]
        parts = on_device(np.concatenate(even), self.decoder.device).split([len(array) for array in even])
        ids, positions, columns, slots, wanted, *reads = (x[: len(a)] for x, a in zip(parts, arrays, strict=True))
        source = (work.source.memory, Reads(*reads[2:])) if work.source else None
        return Pass(ids, positions, columns, slots, wanted, (work.own.memory, Reads(*reads[:2])), source)

    def launch(self, given: Pass, logits: torch.Tensor) -> None:
        """It uploads nothing, waits for nothing, and depends on no length. So a CUDA graph can hold a decoding step."""
        ids, positions, columns, new, wanted, own, source = given
        values = {step.out: ids[:, None] for step in self.decoder.ids}
        for buffer, table in self.tables.tables.items():
            values[buffer] = table.rows[columns if table.counts_padding else positions]
        for step in self.decoder.kernels:
            if isinstance(step, Attention):
                if not self.decoder.is_cross(step):
                    self._append(step, values, own[0], new)
                keys: Any = source if self.decoder.is_cross(step) else own
                values[step.out] = paged.attend(_heads(step.query, values), self.tables.layers[step], *keys).flatten(1)
            elif step.out.space == self.decoder.tokens:
                values[step.out] = self._rows(step, values)
            self._drop_inputs(step, values)
            if step is self.decoder.attentions[-1] and len(wanted) < len(ids):
                values = {buffer: rows[wanted] for buffer, rows in values.items()}
        logits.copy_(values[self.decoder.logits.buffer])

    def _append(self, step: Attention, values: Values, memory: Memory, slots: torch.Tensor) -> None:
        paged.append(_heads(step.key, values), _heads(step.value, values), self.tables.layers[step], memory, slots)

    def _drop_inputs(self, step: Kernel, values: Values) -> None:
        for buffer in [buffer for buffer in values if self._last_reader.get(buffer) is step]:
            del values[buffer]

    def _rows(self, step: Kernel, values: Values) -> torch.Tensor:
        if isinstance(step, Product):
            return _multiply(step, values)
        assert isinstance(step, Map)
        formula, reads = self._formulas[step]
        operands = [self._read(read, step.shape, values) for read in reads]
        result = evaluate(formula, [x.float() for x in operands])
        return result.expand(-1, *step.shape).to(step.out.dtype).flatten(1).contiguous()

    def _read(self, read: Read, shape: tuple[int, ...], values: Values) -> torch.Tensor:
        """`(rows or 1, *shape)`. A part of a concatenation is read as wide as the whole, so it gets a margin."""
        rows = values[read.buffer] if read.buffer in values else self._constants[read.buffer]
        rows = rows.reshape(-1, read.buffer.width)
        if isinstance(read.index, Buffer):
            rows = rows[values[read.index][:, 0]]
        last = read.offset + sum((size - 1) * stride for size, stride in zip(shape, read.strides, strict=True))
        before, after = max(-read.offset, 0), max(last + 1 - rows.size(1), 0)
        rows = F.pad(rows, (before, after)) if before or after else rows.contiguous()
        start = int(rows.storage_offset()) + before + read.offset
        return rows.as_strided((len(rows), *shape), (rows.size(1), *read.strides), start)


def _multiply(step: Product, values: Values) -> torch.Tensor:
    weight = step.matrices[0].data
    x = values[step.x][:, step.offset : step.offset + weight.size(1)]
    if step.scale is None:
        sums = F.linear(x, weight, step.bias)
    else:
        sums = F.linear(x, weight) * step.scale
        sums = (sums if step.bias is None else sums + step.bias).to(x.dtype)
    return step.epilogue.apply(sums, *(values[buffer] for buffer in step.operands))


def _heads(x: Heads, values: Values) -> torch.Tensor:
    rows = values[x.buffer]
    shape, strides = (len(rows), x.heads, x.dim), (rows.stride(0), x.stride, 1)
    return rows.as_strided(shape, strides, int(rows.storage_offset()) + x.offset)
