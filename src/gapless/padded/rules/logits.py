"""A language model's logits, which wait for the loss. That needs them only where there is a label."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...kernels.linear import linear
from ...kernels.linear.loss import summed_loss
from ...kernels.operator import cast_as_autocast
from ...ragged.dispatch import Op, named
from ...ragged.trees import leaves, mapped
from ..rows import Rows
from ..table import apply
from ..values import Deferred, Dense, Packed, Value, at_rows, data_of, settled
from .index import is_basic

_CASTS = named("to float contiguous")
_RESHAPES = named("view reshape flatten")
_USUAL_OPTIONS = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0}


class Logits(Deferred):
    """`F.linear(hidden, weight, bias)`, perhaps widened. Only casts, moves of rows and the loss can wait."""

    def __init__(
        self, hidden: Packed | Dense, weight: torch.Tensor, bias: torch.Tensor | None, like: torch.Tensor
    ) -> None:
        @torch.enable_grad()
        def compute() -> Packed | Dense:
            return hidden.with_data(linear(hidden.data, weight, bias).to(like.dtype))

        self.operands = [x for x in (hidden.data, weight, bias) if x is not None and x.requires_grad]
        super().__init__(torch.Size((*hidden.shape[:-1], len(weight))), like, bool(self.operands), compute)
        self.hidden, self.weight, self.bias = hidden, weight, bias

    @staticmethod
    def of(hidden: Any, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Logits | None:
        """None if they are smaller than the copy of the weight that they would need as an output."""
        hidden = hidden if isinstance(hidden, Value) else Dense(hidden)
        data, weight, bias = cast_as_autocast(hidden.data, weight, bias)
        tokens, size = data.shape[:-1].numel(), data.dtype.itemsize
        if not torch.is_grad_enabled() or tokens * (size + 8) < weight.size(1) * size:  # the loss has two fp32 copies
            return None
        like = F.linear(data.new_empty(0, data.size(-1)), weight, bias).detach()  # it raises if they don't fit
        # A gradient that is taken by these aliases stops at them, even if the embedding shares the weight.
        return Logits(hidden.with_data(data[...]), weight[...], bias if bias is None else bias[...], like)

    def with_own_operands(self) -> Logits:
        weight, bias = (None if x is None else x.clone() for x in (self.weight, self.bias))
        hidden = self.hidden.with_data(self.hidden.data.clone())
        return Logits(hidden, weight, bias, self.data)  # type: ignore[arg-type]

    def extended(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.result is not None or args[0] is not self or not torch.is_grad_enabled():
            return NotImplemented
        others = [x for x in leaves((args[1:], kwargs)) if isinstance(x, Value)]
        if not all(x.is_known for x in others):
            return NotImplemented
        rest, kwargs = mapped(data_of, (tuple(args[1:]), kwargs))
        if op is F.cross_entropy and len(rest) == 1:
            return self._loss(rest[0], **kwargs)
        hidden, like = self.hidden, self.data
        if op in _CASTS:
            like = op(self.data, *rest, **kwargs)
            if like is self.data:
                return self
            if like.device != self.data.device or like.dtype != torch.float32 or self.dtype == torch.float64:
                return NotImplemented
        else:
            hidden = self._moved(op, rest, kwargs)
            if hidden is NotImplemented:
                return NotImplemented
        after = copy.copy(self)
        after.hidden, after.data, after.shape = hidden, like, torch.Size((*hidden.shape[:-1], self.shape[-1]))
        after.compute = torch.enable_grad()(lambda: apply(op, (settled(self), *rest), kwargs))
        return after

    def _moved(self, op: Op, rest: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The hidden states after an op that leaves the last dim alone."""
        is_index = op is torch.Tensor.__getitem__ and is_basic(rest[0])
        if not is_index and op not in _RESHAPES:
            return NotImplemented
        blank = torch.empty(self.shape, dtype=self.dtype, device="meta")
        after = op(blank, *rest, **kwargs)
        if after.dtype != self.dtype or after.shape[-1:] != self.shape[-1:] or after.stride(-1) != 1:
            return NotImplemented
        shape = (*after.shape[:-1], self.hidden.shape[-1])
        found = apply(op, (self.hidden, *rest), {}) if is_index else apply(torch.reshape, (self.hidden, shape), {})
        if found is NotImplemented or found.shape != shape:
            return NotImplemented
        found = found if isinstance(found, Value) else Dense(found)
        return found if found.is_known or (isinstance(found, Packed) and found.has_whole_tail(1)) else NotImplemented

    def _loss(self, labels: torch.Tensor, ignore_index: int = -100, reduction: str = "mean", **options: Any) -> Any:
        is_usual = all(type(x) is not torch.Tensor and x == _USUAL_OPTIONS[name] for name, x in options.items())
        if not is_usual or reduction not in ("mean", "sum") or labels.dtype != torch.int64:
            return NotImplemented
        if self.dim() != 2 or labels.shape != self.shape[:1] or len(labels) < 2:
            return NotImplemented
        rows = Rows.of((labels != ignore_index).numpy(force=True))
        hidden = at_rows(self.hidden, rows, (0,), 2) if rows.count else None
        if hidden is None:
            return NotImplemented
        counted = labels.index_select(0, rows.places(rows.mask.shape, labels.device))
        total = summed_loss(hidden.expand(rows.count, -1), self.weight, self.bias, counted)
        dtype = F.cross_entropy(self.data, labels[:0]).dtype  # autocast may widen it
        return (total / rows.count if reduction == "mean" else total).to(dtype)
