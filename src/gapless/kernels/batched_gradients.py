"""Backward passes that take a batch of gradients at once, as a vectorised Jacobian or Hessian sends them.

A batched gradient has no memory that a kernel could read. So the operator's ordinary backward runs on each of its rows,
and the results are stacked.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import torch

from ..cached import cached_property
from ..torch_private import (
    Function,
    is_in_transform,
    is_old_batched,
    needed_gradients,
    new_batched,
    new_level,
    new_rows,
    old_batched,
    old_level,
    old_rows,
    outside_old_vmap,
    outside_transform,
)

# `backward(ctx, *grads)`, which returns a gradient or None for each input.
Backward: TypeAlias = Callable[..., Sequence[Any]]
Gradients: TypeAlias = Sequence[torch.Tensor | None]


def is_batched(grads: Gradients) -> bool:
    """Whether a backward with these gradients must go through `row_by_row`."""
    for grad in grads:
        if grad is not None and is_old_batched(grad):
            return True
    return is_in_transform() and new_level() > 0


def takes_batched_gradients(backward: Function) -> Function:
    """For the `backward` of an `autograd.Function`, if that calls a kernel or an op that vmap has no rule for."""

    @functools.wraps(backward)
    def call(ctx: Any, *grads: torch.Tensor | None) -> Any:
        if is_batched(grads):
            return row_by_row(backward, ctx, grads)
        return backward(ctx, *grads)

    return cast(Function, call)


def row_by_row(backward: Backward, ctx: Any, grads: Gradients) -> tuple[Any, ...]:
    """The batched results of `backward(ctx, *grads)`."""
    return tuple(_run(functools.partial(backward, _SharedContext(ctx)), grads))


class _SharedContext:
    """An autograd context that serves all the rows."""

    def __init__(self, ctx: Any) -> None:
        self._ctx = ctx

    @cached_property
    def saved_tensors(self) -> tuple[Any, ...]:
        """Checkpointing lets them be read only once."""
        return self._ctx.saved_tensors

    @cached_property
    def needs_input_grad(self) -> tuple[bool, ...]:
        """Only those asked for, or a Jacobian by the input would also hold the weights' gradient for each row."""
        nodes = [node for node, _ in self._ctx.next_functions]
        needed = needed_gradients(self._ctx, len(nodes))
        of_tracked_inputs = (is_needed for node, is_needed in zip(nodes, needed, strict=True) if node is not None)
        return tuple(is_tracked and next(of_tracked_inputs) for is_tracked in self._ctx.needs_input_grad)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


def _run(backward: Backward, grads: Gradients) -> Sequence[Any]:
    """Takes off the innermost vmap. `_run_rows` comes back here for any that are around it."""
    if level := new_level():
        with outside_transform():
            batches = [None if grad is None else new_rows(grad, level) for grad in grads]
            if all(batch is None for batch in batches):
                return _run(backward, grads)
            results = _run_rows(backward, grads, batches)
        return [None if rows is None else new_batched(rows, level) for rows in results]
    if level := max((old_level(grad) for grad in grads if grad is not None), default=0):
        batches = [None if grad is None else old_rows(grad, level) for grad in grads]
        with outside_old_vmap():  # the check of a GPU kernel's first run draws random numbers
            results = _run_rows(backward, grads, batches)
        return [None if rows is None else old_batched(rows, level) for rows in results]
    return backward(*grads)


def _run_rows(backward: Backward, grads: Gradients, batches: Gradients) -> Gradients:
    """`batches` has `(rows, *shape)` for each gradient that is batched. The others are the same for all rows."""
    count = next(len(batch) for batch in batches if batch is not None)
    rows_of_each: list[Gradients] = []
    for grad, batch in zip(grads, batches, strict=True):
        if batch is None:
            rows_of_each.append([grad] * max(count, 1))
        elif count == 0:  # a row of zeros shows the results' shapes
            rows_of_each.append([batch.new_zeros(batch.shape[1:])])
        else:
            rows_of_each.append(batch.unbind())
    results = [_run(backward, row) for row in zip(*rows_of_each, strict=True)]
    return [None if rows[0] is None else torch.stack(rows)[:count] for rows in zip(*results, strict=True)]
