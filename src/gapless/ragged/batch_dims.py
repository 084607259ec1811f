"""Which dense tensors have a row for each item. `pooled / T` and `weights / T` differ, whatever their shapes."""

import itertools
import weakref
from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch

from ..torch_private import base_of, is_parameter, storage_id
from .dispatch import Op, name_of
from .numbers import caller
from .sizes import Origin


class Source(Enum):
    BATCH = "computed from a batch, or from its size"
    SHARED = "computed from parameters and constants"


_NODES_SEARCHED = 32
# By each tensor's id: a reference that removes the entry, its source, and its batch dim if that is known.
_known: dict[int, tuple[Any, Source, int | None]] = {}


def note(x: torch.Tensor, source: Source, batch_dim: int | None = None) -> None:
    key, forget = id(x), _known.pop
    _known[key] = weakref.ref(x, lambda _: forget(key, None)), source, batch_dim


def note_in_graph(x: torch.Tensor) -> None:
    """For a result of an op on a batch. Ops on dense tensors are not always watched, but autograd follows them."""
    node: Any = x.grad_fn
    if node is not None:
        node.metadata[Source.BATCH] = True


def recover(x: torch.Tensor) -> None:
    """Notes an unknown tensor that autograd's graph shows to come from a batch, a few ops back."""
    nodes: list[Any] = [x.grad_fn] if source_of(x) is None and x.grad_fn is not None else []
    for node in itertools.islice(nodes, _NODES_SEARCHED):
        if Source.BATCH in node.metadata:
            note(x, Source.BATCH)
            return
        nodes += [parent for parent, _ in node.next_functions if parent is not None]


def source_of(x: torch.Tensor) -> Source | None:
    entry = _known.get(id(x))
    if entry is not None:
        return entry[1]
    return Source.SHARED if is_parameter(x) else None


def pass_on(operands: Sequence[torch.Tensor], result: torch.Tensor, is_elementwise: bool) -> None:
    """For an op on dense tensors."""
    sources = list(map(source_of, operands))
    if Source.BATCH in sources:
        first = operands[sources.index(Source.BATCH)]
        keeps_dims = first is result or (is_elementwise and first.dim() == result.dim())
        note(result, Source.BATCH, _known[id(first)][2] if keeps_dims else None)
    elif sources and None not in sources:
        note(result, Source.SHARED)


def batch_dim_of(op: Op, x: torch.Tensor, count: int, origin: Origin) -> int | None:
    """Of a tensor that was computed from a batch of `count` items; None if it has none, or was not."""
    entry = _known.get(id(x))
    if entry is None or entry[1] is not Source.BATCH:
        return None
    fitting = [dim for dim, size in enumerate(x.shape) if size == count]
    if entry[2] in fitting:
        return entry[2]
    if len(fitting) < 2:
        return fitting[0] if fitting else None
    expected = origin.batch_dim_in(x.dim())
    if expected in fitting and x.stride(expected) == max(map(x.stride, fitting)):  # a reduction's rows are outermost
        return expected
    raise _unclear(op, x, count)


def likely_batch_dim_of(op: Op, x: torch.Tensor, count: int, origin: Origin) -> int | None:
    """For a tensor of unknown source. As in any op with a batch, it is per item if it has the batch's size there."""
    dim = origin.batch_dim_in(x.dim())
    if source_of(x) is not None or dim >= x.dim() or x.size(dim) != count or _is_the_models_own(x):
        return None
    if x.dim() == 1:  # as likely a vector of frequencies
        raise _unclear(op, x, count)
    return dim


def _is_the_models_own(x: torch.Tensor) -> bool:
    """Whether it is a parameter, a buffer of the module that uses the size, or a view of either."""
    module = caller().f_locals.get("self")
    owned = module.buffers() if isinstance(module, torch.nn.Module) else ()
    return is_parameter(base_of(x)) or any(storage_id(buffer) == storage_id(x) for buffer in owned)


def _unclear(op: Op, x: torch.Tensor, count: int) -> ValueError:
    return ValueError(
        f"{name_of(op).strip('_')} got a ragged size, which stands for each item's own, and a tensor of shape "
        f"{tuple(x.shape)}. It can't tell whether that has a row for each of the {count} items, or where.\n"
        "Use x.lengths(), in a shape that broadcasts as you intend."
    )
