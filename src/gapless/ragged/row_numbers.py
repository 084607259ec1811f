"""In `x.view(-1, C)` the rows are the real positions. Numbers that were meant for padded rows must not pick them."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from .dispatch import Op, name_of, named
from .layout import Layout
from .trees import leaves

# Each takes a tensor, a dim and an index.
_WITH_INDEX = frozenset(
    named("select narrow index_select gather index_add index_add_ index_copy index_copy_ index_fill index_fill_")
    + named("index_reduce index_reduce_ scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_")
)
_INDEXING = frozenset(named("__getitem__ __setitem__ index_put index_put_"))
_GIVE_A_ROW = frozenset(named("argmax argmin"))


def require_meaningful_rows(op: Op, args: Any, kwargs: dict[str, Any], flattened: Any, derived: Any) -> None:
    """Row numbers must be of a type in `derived`, name all rows alike, or be the same with and without padding."""
    x, index = _picked_rows(op, args, kwargs)
    if type(x) is not flattened or index is None or isinstance(index, derived):
        return
    layout = x._layout
    rows = _numbers(index, layout.total)
    if rows is None or not len(rows):
        return
    if rows.min() >= 0 and rows.max() < _rows_before_padding(layout, x._time_major):
        return
    if _rows_before_padding(layout, x._time_major) == layout.batch * layout.longest[0]:
        return
    if rows.min() >= 0 and len(set(np.bincount(rows, minlength=layout.total).tolist())) == 1:
        return
    raise ValueError(
        f"{name_of(op).strip('_')} uses row numbers of a flattened ragged batch, which has no rows for padding.\n"
        "Index the batch itself, as in x[items, positions], or use x.values() with x.offsets()."
    )


def _picked_rows(op: Op, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The tensor whose rows the op picks or names, and the index. Either may be None."""
    given = [*args, *kwargs.values()]
    if op is F.embedding:
        return given[1], given[0]
    if op in _INDEXING:
        entries = given[1] if isinstance(given[1], tuple) else (given[1],)
        if entries[:1] and entries[0] is ... and sum(entry is not None for entry in entries) > given[0].dim():
            entries = entries[1:]
        return given[0], next((entry for entry in entries if entry is not None), None)
    if op in _GIVE_A_ROW:
        dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
        return given[0], -1 if dim is None or dim % given[0].dim() == 0 else None
    if name_of(op) == "take":
        return given[0], given[1] if not given[0].numel() else given[1] // given[0][0].numel()
    if op in _WITH_INDEX or name_of(op) == "take_along_dim":
        order = ("indices", "dim") if name_of(op) == "take_along_dim" else ("dim", "index", "length")
        bound = dict(zip(order, args[1:], strict=False)) | kwargs
        index = bound.get("index", bound.get("indices", bound.get("start")))
        if name_of(op) == "narrow":
            index = slice(index, index + bound["length"] or None)
        return given[0], index if (bound.get("dim") or 0) % given[0].dim() == 0 else None
    return None, None


def _numbers(index: Any, total: int) -> np.ndarray | None:
    """None for an index that has no row numbers, such as a mask."""
    if index is ...:
        return None
    if isinstance(index, slice):
        bounds = [bound for bound in leaves(index) if bound is not None]
        return None if any(isinstance(bound, torch.Tensor) for bound in bounds) else np.arange(total)[index]
    numbers = index.numpy(force=True) if isinstance(index, torch.Tensor) else np.asarray(index)
    return numbers.reshape(-1) if numbers.dtype.kind == "i" else None


def _rows_before_padding(layout: Layout, time_major: bool) -> int:
    if time_major:
        return layout.total if layout.batch == 1 else min(int(layout.counts[0]), 1)
    short = np.flatnonzero(layout.counts < layout.longest[0])
    return int(layout.starts[short[0] + 1]) if len(short) else layout.total
