"""Watches a model's ops: starts the packing at its embedding, and sees its writes in time to undo them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from ..ragged.dispatch import Op, named
from ..ragged.trees import leaves
from ..torch_private import never_compiled
from .dispatch import call
from .rows import Rows
from .rules.bands import ON_POSITIONS, ByDistance
from .tensor import PaddedTensor, wrap
from .tokens import Side, Tokens
from .values import at_rows, from_rows, spanning, unexpanded
from .writes import fresh_tensors, is_in_place

_FACTORIES = frozenset(named("zeros ones empty full zeros_like ones_like empty_like new_zeros new_ones new_empty"))
_FLAT_ACTIVATIONS = frozenset(named("relu relu_ relu6 hardtanh hardswish threshold"))
_WITH_STATISTICS = (F.batch_norm, F.instance_norm)


class Attempt(TorchFunctionMode):
    """`side_of(ids)` says which tokens an embedding is for, if any. `keep(tensor)` is called before a write to it."""

    def __init__(self, side_of: Callable[[torch.Tensor], Side | None], keep: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self.tokens, self._side_of, self._keep = Tokens(), side_of, keep
        # Each embedding's weight, and the ids that the padding may have.
        self.tables: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.follows_all = False  # whether a side that has no padding is followed too
        self.has_idle_units = False  # whether it ran an activation that may be zero for all real tokens
        self._fresh: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def run(self, function: Callable[[], Any]) -> Any:
        before = fresh_tensors.set(self._fresh)
        try:
            with self:
                return function()
        finally:
            fresh_tensors.reset(before)

    @never_compiled
    def __torch_function__(self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_in_place(op) or kwargs or op in _WITH_STATISTICS:
            self._before_writes(op, args, kwargs)
        if PaddedTensor in types:
            self.has_idle_units |= op in _FLAT_ACTIVATIONS
            return call(op, args, kwargs)
        if op is F.embedding and kwargs.get("max_norm") is None and not kwargs.get("scale_grad_by_freq"):
            return self._embed(*args, **kwargs)
        may_start_mask = op in ON_POSITIONS and len(args) == 2 and not kwargs and self.tokens.sides
        if may_start_mask and (mask := ByDistance.of(op, *args)):
            mask.tokens = self.tokens
            return wrap(mask)
        result = op(*args, **kwargs)
        if op in _FACTORIES:
            self._fresh[id(result)] = result
        return result

    def _before_writes(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if op in _WITH_STATISTICS:
            targets = [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
        elif is_in_place(op) or kwargs.get("inplace"):
            targets = list(leaves(args[:1]))
        else:
            targets = [kwargs.get("out")]
        for target in targets:
            if isinstance(target, torch.Tensor) and type(target) is not PaddedTensor:
                self._keep(target)
                self.tokens.forget_masks_in(target)

    def _embed(self, ids: torch.Tensor, weight: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        side = self._side_of(ids) if ids.dim() == 2 else None
        if side is None or self._stays_plain(side):
            embedded = F.embedding(ids, weight, *args, **kwargs)
            self.tables.append((weight, unexpanded(ids).unique()))
            return embedded
        rows, dims = Rows.of(side.kept), spanning((0, 1), ids.shape)
        skipped: Any = at_rows(ids, Rows.of(~side.kept), dims, 2)
        kept: Any = at_rows(ids, rows, dims, 2)
        F.embedding(skipped.flatten(), weight.detach()[:, :0])  # an id out of range is an error at the padding too
        self.tables.append((weight, skipped.unique()))
        data = F.embedding(kept.flatten().expand(rows.count), weight, *args, **kwargs)
        return self._start(data, side)

    def pack(self, embeddings: torch.Tensor, side: Side) -> torch.Tensor:
        """For `(batch, length, features)` that the caller has embedded."""
        if self._stays_plain(side):
            return embeddings
        rows = Rows.of(side.kept)
        data: Any = at_rows(embeddings, rows, spanning((0, 1), embeddings.shape), 3)
        return self._start(data.reshape(-1, embeddings.size(2)).expand(rows.count, -1), side)

    def _stays_plain(self, side: Side) -> bool:
        return bool(side.kept.all()) and not self.follows_all

    def _start(self, data: torch.Tensor, side: Side) -> PaddedTensor:
        if not any(side is other for other in self.tokens.sides):
            self.tokens.sides.append(side)
        value = from_rows(data, Rows.of(side.kept), (0, 1), (*side.kept.shape, data.size(1)))
        value.tokens = self.tokens
        return wrap(value)
