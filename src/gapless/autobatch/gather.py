"""Takes rows from several tensors at once, at a cost that follows the rows in backward too.

Backward of a plain index fills a gradient as large as its source, which is quadratic when many groups each take a few
rows. Here each gather posts its rows' gradients to the source, and the source adds them up once.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..kernels.devices import on_device
from ..torch_private import backward_pass_id

Inbox = dict[int, list[tuple[torch.Tensor, torch.Tensor]]]  # for each backward pass: rows, and their gradients


class Source:
    """`token` stands for the tensor in the graph, so that its node runs after all the gathers from it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.inbox, self.token = tensor, defaultdict[int, Any](list), None
        if tensor.requires_grad:
            with torch.inference_mode(False), torch.enable_grad():  # it also serves later calls, in any mode
                self.token = _Collect.apply(tensor, self.inbox)


def gather(sources: Sequence[Source], rows: Sequence[list[int]], places: list[int] | None) -> torch.Tensor:
    """These rows of each source in turn. `places` says where each of them goes, if they don't stay in that order."""
    sizes, numbers = list(map(len, rows)), np.fromiter(itertools.chain(*rows, places or ()), np.int64)
    if places:  # and where each row of the result comes from
        numbers, sizes = np.append(numbers, np.argsort(numbers[-len(places) :])), sizes + [len(places)] * 2
    parts = on_device(numbers, sources[0].tensor.device).split_with_sizes(sizes)
    picks, order = parts[: len(rows)], parts[len(rows) :]
    tokens = [source.token for source in sources if source.token is not None]
    if tokens and torch.is_grad_enabled():
        return _Gather.apply(sources, picks, order, *tokens)
    return _rows(sources, picks, order)


def _rows(sources: Sequence[Source], picks: Sequence[torch.Tensor], order: Sequence[torch.Tensor]) -> torch.Tensor:
    parts = [source.tensor.index_select(0, pick) for source, pick in zip(sources, picks, strict=True)]
    found = torch.cat(parts) if parts[1:] else parts[0]
    return found.index_select(0, order[1]) if order else found


class _Gather(torch.autograd.Function):
    handles_no_gradient = True

    @staticmethod
    def forward(ctx: Any, sources: Sequence[Source], picks: Any, order: Any, *tokens: torch.Tensor) -> torch.Tensor:
        ctx.inboxes = [None if source.token is None else source.inbox for source in sources]
        ctx.picks, ctx.order, ctx.inputs = picks, order, 3 + len(tokens)
        ctx.set_materialize_grads(False)
        return _rows(sources, picks, order)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[None, ...]:
        if grad is not None:
            grad, current = grad.index_select(0, ctx.order[0]) if ctx.order else grad, backward_pass_id()
            parts = grad.split_with_sizes([pick.size(0) for pick in ctx.picks])
            for inbox, pick, part in zip(ctx.inboxes, ctx.picks, parts, strict=True):
                if inbox is not None:
                    inbox[current].append((pick, part))
        return (None,) * ctx.inputs


class _Collect(torch.autograd.Function):
    handles_no_gradient = True

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, inbox: Inbox) -> torch.Tensor:
        ctx.inbox, ctx.shape = inbox, tensor.shape
        ctx.set_materialize_grads(False)
        return tensor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[torch.Tensor | None, None]:
        posted = ctx.inbox.pop(backward_pass_id(), None)
        if not posted:
            return None, None
        rows, grads = (torch.cat(each) if each[1:] else each[0] for each in zip(*posted, strict=True))
        return grads.new_zeros(ctx.shape).index_add_(0, rows, grads), None
