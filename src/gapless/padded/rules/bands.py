"""A mask that a model builds from each query's and key's position, kept as one value for each distance between them.

So a causal or sliding mask takes time and memory in proportion to the length, not to its square.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ...cached import cached_property
from ...ragged.dispatch import Op, named
from ..rows import Booleans
from ..values import Deferred, data_of, settled
from .attention import Band, attend

LEAST_LENGTH = 512  # below it, the whole mask is quicker to make
_SUBTRACT = frozenset(named("sub subtract __sub__"))
_COMPARE = frozenset(op for name in ("lt", "le", "gt", "ge") for op in named(f"{name} __{name}__"))
_AND = frozenset(named("__and__ __rand__ logical_and bitwise_and"))
ON_POSITIONS = _SUBTRACT | _COMPARE | _AND
_POINTWISE = ON_POSITIONS | frozenset(named("abs __abs__ neg __neg__ add __add__"))
_EXPAND, _TO = torch.Tensor.expand, torch.Tensor.to


class ByDistance(Deferred):
    """`(batch, 1, length, length)`. `line[key - query + length - 1]` is a pair's value, where `keys[item, key]`."""

    def __init__(self, line: torch.Tensor, keys: torch.Tensor | None = None, batch: int = 1) -> None:
        length = (len(line) + 1) // 2
        shape = torch.Size((batch, 1, length, length))

        def compute() -> torch.Tensor:
            pairs = line.unfold(0, length, 1).flip(0).contiguous()
            return (pairs if keys is None else pairs & keys[:, None, None]).expand(shape)

        super().__init__(shape, line[:0], False, compute)
        self.line, self.keys = line, keys

    @staticmethod
    def of(op: Op, a: Any, b: Any) -> ByDistance | None:
        """If one operand counts up along the queries and the other along the keys, or if they only hide keys."""
        if op in _AND:
            if not (_is_along(a, 2, torch.bool) and a.all()):
                return None
            mask = ByDistance(a.new_ones(2 * a.numel() - 1))._and(b)
            return None if mask is NotImplemented or mask.keys is None else mask
        if not any(_is_along(x, 2, torch.int64) and _is_along(y, 3, torch.int64) for x, y in ((a, b), (b, a))):
            return None
        length = a.numel()
        if b.numel() != length or a.device != b.device:
            return None
        if not (torch.cat((a.flatten().diff(), b.flatten().diff())) == 1).all():
            return None
        distance = torch.arange(1 - length, length, device=a.device)
        at_query, at_key = (-distance).clamp(min=0), distance.clamp(min=0)
        return ByDistance(op(*(x.flatten()[at_key if x.size(3) > 1 else at_query] for x in (a, b))))

    def extended(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is F.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        if kwargs:
            return NotImplemented
        if op is _TO and list(args) == [self, self.line.device]:
            return self
        if op is _EXPAND and len(args) == 5 and args[1] >= self.shape[0] and self.shape[0] in (1, args[1]):
            if all(size in (-1, own) for size, own in zip(args[2:], self.shape[1:], strict=True)):
                return ByDistance(self.line, self.keys, args[1])
            return NotImplemented
        others = [x for x in args if x is not self]
        if op in _AND and self.dtype == torch.bool and len(others) == 1:
            return self._and(others[0])
        if op in _POINTWISE and self.keys is None and all(type(x) is int for x in others):
            return ByDistance(op(*(self.line if x is self else x for x in args)), None, self.shape[0])
        return NotImplemented

    def _and(self, other: Any) -> Any:
        if not isinstance(other, ByDistance | torch.Tensor) or other.dtype != torch.bool:
            return NotImplemented
        if other.dim() not in (0, 4) or data_of(other).device != self.line.device:
            return NotImplemented
        shape = (1, 1, 1, 1) if other.dim() == 0 else other.shape
        batch, length = max(self.shape[0], shape[0]), self.shape[3]
        if self.shape[0] not in (1, batch) or shape[0] not in (1, batch):
            return NotImplemented
        if isinstance(other, ByDistance) and shape[3] == length:
            return ByDistance(self.line & other.line, _both(self.keys, other.keys), batch)
        if isinstance(other, torch.Tensor) and shape[1:] == (1, 1, length):
            return ByDistance(self.line, _both(self.keys, other[:, 0, 0].clone()), batch)
        if isinstance(other, torch.Tensor) and shape[1:] in ((1, 1, 1), (1, length, 1)) and other.all():
            return ByDistance(self.line, self.keys, batch)
        return NotImplemented

    def _attend(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        operands = [settled(x) for x in (query, key, value)]
        if attn_mask is not self or is_causal or self.dtype != torch.bool or any(x.dim() != 4 for x in operands):
            return NotImplemented
        if not (enable_gqa or key.shape[1] == query.shape[1]) or self.shape[0] not in (1, query.shape[0]):
            return NotImplemented
        if self._band is None or not query.shape[2] == key.shape[2] == self.shape[2]:
            return NotImplemented
        return attend(operands[0], operands[1], operands[2], self._band, scale, dropout_p)

    @cached_property
    def _band(self) -> Band | None:
        """None unless a query sees one run of keys, which has its own."""
        length = self.shape[3]
        distances = np.flatnonzero(self.line.numpy(force=True)) - (length - 1)
        if 0 not in distances or len(distances) != distances[-1] - distances[0] + 1:
            return None
        keys: Booleans = np.ones((1, length), np.bool_) if self.keys is None else self.keys.numpy(force=True)
        return Band(-int(distances[0]), int(distances[-1]), keys)


def _is_along(x: Any, dim: int, dtype: torch.dtype) -> bool:
    """Whether it is a long line along this one of four dims."""
    if type(x) is not torch.Tensor or x.dtype != dtype or x.dim() != 4:
        return False
    return x.numel() == x.size(dim) >= LEAST_LENGTH


def _both(a: torch.Tensor | None, b: torch.Tensor | None) -> torch.Tensor | None:
    if a is None or b is None:
        return b if a is None else a
    return a & b
