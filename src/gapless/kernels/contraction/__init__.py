"""Sparse contractions: tensor products, their fused convolution, and their derivatives of every order."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..devices import backend, needs_reference
from ..operator import ListOperator, per_token_of_all, require_alike
from . import reference
from .plan import (
    RECEIVER,
    SAMPLE,
    SENDER,
    SHARED,
    Block,
    Contraction,
    Edges,
    Factor,
    Operand,
    OutOfRange,
    Path,
    Terms,
    parse,
)

__all__ = [
    "RECEIVER", "SAMPLE", "SENDER", "SHARED", "Block", "Contraction", "Factor", "Operand", "Path", "Terms", "contract",
    "contract_tokens",
]  # fmt: skip

Ends = torch.Tensor | None


def contract(text: str, operands: Sequence[torch.Tensor], senders: Ends = None, receivers: Ends = None) -> Any:
    """The results of the contraction with this text. A shared operand is a vector, and the others are matrices."""
    if operands[0].is_meta or not needs_reference(operands[0]):
        return _operator(text, senders, receivers, list(operands))
    contraction = parse(text)
    edges, counts = _checked(contraction, senders, receivers, operands)
    if edges and (error := _range_error(*edges, counts[SENDER])):
        raise error
    return reference.contract(contraction, operands, edges, counts)


@per_token_of_all
def contract_tokens(*operands: torch.Tensor, text: str) -> torch.Tensor:
    """For a contraction with one result, whose operands' leading dims broadcast. The third may be shared."""
    shared = len(operands) > 2 and operands[2].dim() == 1
    batched = operands[: len(operands) - shared]
    leading = batched[0].shape[:-1]
    if any(x.shape[:-1] != leading for x in batched):
        try:
            leading = torch.broadcast_shapes(*(x.shape[:-1] for x in batched))
        except RuntimeError:
            shapes = ", ".join(
                f"{name} is {tuple(x.shape)}" for name, x in zip(("x", "y", "weight"), batched, strict=False)
            )
            raise ValueError(f"the leading dims of a product's operands must broadcast, but {shapes}.") from None
    elif len(leading) == 1:
        return contract(text, operands)[0]
    rows = [x.expand(*leading, x.size(-1)).reshape(leading.numel(), x.size(-1)) for x in batched]
    out = contract(text, [*rows, *operands[len(batched) :]])[0]
    return out.view(*leading, out.size(-1))


def _counts(
    contraction: Contraction, senders: Ends, receivers: Ends, operands: Sequence[torch.Tensor]
) -> dict[str, int]:
    """The rows of each kind."""
    counts = {kind: x.size(0) for x, (kind, _) in zip(operands, contraction.operands, strict=True) if x.dim() == 2}
    if senders is not None:
        nodes = counts.get(SENDER, counts.get(RECEIVER, 0))
        counts |= {SAMPLE: senders.size(0), SENDER: nodes, RECEIVER: nodes}
    return {SAMPLE: 0} | counts


def _shape(operand: Operand, counts: dict[str, int]) -> tuple[int, ...]:
    return (operand.size,) if operand.rows == SHARED else (counts[operand.rows], operand.size)


def _checked(
    contraction: Contraction, senders: Ends, receivers: Ends, operands: Sequence[torch.Tensor]
) -> tuple[Edges | None, dict[str, int]]:
    if len(operands) != len(contraction.operands) or not operands:
        raise ValueError(f"this contraction takes {len(contraction.operands)} operands, not {len(operands)}.")
    require_alike("a tensor product", **{f"operand {n}": x for n, x in enumerate(operands)})
    for name, index in (("senders", senders), ("receivers", receivers)):
        if (index is not None) != contraction.on_graph:
            raise ValueError(f"this contraction {'needs' if index is None else 'takes no'} {name}.")
        if index is not None and (index.dtype not in (torch.int32, torch.int64) or index.device != operands[0].device):
            raise TypeError(
                f"{name} must be int32 or int64 on {operands[0].device}, not {index.dtype} on {index.device}."
            )
    if senders is not None and receivers is not None and (senders.dim() != 1 or senders.shape != receivers.shape):
        shapes = f"{tuple(senders.shape)} and {tuple(receivers.shape)}"
        raise ValueError(f"senders and receivers must each have shape (edges,), not {shapes}.")
    counts = _counts(contraction, senders, receivers, operands)
    for n, (x, operand) in enumerate(zip(operands, contraction.operands, strict=True)):
        if x.shape != _shape(operand, counts):
            raise ValueError(f"operand {n} must have shape {_shape(operand, counts)}, not {tuple(x.shape)}.")
    return None if senders is None or receivers is None else (senders, receivers), counts


def _range_error(senders: torch.Tensor, receivers: torch.Tensor, nodes: int) -> IndexError | None:
    for name, index in (("senders", senders), ("receivers", receivers)):
        for (edge,) in ((index < 0) | (index >= nodes)).nonzero()[:1].tolist():
            found = f"{name}[{edge}] is {int(index[edge])}, but x has {nodes} rows"
            return IndexError(f"{found}. Expected 0 <= index < {nodes}.")
    return None


def _run(text: str, senders: Ends, receivers: Ends, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    contraction, dtype = parse(text), operands[0].dtype if operands else None
    edges, counts = _checked(contraction, senders, receivers, operands)
    run = backend(__name__, operands[0]).contract
    try:
        if dtype in (torch.float32, torch.float64):
            return run(contraction, operands, edges, counts)
        return [x.to(dtype) for x in run(contraction, [x.float() for x in operands], edges, counts)]
    except OutOfRange:
        assert edges is not None
        raise _range_error(*edges, counts[SENDER]) or IndexError("the edges changed while they were read.") from None


def _fake(text: str, senders: Ends, receivers: Ends, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    counts = _counts(parse(text), senders, receivers, operands)
    return [operands[0].new_empty(_shape(result, counts)) for result in parse(text).results]


@functools.cache
def _derivative(text: str, given: tuple[bool, ...], wanted: tuple[bool, ...]) -> str:
    return parse(text).derivative(given, wanted).text


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.text, senders, receivers, operands = inputs
    ctx.save_for_backward(senders, receivers, *operands)


def _differentiate(ctx: Any, grads: Sequence[torch.Tensor | None], wanted: Sequence[bool]) -> list[Any]:
    senders, receivers, *operands = ctx.saved_tensors
    text = _derivative(ctx.text, tuple(grad is not None for grad in grads), tuple(wanted))
    found = iter(contract(text, [*operands, *(grad for grad in grads if grad is not None)], senders, receivers))
    return [next(found) if needed else None for needed in wanted]


_operator = ListOperator(
    "contract(str text, Tensor? senders, Tensor? receivers, Tensor[] operands) -> Tensor[]",
    _run,
    _fake,
    _save,
    _differentiate,
)
