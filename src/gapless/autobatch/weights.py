"""One gradient for each parameter, however many groups use it.

A small group's share of a weight's gradient is as large as the weight. So its backward pass only posts its rows, as a
gather does, and one node makes one product of all that were posted.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F

from ..kernels.linear import linear, matmul
from ..torch_private import PLAIN, backward_pass_id, is_any_autocast_enabled, needed_gradients
from .gather import Inbox, Source

_MOST_ROWS = 512  # of a group. With more, its own product is as fast, and frees the rows sooner
_MOST_POSTED = 4096  # rows that wait for a product
_LEAST_WEIGHTS = 1 << 12  # with fewer, torch's shorter backward pass wins


class _Posted:
    """In one backward pass: the inputs and their results' gradients, and the gradients from those that came before."""

    def __init__(self) -> None:
        self.inputs: list[torch.Tensor] = []
        self.grads: list[torch.Tensor] = []
        self.rows, self.totals = 0, list[torch.Tensor]()

    def multiply(self) -> None:
        x, grad = torch.cat(self.inputs), torch.cat(self.grads)
        new = [matmul(grad.T, x), grad.sum(0)]
        self.totals = [a + b for a, b in zip(self.totals, new, strict=True)] if self.totals else new
        self.inputs, self.grads, self.rows = [], [], 0


class Weights:
    """The parameters of one `map`, each with a token that stands for it in the graph."""

    def __init__(self) -> None:
        self._layers: dict[tuple[int, int, bool], tuple[torch.Tensor, dict[int, _Posted], object]] = {}
        self._tables: dict[int, Source] = {}

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """`F.linear`"""
        has_usual_bias = bias is None or (_is_trained(bias) and bias.shape == weight.shape[:1])
        if has_usual_bias and _collects(x, weight):
            return self._product(x, weight, bias, is_transposed=False)
        return linear(x, weight, bias)

    def times(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        """`x @ matrix`"""
        return self._product(x, matrix, None, is_transposed=True) if _collects(x, matrix) else x @ matrix

    def embedding(self, ids: torch.Tensor, table: torch.Tensor, **options: Any) -> torch.Tensor:
        """`F.embedding`"""
        is_usual = options.get("padding_idx") is None and not options.get("sparse")
        if not is_usual or type(ids) is not torch.Tensor or not _is_trained(table) or not torch.is_grad_enabled():
            return F.embedding(ids, table, **options)
        if id(table) not in self._tables:
            self._tables[id(table)] = Source(table)
        source = self._tables[id(table)]
        return _LookUp.apply(ids, table.detach(), source.inbox, source.token)

    def _product(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool) -> Any:
        key, matrix = (id(weight), id(bias), is_transposed), weight.T if is_transposed else weight
        if key not in self._layers:
            inbox = defaultdict[int, _Posted](_Posted)
            self._layers[key] = _Multiply.apply(inbox, matrix, bias), inbox, (weight, bias)  # which keeps their ids
        token, posted, _ = self._layers[key]
        return _Product.apply(posted, matrix.detach(), bias if bias is None else bias.detach(), x, token)


def _is_trained(x: torch.Tensor) -> bool:
    """A replay has aliases of the parameters, so a second derivative never passes through the nodes here."""
    return type(x) is torch.nn.Parameter and x.requires_grad and x.layout is torch.strided and x.is_floating_point()


def _collects(x: torch.Tensor, weight: torch.Tensor) -> bool:
    if not _is_trained(weight) or weight.dim() != 2 or weight.numel() < _LEAST_WEIGHTS or type(x) not in PLAIN:
        return False
    return torch.is_grad_enabled() and 0 < x.shape[:-1].numel() <= _MOST_ROWS and not is_any_autocast_enabled()


class _Product(torch.autograd.Function):
    handles_no_gradient = True

    @staticmethod
    def forward(
        ctx: Any, posted: Any, weight: torch.Tensor, bias: torch.Tensor | None, x: torch.Tensor, token: torch.Tensor
    ) -> torch.Tensor:
        ctx.posted = posted
        ctx.save_for_backward(x, weight if x.requires_grad else None)
        ctx.set_materialize_grads(False)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        (x, weight), rows = ctx.saved_tensors, grad.reshape(-1, grad.size(-1))
        needs_x, needs_weight = needed_gradients(ctx, 2)
        if needs_weight:
            posted = ctx.posted[backward_pass_id()]
            posted.inputs.append(x.reshape(-1, x.size(-1)))
            posted.grads.append(rows)
            posted.rows += len(rows)
            if posted.rows > _MOST_POSTED:
                posted.multiply()
        return None, None, None, matmul(rows, weight).reshape(x.shape) if needs_x else None, None


class _Multiply(torch.autograd.Function):
    """Its node runs after those of all the products that took its token."""

    handles_no_gradient = True

    @staticmethod
    def forward(ctx: Any, posted: Any, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.posted, ctx.has_bias = posted, bias is not None
        ctx.set_materialize_grads(False)
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[torch.Tensor | None, ...]:
        posted = ctx.posted.pop(backward_pass_id(), None)
        if posted is None:
            return None, None, None
        if posted.rows:
            posted.multiply()
        return None, posted.totals[0], posted.totals[1] if ctx.has_bias else None


class _LookUp(torch.autograd.Function):
    handles_no_gradient = True

    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, table: torch.Tensor, inbox: Inbox, token: torch.Tensor) -> torch.Tensor:
        ctx.inbox = inbox
        ctx.save_for_backward(ids)
        ctx.set_materialize_grads(False)
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[None, ...]:
        if grad is not None:
            ids = ctx.saved_tensors[0].reshape(-1).long()
            ctx.inbox[backward_pass_id()].append((ids, grad.reshape(len(ids), grad.size(-1))))
        return (None,) * 4
