"""Makes an op's result share memory with its operand exactly where torch's would."""

from collections.abc import Callable
from typing import Any

import torch

from ..torch_private import as_plain_tensors, storage_id
from .dispatch import RESHAPES, SAME_SHAPE, Op, getters, is_write, name_of, named
from .flattened import Flattened, View
from .links import Link
from .stand_ins import Prefix, Separate, StandIn
from .strides import after_permuting, after_reshape, after_view, is_contiguous, typical_shape
from .tensor import RaggedTensor, stored, values_of
from .trees import leaves, mapped

_GETITEM = torch.Tensor.__getitem__
_PERMUTING = frozenset(named("transpose permute movedim") + getters("mT"))
_NO_STRIDES = frozenset((Prefix, Separate, RaggedTensor))
_BASIC = frozenset((int, slice, type(None), type(...)))
_INT = frozenset([int])
_MAY_COPY = ("reshape", "reshape_as", "flatten", "ravel")


def is_view(op: Op, args: tuple[Any, ...]) -> bool:
    """For an op in `VIEWS`."""
    return bool(args) and isinstance(args[0], torch.Tensor) and (op is not _GETITEM or _is_basic(args[1]))


def followed(run: Callable[..., Any], op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    """`result` is `run(op, args, kwargs)`, for a call that `is_view`."""
    base: Any = args[0]
    if type(result) is type(base) is RaggedTensor and base._link is None and storage_id(result) == storage_id(base):
        if op in RESHAPES and base._strides is None:  # the commonest calls, spelled out
            return result
        if op in _PERMUTING and not kwargs and _INT.issuperset(map(type, args[1:])):
            result._strides = after_permuting(op, base, args[1:])
            return result
    is_several = isinstance(result, tuple | list)
    parts = list(result) if is_several else [result]
    if type(result) is Prefix or type(result) is Separate:
        return result
    strides, copies = _strides(op, args, kwargs, parts)
    for n, part in enumerate(parts):
        if isinstance(part, StandIn):
            continue
        is_shared = storage_id(part) == storage_id(base)
        if copies:
            parts[n] = _unlinked(part) if is_shared else part
            continue
        link = getattr(base, "_link", None)
        if not is_shared:
            link = Link(base, _taking(run, op, args[1:], kwargs, n if is_several else None), stored(part))
            part = _twin(part)
        if link is not None and part is not base:
            if type(part) is torch.Tensor:
                part.__class__ = View
            part._link = link
        if n < len(strides) and strides[n] is not None and type(part) is not torch.Tensor:
            part._strides = strides[n]
        parts[n] = part
    return type(result)(parts) if is_several else parts[0]


def without_links(run: Callable[..., Any], op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an op on twins of its linked operands, for autograd to save.

    After `x[:, 0] = f(x[:, 0])`, a saved link would hold `x`, whose graph holds the link: a cycle that is never freed.
    """
    originals = {}

    def twin(leaf: Any) -> Any:
        if not isinstance(leaf, RaggedTensor | View) or leaf._link is None:
            return leaf
        made = _twin(leaf)
        originals[id(made)] = made, leaf
        return made

    kept = int(is_write(op, kwargs))
    result = run(op, (*args[:kept], *mapped(twin, args[kept:])), mapped(twin, kwargs) if not kept else kwargs)
    return originals[id(result)][1] if id(result) in originals else result


def _is_basic(index: Any) -> bool:
    entries = index if isinstance(index, tuple) else (index,)
    for entry in entries:
        if type(entry) not in _BASIC and (not hasattr(entry, "__index__") or getattr(entry, "ndim", 0) > 0):
            return False
    return True


def _strides(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], parts: list[Any]) -> tuple[Any, bool]:
    """Those of each part, and whether torch would copy."""
    base = args[0]
    own = getattr(base, "_strides", None)
    if name_of(op) == "contiguous":
        return (), own is not None and not is_contiguous(base)
    if op in SAME_SHAPE:
        return (own,), False
    if op not in RESHAPES:
        if op is values_of or not _NO_STRIDES.isdisjoint(map(type, leaves(args[1:]))) or isinstance(base, StandIn):
            return (), False
        return after_view(op, base, args[1:], kwargs), False
    if own is None:
        return (), False
    new = typical_shape(parts[0])
    is_rows = isinstance(parts[0], Flattened) and isinstance(base, RaggedTensor)
    strides, copies = after_reshape(own, typical_shape(base), (-1, *new[1:]) if is_rows else new)
    return (strides,), copies and name_of(op) in _MAY_COPY


def _taking(run: Callable[..., Any], op: Op, rest: Any, kwargs: dict[str, Any], index: int | None) -> Any:
    def take(base: torch.Tensor) -> torch.Tensor:
        result = run(op, (base, *rest), kwargs)
        return result if index is None else result[index]

    return take


def _twin(x: torch.Tensor) -> torch.Tensor:
    """The link holds `x`, so the tensor that holds the link must be another."""
    return _dressed_like(stored(x), x)


def _unlinked(x: torch.Tensor) -> torch.Tensor:
    with as_plain_tensors():
        copy = x.clone(memory_format=torch.contiguous_format)
    return copy if type(x) is View else _dressed_like(copy, x)


def _dressed_like(plain: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    plain.__class__ = type(x)
    vars(plain).update({name: value for name, value in vars(x).items() if name not in ("_link", "_strides")})
    return plain
