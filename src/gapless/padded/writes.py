"""Ops that write to an operand. Each runs as its out-of-place twin, whose result then replaces the operand's value."""

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F

from ..ragged.dispatch import Op, name_of, writes_first_operand
from ..ragged.trees import leaves, mapped
from ..torch_private import backward_pass_id, memory_users
from .aliases import is_detached_view, make_all_plain, root_of, set_value, value_of, write
from .calls import any_padding, compute, whole
from .rules.index import assigned
from .table import RULES
from .tensor import PaddedTensor, replace, wrap
from .values import Dense, is_tracked, settled

_RESHAPING = ("squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_")
# The plain tensors that the running call made with `torch.zeros` and the like, by their ids.
fresh_tensors: ContextVar[Any] = ContextVar("fresh_tensors", default={})  # noqa: B039  (never changed)


@functools.cache
def is_in_place(op: Op) -> bool:
    return writes_first_operand(op, {})


def write_to_first(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    target, name = args[0], name_of(op)
    if type(target) is not PaddedTensor and not _adopt(target, (args, kwargs)):
        read = whole if backward_pass_id() == -1 else any_padding
        return op(*mapped(read, args), **mapped(read, kwargs))
    if is_detached_view(target) and (is_tracked(root_of(target)._value) or _gives_history(args[1:], kwargs)):
        return _write_to_detached(op, args, kwargs)
    value = value_of(target)
    if is_tracked(value) and not torch.is_grad_enabled():
        _write_behind_autograd(op, args, kwargs)
    elif name in _RESHAPING:
        set_value(target, compute(getattr(torch.Tensor, name[:-1]), args, kwargs))
        target._alias = None
    else:
        new = _out_of_place(op, args, kwargs)
        if new.shape != target.shape or not torch.can_cast(new.dtype, target.dtype):
            raise RuntimeError(
                f"{name} can't write {new.dtype} of {tuple(new.shape)} to {target.dtype} of {tuple(target.shape)}."
            )
        if new is not target:
            write(target, new.to(target.dtype))
    return None if name == "__setitem__" else target


def _gives_history(*operands: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in leaves(operands))


def _write_to_detached(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """One memory has two histories, which only plain tensors can have."""
    if (tokens := args[0]._value.tokens) is not None:
        tokens.stop("a detached tensor is written to while autograd follows its memory")
    whole(root_of(args[0]))
    make_all_plain(args[0])
    return op(*args, **kwargs)


def _out_of_place(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    name = name_of(op)
    if kwargs.get("inplace"):
        return compute(op, args, kwargs | {"inplace": False})
    if name == "__setitem__":
        return compute(assigned, args, kwargs)
    if name == "copy_":
        return args[1].to(args[0].device, args[0].dtype).expand(args[0].shape).clone()
    twin = f"__{name[3:]}" if name.startswith("__i") else name[:-1]
    for space in (torch.Tensor, torch, F):
        if getattr(space, twin, None) in RULES:
            return compute(getattr(space, twin), args, kwargs)
    return compute(_on_a_copy(op), args, kwargs)


@functools.cache
def _on_a_copy(op: Op) -> Op:
    @functools.wraps(op)
    def run(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        x = x.clone()
        op(x, *args, **kwargs)
        return x

    return run


def _write_behind_autograd(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Under `no_grad`, a write changes the values and keeps their history."""
    with torch.enable_grad():
        copy = whole(args[0]).clone()
    op(copy, *mapped(whole, args[1:]), **mapped(whole, kwargs))
    with torch.enable_grad():
        write(args[0], copy)


def _adopt(target: torch.Tensor, operands: Any) -> bool:
    """Turns a tensor that the model has just made, and that has no views, into a padded one that can take unknowns."""
    values = [settled(value_of(x)) for x in leaves(operands) if type(x) is PaddedTensor]
    tokens = next((value.tokens for value in values if not value.is_known), None)
    if tokens is None or type(target) is not torch.Tensor:
        return False
    is_recomputing = backward_pass_id() != -1 and torch.is_grad_enabled()  # under gradient checkpointing
    if not (is_recomputing or fresh_tensors.get().get(id(target)) is target) or memory_users(target) > 1:
        return False
    value = Dense(target.clone())
    value.tokens = tokens
    replace(target, wrap(value))
    return True
