"""Gives each result the gradients that it has in the loop, though the results share batched calls.

In a batch, a call whose result is left out of the loss gets zeros for a gradient, where the loop's gets none. Those
zeros reach parameters that only it uses, and turn into NaN where it has a NaN or an infinite slope. So all results
pass through one autograd node, which sees those that have a gradient. If that leaves a batch partly unused, it takes
the gradients from a replay of the rest.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..torch_private import keeps_graph, tensor_hooks
from .batches import Batch
from .record import Reach, Record, takes_gradient
from .replay import Replay
from .unused import skip_unused_hooks, skip_unused_nodes

Gradients = Sequence[torch.Tensor | None]


def attach(record: Record, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The same values. `results` are those of `record.results`, in the batches' own autograd graph."""
    tracked = {key: x for key, x in record.inputs.items() if takes_gradient(x)}
    return _Results.apply(record, list(tracked), *results, *tracked.values())


class _Results(torch.autograd.Function):
    handles_no_gradient = True

    @staticmethod
    def forward(ctx: Any, record: Record, keys: list[int], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.record, ctx.keys = record, keys
        ctx.set_materialize_grads(False)
        return tuple([x.detach() for x in tensors[: len(record.results)]])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        record = ctx.record
        if record is None:
            raise RuntimeError(
                "the results of gapless.map share one autograd graph, which an earlier backward pass has freed. "
                "Sum the losses and call backward once, or pass retain_graph=True."
            )
        if not keeps_graph():
            ctx.record = None
        given = {number: grad for number, grad in zip(record.results, grads, strict=True) if grad is not None}
        reach = record.reach(list(given))
        _require_unwatched(record, reach)
        if given:
            _require_unchanged(record, reach)
        idle = record.idle_nodes(reach, list(given))
        # With `create_graph`, a later pass may leave out some of the gradients that this one makes.
        is_replayed = bool(given) and (torch.is_grad_enabled() or record.mixes(reach, idle))
        _skip_unused(ctx, record, reach, has_unused_nodes=bool(idle) or is_replayed or not given)
        if is_replayed:
            return None, None, *[None] * len(grads), *_replayed(record, reach, given, ctx.keys)
        return None, None, *grads, *[None] * len(ctx.keys)


def _skip_unused(ctx: Any, record: Record, reach: Reach, has_unused_nodes: bool) -> None:
    """The walk over the graph is left out if it would find only parameters."""
    reached = {id(source.tensor) for source in reach.sources if type(source) is Batch}
    others = [record.original(key) for key in ctx.keys if has_unused_nodes or key not in reached]
    for x in others:
        skip_unused_hooks(x)
    if has_unused_nodes or not all(isinstance(x, torch.nn.Parameter) for x in others):
        skip_unused_nodes(ctx)


def _replayed(record: Record, reach: Reach, given: dict[int, torch.Tensor], keys: list[int]) -> Gradients:
    """The gradients of the inputs with these ids."""
    replay, creates_graph = Replay(record, keys), torch.is_grad_enabled()
    results = replay.run(list(given), reach)
    pairs = [(x, grad) for x, grad in zip(results, given.values(), strict=True) if x.grad_fn is not None]
    aliases = {key: batch.tensor for key, batch in replay.aliases.items() if batch.tensor.requires_grad}
    if not pairs:
        return [None] * len(keys)
    outputs, grads = zip(*pairs, strict=True)
    found = torch.autograd.grad(outputs, list(aliases.values()), grads, create_graph=creates_graph, allow_unused=True)
    return list(map(dict(zip(aliases, found, strict=True)).get, keys))


def _require_unchanged(record: Record, reach: Reach) -> None:
    changes = [change for change in record.changes if change.has_happened()]
    saved = record.saved_inputs(reach) if changes else set()
    for change in changes:
        if change.key is None or change.key in saved:
            raise RuntimeError(
                f"a tensor of shape {tuple(change.alias.shape)} was changed through .data or NumPy after gapless.map "
                "had used it in a call whose gradient may need it. Change a copy of it instead."
            )


def _require_unwatched(record: Record, reach: Reach) -> None:
    """Recorded calls read a value from its batch, so their gradient does not pass through the user's tensor."""
    holders = [holder for number, holder in record.holders.items() if number in reach.sources]
    holders += [source.holder for source in reach.sources if type(source) is Batch and source.holder]
    for holder in holders:
        x = holder()
        if type(x) is torch.Tensor and (x.retains_grad or tensor_hooks(x)):
            raise RuntimeError(
                f"a tensor of shape {tuple(x.shape)} has a hook or retains its gradient, but gapless.map had already "
                "used it. Call register_hook or retain_grad inside the function, before anything uses the tensor."
            )
