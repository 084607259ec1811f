"""Ops that are given a ragged size or a stand-in, and no ragged batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..torch_private import as_plain_tensors, storage_id
from . import batch_dims
from .batch_dims import Source, batch_dim_of, likely_batch_dim_of
from .construct import pack
from .dispatch import ARITHMETIC, BROADCASTING, VIEWS, Op, is_write, mixes_items, name_of, named
from .layout import require_same_batch
from .numbers import asks_for_the_longest, caller, disagreement, number
from .prefixes import PREFIX_RULES, is_whole, lengths_of
from .rules.metadata import ABOUT_THE_TENSOR
from .sizes import SIZE_RULES, BatchSize, Each, Length, Origin, as_int, sizes_from
from .stand_ins import Prefix, Separate, StandIn, as_batch, parts_of, prefix, separate, take_apart
from .tensor import stored
from .trees import leaves, mapped

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_TAKE_SIZES = frozenset(named("expand broadcast_to repeat view reshape"))
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
_LIKE_ANOTHER = {
    getattr(torch.Tensor, f"{name}_as"): getattr(torch.Tensor, name) for name in ("view", "reshape", "expand")
}
_UNEVEN = {Prefix, Separate, Each, Length}


def on_sizes(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[Any]) -> Any:
    """`operands` are the leaves of the arguments."""
    if op in _LIKE_ANOTHER and len(args) == 2:
        op, args = _LIKE_ANOTHER[op], (args[0], args[1].shape)
        operands = leaves((args, kwargs))
    if {Prefix, Separate, Each}.isdisjoint(map(type, operands)):
        if op in SIZE_RULES and (result := SIZE_RULES[op](op, *args, **kwargs)) is not NotImplemented:
            return result
    elif op in ABOUT_THE_TENSOR and args and isinstance(args[0], StandIn):
        return _about_itself(op, args, kwargs)
    if any(map(_is_even, operands)):
        args, kwargs = mapped(lambda leaf: int(leaf) if _is_even(leaf) else leaf, (args, kwargs))
    call, uneven = (args, kwargs), [leaf for leaf in operands if type(leaf) in _UNEVEN and not _is_even(leaf)]
    if not uneven:
        return op(*mapped(as_int, args), **mapped(as_int, kwargs))
    count, origin = _items_of(op, uneven)
    if kwargs.get("out") is not None:
        raise disagreement(f"{name_of(op)} would give each item its own result, which out= can't hold")
    dense = [leaf for leaf in operands if type(leaf) not in _UNEVEN and isinstance(leaf, torch.Tensor)]
    for x in dense:
        if count in x.shape:
            batch_dims.recover(x)
    rows = {id(x): dim for x in dense if (dim := batch_dim_of(op, x, count, origin)) is not None}
    if op in BROADCASTING and not rows and not any(isinstance(x, StandIn) and x._lengths for x in uneven):
        rows = _likely_rows(op, dense, uneven, count, origin)
    if op in BROADCASTING and rows:  # what broadcasts against the rows has rows too
        place = next(rows[id(x)] - x.dim() for x in dense if id(x) in rows)
        rows = {id(x): x.dim() + place for x in dense if x.dim() >= -place and x.size(place) == count} | rows
    batch_sizes = [leaf for leaf in operands if type(leaf) is BatchSize]
    if rows and op in BROADCASTING and (result := _broadcast(op, call, dense, rows, count)) is not NotImplemented:
        return result
    if rows or (count in batch_sizes and op not in BROADCASTING):
        return _with_batch_dim(op, call, rows, count, origin)
    return _with_no_batch_dim(op, mapped(_without_batch_size, call) if batch_sizes else call, count, origin)


def _is_even(leaf: Any) -> bool:
    return type(leaf) is Length and leaf.is_uniform


def _without_batch_size(leaf: Any) -> Any:
    return int(leaf) if type(leaf) is BatchSize else leaf


def _items_of(op: Op, uneven: Sequence[Any]) -> tuple[int, Origin]:
    counts = [x._count if isinstance(x, StandIn) else len(x.each) for x in uneven]
    for count in counts:
        require_same_batch(f"{name_of(op).strip('_')} the sizes of", counts[0], count)
    return counts[0], uneven[0]._origin if isinstance(uneven[0], StandIn) else uneven[0].origin


def _about_itself(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with as_plain_tensors():
        if isinstance(args[0], Prefix):
            return op(*args, **kwargs)
    results = [op(part, *args[1:], **kwargs) for part in parts_of(args[0])]
    if name_of(op) in ("grad", "register_hook", "data"):
        raise disagreement(f"a tensor that was made from a ragged size has no one {name_of(op)}")
    return args[0] if results[0] is args[0]._parts[0] else results[0]


def _likely_rows(op: Op, dense: list[Any], uneven: list[Any], count: int, origin: Origin) -> dict[int, int]:
    """Arithmetic that has no uneven dim gives a plain tensor if an operand has the batch dim."""
    rows = {id(x): dim for x in dense if (dim := likely_batch_dim_of(op, x, count, origin)) is not None}
    is_whole_batch = any(batch_dims.source_of(x) is Source.BATCH for x in dense)
    if is_whole_batch and not rows and not any(isinstance(x, StandIn) for x in uneven):
        raise ValueError(
            f"{name_of(op).strip('_')} got a ragged size, which stands for each item's own length, and a tensor of "
            f"shape {tuple(dense[0].shape)}, which has no dim of {count} items. Use x.lengths() for each item's "
            "length, x.lengths().sum() for their total, or x.max_length for the longest."
        )
    return rows


def _broadcast(op: Op, call: Arguments, dense: list[Any], rows: dict[int, int], count: int) -> Any:
    """One call for the whole batch. NotImplemented if a size stands where the op takes only a number."""
    args, kwargs = call
    like = next(x for x in dense if id(x) in rows)
    batch_dim, numbers = rows[id(like)] - like.dim(), [x for x in leaves(call) if isinstance(x, Length | Each)]
    if numbers and (op not in ARITHMETIC or len(dense) > 1 or kwargs or len(args) > 2):
        return NotImplemented
    if is_write(op, kwargs) and args[0] is not like:
        raise _shared_write(op)

    def operand(leaf: Any) -> Any:
        if isinstance(leaf, StandIn):
            return as_batch(op, leaf, batch_dim, count)
        return leaf.as_operand(like, -batch_dim, 0) if isinstance(leaf, Length | Each) else as_int(leaf)

    result = op(*mapped(operand, args), **mapped(operand, kwargs))
    if type(result) is torch.Tensor:
        batch_dims.note(result, Source.BATCH, result.dim() + batch_dim)
    return result


def _for_item(leaf: Any, item: int, parts: dict[int, Sequence[torch.Tensor]]) -> Any:
    if isinstance(leaf, Length | Each):
        return leaf.each[item].item()
    return parts[id(leaf)][item] if id(leaf) in parts else leaf


def _invoke(op: Op, call: Arguments, item: int) -> Any:
    try:
        return op(*call[0], **call[1])
    except Exception as error:
        error.add_note(f"Raised for item {item} of a ragged batch.")
        raise


def _with_batch_dim(op: Op, call: Arguments, rows: dict[int, int], count: int, origin: Origin) -> Any:
    """Runs each item as a batch of one. The result's batch dim is the one that grows in a batch of two."""
    args, kwargs = call
    if op in _TAKE_SIZES and not rows and isinstance(args[0], StandIn) and len(args) > 1:
        places = [dim for dim, size in enumerate(sizes_from(args[1:])) if type(size) is BatchSize]
        result = _by_prefix_rule(op, mapped(_without_batch_size, call), origin) if len(places) == 1 else None
        if result is not None and isinstance(result[0], Prefix):
            return as_batch(op, result[0], places[0], count)
    if op in _INDEXING and any(id(entry) in rows for entry in leaves(args[1])):
        rows = {key: dim for key, dim in rows.items() if key != id(args[0])}  # as in `dense[torch.arange(B), T - 1]`
    elif is_write(op, kwargs) and id(args[0]) not in rows:
        raise _shared_write(op)
    parts = {id(leaf): parts_of(leaf) for leaf in leaves(call) if isinstance(leaf, StandIn)}

    def run(item: int, copies: int) -> Any:
        def alone(leaf: Any) -> Any:
            if id(leaf) in rows:
                row = leaf.narrow(rows[id(leaf)], item, 1)
                return row if copies == 1 else torch.cat([row] * copies, rows[id(leaf)])
            return copies if type(leaf) is BatchSize else _for_item(leaf, item, parts)

        return _invoke(op, mapped(alone, call), item)

    results = [run(item, 1) for item in range(count)]
    if is_write(op, kwargs):
        return None if results[0] is None else args[0]
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        doubled = run(0, 2)
    columns = iter(zip(zip(*map(leaves, results), strict=True), leaves(doubled), strict=True))
    return mapped(lambda _: _joined(op, *next(columns)), results[0])


def _joined(op: Op, parts: Sequence[Any], doubled: Any) -> torch.Tensor:
    fits = all(isinstance(part, torch.Tensor) and part.dim() == doubled.dim() for part in parts)
    grown = [dim for dim, size in enumerate(parts[0].shape) if size != doubled.size(dim)] if fits else []
    if len(grown) != 1 or any(part.size(grown[0]) != 1 for part in parts):
        raise mixes_items(op, "got a ragged size and a dense batch, and does not keep the items of that apart")
    items = [part.squeeze(grown[0]) for part in parts]
    ragged = [dim for dim, sizes in enumerate(zip(*(x.shape for x in items), strict=True)) if len(set(sizes)) > 1]
    result = (pack(items, ragged) if ragged else torch.stack(items)).movedim(0, grown[0])
    if not ragged:
        batch_dims.note(result, Source.BATCH, grown[0])
    return result


def _with_no_batch_dim(op: Op, call: Arguments, count: int, origin: Origin) -> Any:
    args, kwargs = call
    first, writes = args[0] if args else None, is_write(op, kwargs)
    if writes and (not isinstance(first, StandIn) or first._is_borrowed):
        raise _shared_write(op)
    if (found := _by_prefix_rule(op, call, origin)) is not None:
        return found[0]
    if name_of(op) == "all" and len(args) + len(kwargs) == 1 and isinstance(first, Prefix) and stored(first).all():
        return stored(first).all()
    if isinstance(first, Prefix) and (writes or op in VIEWS):
        take_apart(first)
    if writes and isinstance(first, Prefix):
        raise _shared_write(op)
    tensors = [leaf for leaf in leaves(call) if isinstance(leaf, torch.Tensor)]
    parts = {id(x): parts_of(x) for x in tensors if isinstance(x, StandIn)}
    results = [
        _invoke(op, mapped(lambda leaf: _for_item(leaf, item, parts), call), item)  # noqa: B023
        for item in range(count)
    ]
    if writes:
        return None if results[0] is None else first
    shared = [x for x in tensors if not isinstance(x, Separate) or x._is_borrowed]
    borrowed = {storage_id(part) for x in shared for part in parts.get(id(x), [x])}
    if len({len(leaves(result)) for result in results}) > 1:
        raise disagreement(f"{name_of(op).strip('_')} gives the items different numbers of results")
    columns = iter(zip(*map(leaves, results), strict=True))
    return mapped(lambda _: _collected(op, next(columns), origin, borrowed), results[0])


def _collected(op: Op, parts: Sequence[Any], origin: Origin, borrowed: set[int]) -> Any:
    if isinstance(parts[0], torch.Tensor):
        return separate(op, parts, origin, any(storage_id(part) in borrowed for part in parts))
    if all(np.array_equal(part, parts[0]) for part in parts):
        return parts[0]
    if name_of(op) in ("numel", "nelement", "item") and type(parts[0]) in (int, float):
        return number(np.array(parts), origin)
    if name_of(op) == "__bool__" and asks_for_the_longest(caller()):
        return all(parts)
    raise disagreement(f"a tensor that was made from a ragged size gives each item its own {name_of(op).strip('_')}")


def _by_prefix_rule(op: Op, call: Arguments, origin: Origin) -> tuple[Any] | None:
    args, kwargs = call
    if op not in PREFIX_RULES or not args or not {Separate, Each}.isdisjoint(map(type, leaves(call))):
        return None
    first, writes = args[0], is_write(op, kwargs)
    if writes and op in BROADCASTING and not all(_fits_in(first, other) for other in leaves(call)):
        return None
    found = PREFIX_RULES[op](op, *args, **kwargs)
    if found is None:
        return None
    result, sizes = found[0], {dim: each.tolist() for dim, each in found[1].items()}
    lengths = {dim: found[1][dim] for dim, each in sizes.items() if min(each) != max(each)}
    if writes:
        return (None if result is None else first,)
    if not isinstance(result, torch.Tensor):
        return (result,)
    if any(result.size(dim) != max(each) for dim, each in sizes.items()):
        return None
    if not isinstance(first, torch.Tensor) or storage_id(result) != storage_id(first):
        return (prefix(result, lengths, origin, False) if lengths else result,)
    is_own = isinstance(first, Prefix) and not first._is_borrowed
    if is_own and not is_whole(first, lengths):  # a write to such a part would reach cells that other items read
        return None
    return (prefix(stored(result), lengths, origin, not is_own) if lengths else result,)


def _fits_in(target: Prefix, other: Any) -> bool:
    ours = {dim - target.dim() for dim in lengths_of(target)}
    return all(dim - other.dim() in ours for dim in lengths_of(other))


def _shared_write(op: Op) -> Exception:
    return disagreement(f"{name_of(op).strip('_')} would write each item's own values to memory that all of them share")
