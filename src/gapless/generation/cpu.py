"""Runs a decoder on a CPU: one native call for a decoding step, and two for a prompt."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..frozen.arena import Arena, Plan
from ..frozen.emit import Emitted, Emitter
from ..frozen.graph import Node
from ..frozen.rows import Rows
from ..frozen.steps import Attention, Heads, Kernel
from ..frozen.views import Buffer, Space
from ..jit.sequence import Argument, LaunchSequence, Place
from ..kernels.offsets import Integers
from ..kernels.paged import Memory
from ..kernels.paged import cpu as paged
from .decoder import Decoder
from .tables import Tables
from .work import Keys, Work

_MOST_BINDINGS = 128
# The addresses that each run is given. The last two stand for the memory, its pages, and then the reads.
_ARENA, _LOGITS, _NEW_SLOTS, _OWN, _SOURCE = 0, 1, 2, 3, 7


@dataclasses.dataclass(eq=False)
class Given(Kernel):
    """Stands for the writing of an input, so that the arena keeps its place until it is read."""

    def reads(self) -> list[Buffer | Node]:
        return []


class Runner:
    most_tokens = 576  # of a pass. With more, the products gain nothing and the activations leave the cache

    def __init__(self, decoder: Decoder, tables: Tables, arena: Arena) -> None:
        self.decoder, self.tables, self._arena = decoder, tables, arena
        self.lasting: dict[Any, Any] = {}
        self._tables = {buffer: (table.rows.numpy(), table.counts_padding) for buffer, table in tables.tables.items()}
        self._bindings: dict[tuple[Any, ...], Binding] = {}
        inputs = [step.out for step in (*decoder.ids, *decoder.tables, *decoder.states)]
        self.steps: dict[Space, list[Kernel]] = {}
        self.plans: dict[Space, Plan] = {}
        for space in (decoder.tokens, decoder.source):
            steps = [*map(Given, inputs), *decoder.kernels]
            self.steps[space] = [x for x in steps if space in _spaces_of(x)]
            self.plans[space] = Plan(self.steps[space], [decoder.logits.buffer], Rows([decoder.hints]).bytes_of)

    def store_source(self, states: torch.Tensor, slots: Integers, memory: Memory) -> None:
        """Computes the keys and values of `(rows, width)` of an encoder's output."""
        binding = self._bound(self.decoder.source, len(states), len(states))
        addresses = [self._arena.address(binding.bytes), 0, slots.ctypes.data, 0, 0, 0, 0]
        for step in self.decoder.states:
            binding.write(addresses[_ARENA], step.out, states.to(step.out.dtype).contiguous().numpy())
        binding.run([*addresses, memory.blocks[0].data_ptr(), memory.pages.data_ptr(), 0, 0], None)

    def run(self, work: Work, logits: torch.Tensor) -> None:
        """`logits` is contiguous, with a row for each token that is wanted."""
        binding = self._bound(self.decoder.tokens, len(work.ids), len(work.wanted))
        arena = self._arena.address(binding.bytes)
        for step in self.decoder.ids:
            binding.write(arena, step.out, work.ids)
        for buffer, (rows, counts_padding) in self._tables.items():
            binding.write(arena, buffer, rows[work.columns if counts_padding else work.positions])
        addresses = [arena, logits.data_ptr(), work.slots.ctypes.data, *_addresses(work.own), *_addresses(work.source)]
        binding.run(addresses, work.wanted)

    def _bound(self, space: Space, tokens: int, wanted: int) -> Binding:
        key = space, tokens, wanted, torch.get_num_threads()
        binding = self._bindings.pop(key, None) or Binding(self, space, tokens, wanted)
        self._bindings[key] = binding  # the most recent comes last
        for old in list(self._bindings)[:-_MOST_BINDINGS]:
            self._bindings.pop(old, None)
        return binding


def _spaces_of(step: Kernel) -> tuple[Space, ...]:
    return (step.out.space, step.mask.keys.space) if isinstance(step, Attention) else (step.out.space,)


def _addresses(keys: Keys | None) -> list[int]:
    if keys is None:
        return [0] * 4
    memory, pieces, slots = keys
    return [memory.blocks[0].data_ptr(), memory.pages.data_ptr(), pieces.ctypes.data, slots.ctypes.data]


class Binding:
    """The launches for so many rows of one space. After the last attention, only the wanted rows go on."""

    def __init__(self, runner: Runner, space: Space, tokens: int, wanted: int) -> None:
        self._runner, self._space, self._tokens, steps = runner, space, tokens, runner.steps[space]
        cut = len(steps)
        if wanted < tokens:
            cut = 1 + steps.index(runner.decoder.attentions[-1])
        head, tail = steps[:cut], steps[cut:]
        late = {step.out.owner for step in tail}

        def size_of(buffer: Buffer) -> int:
            rows = (wanted if buffer in late else tokens) if buffer.space == space else 0
            return rows * buffer.width * buffer.dtype.itemsize

        self._offsets, scratch = runner.plans[space].place(size_of)
        read = {x.owner for step in tail for x in step.reads() if isinstance(x, Buffer)}
        self._carried = [buffer for buffer in read - late if buffer in self._offsets]
        self._head = LaunchSequence(self._launches(head, tokens), Place(_ARENA, scratch))
        self._tail = LaunchSequence(self._launches(tail if wanted else [], wanted), Place(_ARENA, scratch))
        self.bytes = scratch + torch.get_num_threads() * max(self._head.scratch_bytes, self._tail.scratch_bytes)

    def write(self, arena: int, buffer: Buffer, rows: np.ndarray[Any, Any]) -> None:
        assert rows.flags.c_contiguous and rows.nbytes == self._tokens * buffer.width * buffer.dtype.itemsize
        ctypes.memmove(arena + self._offsets[buffer], rows.ctypes.data, rows.nbytes)

    def run(self, addresses: Sequence[int], wanted: Integers | None) -> None:
        self._head(addresses)
        if wanted is not None and 0 < len(wanted) < self._tokens:
            for buffer in self._carried:
                start, size = addresses[_ARENA] + self._offsets[buffer], buffer.width * buffer.dtype.itemsize
                for row, old in enumerate(wanted.tolist()):
                    ctypes.memmove(start + row * size, start + old * size, size)
            self._tail(addresses)

    def _launches(self, steps: list[Kernel], rows: int) -> list[Emitted]:
        emit = Emitter(Rows([self._runner.decoder.sizes(rows)]), {}, self._place, self._runner.lasting)
        found = []
        for step in steps:
            if isinstance(step, Attention):
                found += self._attention(step)
            elif not isinstance(step, Given):
                found.append(emit(step))
        return found

    def _attention(self, step: Attention) -> list[Emitted]:
        layer, first = self._runner.tables.layers[step], _SOURCE if self._runner.decoder.is_cross(step) else _OWN
        memory, pages, pieces, slots = map(Place, range(first, first + 4))
        out = Heads(step.out, 0, step.query.heads, step.value.dim, step.value.dim)
        found: list[Emitted] = []
        if step.mask.keys.space == self._space:
            launch = paged.append_launch(layer, self._tokens, **_strides(key=step.key, value=step.value))
            places = [self._place(x.buffer, x.offset) for x in (step.key, step.value)]
            found.append((launch, [*places, memory, pages, Place(_NEW_SLOTS)]))
        if step.out.space == self._space:
            launch = paged.attention_launch(layer, self._tokens, **_strides(query=step.query, out=out))
            places = [self._place(x.buffer, x.offset) for x in (step.query, out)]
            found.append((launch, [*places, memory, pages, pieces, slots]))
        return found

    def _place(self, buffer: Buffer, offset: int) -> Argument:
        owner, start = buffer.owner, (buffer.column + offset) * buffer.dtype.itemsize
        if owner.constant is not None:
            return Place(-1, owner.constant.data_ptr() + start)
        if owner is self._runner.decoder.logits.buffer:
            return Place(_LOGITS, start)
        return Place(_ARENA, self._offsets[owner] + start)


def _strides(**operands: Heads) -> dict[str, int]:
    rows = {f"{name}_row": x.buffer.stride for name, x in operands.items()}
    return rows | {f"{name}_head": x.stride for name, x in operands.items()}
