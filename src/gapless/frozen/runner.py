"""Runs a program, on the bindings of its recent calls."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..ragged import RaggedTensor
from .arena import Arena
from .binding import Binding, bind
from .graph import Misfit
from .outputs import Make, output_makers
from .program import Program
from .signature import shape_of

_MOST_BINDINGS = 256
_MOST_BYTES = 16 << 20  # that they hold together
_LARGEST_MASK = 1 << 16  # bytes: a larger one seldom comes again


class Runner:
    def __init__(self, program: Program, arena: Arena) -> None:
        self.program, self._arena = program, arena
        self._recent: dict[Hashable, tuple[Binding, list[Make]]] = {}
        self._held_bytes = 0

    def __call__(self, tensors: Sequence[torch.Tensor], wants_zeros: bool) -> Any:
        """Raises `Misfit` if the program is not for this call."""
        binding, makers = self._bound(tensors, self.program.skips_padding or wants_zeros)
        complete = None
        if binding.rows.kept and not wants_zeros:
            complete = functools.cache(functools.partial(self._with_padding, [x.clone() for x in tensors]))
        results = binding.run(tensors, self._arena)
        return self.program.build([make(results, complete) for make in makers])

    def _with_padding(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """An output's padding is read. Later calls compute it at once."""
        self.program.skips_padding = False
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            binding, makers = self._bound(tensors, False)
            results = binding.run(tensors, self._arena)
            return [make(results, None) for make in makers]

    def _bound(self, tensors: Sequence[torch.Tensor], skips_padding: bool) -> tuple[Binding, list[Make]]:
        masks = [tensors[number] for number in self.program.mask_inputs]
        key = None
        if all(x.nbytes <= _LARGEST_MASK and x.dtype != torch.bfloat16 for x in masks):
            contents = [x.numpy(force=True).tobytes() for x in masks]
            key = (*map(_sizes, tensors), *contents, skips_padding, torch.get_num_threads())
            if found := self._recent.get(key):
                return found
        items = self.program.signature.values_for(list(map(shape_of, tensors)))
        if items is None:
            raise Misfit
        with torch.inference_mode(False), torch.no_grad():
            binding = bind(self.program, items, tensors, skips_padding)
        found = binding, output_makers(binding)
        if key is not None and binding.held_bytes <= _MOST_BYTES // 16:
            self._held_bytes += binding.held_bytes
            if len(self._recent) >= _MOST_BINDINGS or self._held_bytes > _MOST_BYTES:
                self._recent, self._held_bytes = {}, binding.held_bytes
            self._recent[key] = found
        return found


def _sizes(x: torch.Tensor) -> Hashable:
    if type(x) is RaggedTensor:
        return x._form.layout.sizes.tobytes(), *(size for size in shape_of(x) if type(size) is int)
    return x.shape
