"""Where every op on a padded tensor arrives."""

from collections.abc import Sequence
from typing import Any

import torch

from ..ragged.dispatch import FIRST_ARGUMENTS, KEYWORD_ALIASES, RESPELLED, Op
from ..ragged.trees import leaves, mapped
from ..torch_private import backward_pass_id, with_no_memory, written_arguments
from .calls import any_padding, compute, whole
from .outputs import unread_as_float
from .queries import QUERIES
from .tensor import PaddedTensor, is_unread
from .writes import is_in_place, write_to_first

_TO, _FLOAT = torch.Tensor.to, torch.Tensor.float


def call(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if kwargs and not RESPELLED.isdisjoint(kwargs):
        return _respelled(op, args, kwargs)
    if op in QUERIES:
        return QUERIES[op](op, *args, **kwargs)
    if op is _FLOAT and not kwargs and is_unread(args[0]._value):  # mixed precision casts all of a model's outputs
        return unread_as_float(args[0])
    if is_in_place(op) or kwargs.get("inplace"):
        return write_to_first(op, args, kwargs)
    if op is _TO and len(args) > 1 and isinstance(args[1], torch.Tensor):  # the other only lends its type
        return args[0].to(args[1].device, args[1].dtype, *args[2:], **kwargs)
    return compute(op, args, kwargs)


def _respelled(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Gives rules one spelling of the arguments, and serves `out=` for all of them."""
    kwargs = {KEYWORD_ALIASES.get(name, name): value for name, value in kwargs.items()}
    for name in FIRST_ARGUMENTS:
        if name in kwargs and not args:
            args = (kwargs.pop(name),)
    out = kwargs.pop("out", None)
    if out is None and RESPELLED.isdisjoint(kwargs):
        return call(op, args, kwargs)
    if any(type(x) is PaddedTensor for x in leaves(out)):
        result = op(*args, **kwargs)
        for target, source in zip(leaves(out), leaves(result), strict=True):
            target.copy_(source)
        return out
    return op(*mapped(whole, args), **mapped(whole, kwargs), **({} if out is None else {"out": out}))


def call_below(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """For the ATen ops that autograd, TorchScript and C++ run. Autograd has already seen the padded tensor itself."""
    aten, x = torch.ops.aten, args[0] if args else None
    if type(x) is PaddedTensor and (
        op in (aten.detach.default, aten.alias.default) or (op is aten.view.default and x.shape == tuple(args[1]))
    ):
        twin = with_no_memory(PaddedTensor, x.shape, x._value.data)
        twin._value, twin._recipe = x._value, x._recipe
        return twin
    for target in leaves(written_arguments(op, tuple(args), kwargs)):
        if type(target) is PaddedTensor and target._value.tokens is not None:
            target._value.tokens.stop(f"{op} writes to a tensor from outside Python")
    read = whole if backward_pass_id() == -1 else any_padding
    with torch.no_grad():
        args, kwargs = mapped(lambda x: read(x).detach() if type(x) is PaddedTensor else x, (tuple(args), kwargs))
        return op(*args, **kwargs)
