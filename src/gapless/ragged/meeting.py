"""Ops on a ragged batch that are also given a stand-in, or a float that differs between the items."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from .dispatch import ARITHMETIC, BROADCASTING, Op, is_write, mixes_items, name_of, named
from .fallback import item_by_item
from .form import BATCH
from .rules.einsum import letters_of
from .sizes import Each
from .stand_ins import Prefix, StandIn, as_batch, parts_of
from .tensor import RaggedTensor, stored
from .trees import leaves, mapped

_PRODUCTS = frozenset(named("matmul bmm baddbmm __matmul__ __rmatmul__"))
# Their operands' dims correspond when they are counted from the last.
_FROM_THE_END = frozenset(
    named("broadcast_tensors cat concat concatenate stack mse_loss l1_loss scaled_dot_product_attention")
)
_FROM_THE_FRONT = frozenset(named("cross_entropy nll_loss gather scatter scatter_add take_along_dim"))
_MASK_PLACES = {F.scaled_dot_product_attention: 3, F.multi_head_attention_forward: None}


def with_stand_ins(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gives each stand-in the batch dim where it is known where that goes. Otherwise the op runs item by item."""
    if op in _MASK_PLACES:
        args = tuple(_longest(x) if n == _MASK_PLACES[op] else x for n, x in enumerate(args))
        kwargs = {name: _longest(x) if name.endswith("_mask") else x for name, x in kwargs.items()}
    operands = list(leaves((args, kwargs)))
    batch = next(x for x in operands if isinstance(x, RaggedTensor))
    if not any(isinstance(x, StandIn | Each) for x in operands):
        return op(*args, **kwargs)
    if is_write(op, kwargs) and not isinstance(args[0], RaggedTensor):
        raise mixes_items(op, "would write a ragged batch into a dense tensor. Write `a = a + x`, not `a += x`")
    if op is torch.einsum:
        return _einsum(args[0], list(leaves(args[1:])))
    if op is F.linear and len(args) > 1 and args[1].dim() == 2:
        product, bias = with_stand_ins(torch.matmul, (args[0], args[1].mT), {}), [*args[2:], kwargs.get("bias")][0]
        return product if bias is None else with_stand_ins(torch.add, (product, bias), {})
    if op is torch.Tensor.__setitem__ and not any(isinstance(x, StandIn | Each) for x in leaves(args[1])):
        batch = args[0].detach()[args[1]]
    batch_dim = _batch_dim(op, batch, operands, args, kwargs) if isinstance(batch, RaggedTensor) else None
    if batch_dim is None:
        return _item_by_item(op, args, kwargs)

    def operand(leaf: Any) -> Any:
        if isinstance(leaf, StandIn):
            return as_batch(op, leaf, batch_dim, batch._form.layout.batch)
        return leaf.as_operand(batch, -batch_dim, 0) if isinstance(leaf, Each) else leaf

    return op(*mapped(operand, args), **mapped(operand, kwargs))


def _longest(mask: Any) -> Any:
    """Attention reads a dense mask by position, and can skip what a causal one hides."""
    return stored(mask) if isinstance(mask, Prefix) else mask


def _batch_dim(op: Op, batch: RaggedTensor, operands: list[Any], args: Any, kwargs: dict[str, Any]) -> int | None:
    stand_ins, from_the_end = [x for x in operands if isinstance(x, StandIn)], batch._form.batch_dim - batch.dim()
    if any(isinstance(x, Each) for x in operands):
        return from_the_end if op in ARITHMETIC and len(args) == 2 and not kwargs else None
    if op is torch.Tensor.__setitem__:
        return from_the_end if batch is not args[0] else None
    if op in _PRODUCTS:
        return from_the_end if BATCH not in batch._form.dims[-2:] and min(x.dim() for x in stand_ins) > 1 else None
    if op in _FROM_THE_FRONT and all(x.dim() > max(batch._form.batch_dim, 1) for x in stand_ins):
        return batch._form.batch_dim
    return from_the_end if op in BROADCASTING or op in _FROM_THE_END else None


def _einsum(equation: str, operands: list[Any]) -> torch.Tensor:
    terms, wanted = letters_of(equation, [x.dim() for x in operands])
    place = next(n for n, x in enumerate(operands) if isinstance(x, RaggedTensor))
    form = operands[place]._form
    letter = terms[place][form.batch_dim]
    for n, x in enumerate(operands):
        if isinstance(x, StandIn):
            terms[n] = terms[n] if letter in terms[n] else letter + terms[n]
            operands[n] = as_batch(torch.einsum, x, terms[n].index(letter) - len(terms[n]), form.layout.batch)
    return torch.einsum(f"{','.join(terms)}->{wanted}", *operands)


def _item_by_item(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = mapped(lambda x: Each(parts_of(x), x._origin) if isinstance(x, StandIn) else x, (args, kwargs))
    if not is_write(op, kwargs) or kwargs.get("inplace"):
        return item_by_item(op, args, kwargs)
    args[0].copy_(item_by_item(_on_a_copy(op), args, kwargs))
    return None if name_of(op) == "__setitem__" else args[0]


@functools.cache
def _on_a_copy(op: Op) -> Op:
    def run(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        x = x.clone()
        op(x, *args, **kwargs)
        return x

    run.__name__ = name_of(op).strip("_")
    return run
