"""Attention that a model spells out as `softmax(q @ k.mT * scale + mask) @ v`. Its steps wait until the last one."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...ragged.dispatch import Op, named
from ...ragged.trees import mapped
from ..table import ON_KNOWN, apply, rule
from ..values import Deferred, Packed, Value, data_of, is_tracked, settled, spanning
from .attention import HIDDEN, attend
from .pointwise import ADD, MULTIPLY
from .products import matmul
from .shape import permute

_MATMUL = named("matmul __matmul__ bmm mm")
_DIVIDE, _SOFTMAX = named("div divide true_divide __truediv__ __div__"), named("softmax")
_CASTS, _FILL = named("to type float double half bfloat16 contiguous"), named("masked_fill")


@rule(*_MATMUL, among=[ON_KNOWN])
def product(op: Op, a: Any, b: Any) -> Any:
    if _are_queries_and_keys(a, b):
        return Scores(a, b)
    if op.__name__ in ("bmm", "mm") and not a.dim() == b.dim() == len(op.__name__):
        return NotImplemented
    return matmul(a, b)


rule("__rmatmul__")(lambda op, b, a: matmul(a, b))


def _are_queries_and_keys(a: Any, b: Any) -> bool:
    if not (isinstance(b, Packed) and b.tokens and a.dim() == b.dim() == 4 and a.shape[:2] == b.shape[:2]):
        return False
    return a.shape[3] == b.shape[2] and b.dims == spanning((0, 3), b.shape)


class Scores(Deferred):
    """`(batch, heads, queries, keys)`, before or after the softmax. Any other op than the next step computes them."""

    def __init__(self, query: Any, keys: Packed) -> None:
        like = data_of(query).new_empty(0, 0, 0, 0) @ keys.data.new_empty(0, 0, 0, 0)  # autocast may set the dtype
        tracked = torch.is_grad_enabled() and (is_tracked(query) or is_tracked(keys))
        super().__init__(torch.Size((*query.shape[:3], keys.shape[3])), like, tracked, lambda: matmul(query, keys))
        self.query, self.keys, self.scale, self.biases = query, keys, 1.0, tuple[torch.Tensor, ...]()
        self.are_weights, self.dropout = False, 0.0

    def extended(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.result is not None:
            return NotImplemented
        if op in _CASTS and args[0] is self:
            like = op(self.data, *args[1:], **kwargs)
            if like is self.data:
                return self
            if isinstance(like, torch.Tensor) and like.is_floating_point() and like.device == self.data.device:
                return self._after(op, args, kwargs, data=like)
            return NotImplemented
        if self.are_weights:
            return self._on_weights(op, args, kwargs) if args[0] is self else NotImplemented
        if op in _SOFTMAX and args[0] is self and (args[1] if args[1:] else kwargs.get("dim")) in (-1, 3):
            return self._after(op, args, kwargs, data=op(self.data, *args[1:], **kwargs), are_weights=True)
        return NotImplemented if kwargs else self._on_scores(op, args)

    def _on_scores(self, op: Op, args: Sequence[Any]) -> Any:
        others = [data_of(x) if isinstance(x, Value) and x.is_known else x for x in args if x is not self]
        if len(others) != len(args) - 1 or not all(isinstance(x, torch.Tensor | float | int) for x in others):
            return NotImplemented
        if any(not self._spans(x) for x in others if isinstance(x, torch.Tensor)):
            return NotImplemented
        if op in MULTIPLY or (op in _DIVIDE and args[0] is self):
            if self.biases or not _is_constant(others[0]) or not 0 < float(others[0]) < torch.inf:
                return NotImplemented
            factor = float(others[0]) if op in MULTIPLY else 1 / float(others[0])
            return self._after(op, args, {}, scale=self.scale * factor)
        if op in ADD and isinstance(bias := others[0], torch.Tensor) and bias.is_floating_point():
            like = self.data.to(torch.result_type(self.data, bias))
            return self._after(op, args, {}, data=like, biases=(*self.biases, bias))
        if (op in _FILL and args[0] is self) or (op is torch.where and args[1:2] == (self,)):
            condition, fill = others
            if _is_constant(fill) and float(fill) <= HIDDEN:
                bias = torch.where(condition if op in _FILL else ~condition, float(fill), self.data.new_zeros(()))
                return self._after(op, args, {}, biases=(*self.biases, bias))
        return NotImplemented

    def _spans(self, x: torch.Tensor) -> bool:
        return x.dim() <= 4 and all(n in (1, size) for n, size in zip(x.shape[::-1], self.shape[::-1], strict=False))

    def _on_weights(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is F.dropout and len(args) == 1 and not self.dropout:
            p = kwargs.get("p", 0.5) if kwargs.get("training", True) else 0.0
            return self._after(op, args, kwargs, dropout=p) if p else self
        if op not in _MATMUL or len(args) != 2 or (value := settled(args[1])).dim() != 4:
            return NotImplemented
        dtype = (self.data @ data_of(value).new_empty(0, 0, 0, 0)).dtype
        keys = permute(torch.transpose, self.keys, 2, 3)
        keys.tokens = self.tokens
        operands = [apply(torch.Tensor.to, (x, dtype), {}) for x in (self.query, keys, value)]
        mask = functools.reduce(torch.add, self.biases) if self.biases else None
        result = attend(*operands, mask, self.scale, self.dropout)  # type: ignore[call-arg]
        if self.dropout and self.tokens and result is not NotImplemented:
            self.compute = functools.partial(self.tokens.stop, "attention's weights are used again after dropout")
        return result

    def _after(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], **changes: Any) -> Scores:
        following = copy.copy(self)
        vars(following).update(changes)
        following.is_tracked = torch.is_grad_enabled() and any(map(is_tracked, args))
        following.compute = lambda: apply(op, mapped(settled, args), kwargs)
        return following


def _is_constant(x: Any) -> bool:
    return not isinstance(x, torch.Tensor) or not (x.dim() or x.requires_grad)
