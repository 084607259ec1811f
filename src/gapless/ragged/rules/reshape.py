"""`view` and `reshape`: finds the batch dim and the ragged dims among the sizes asked for."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from ...kernels.offsets import Integers
from ..dispatch import Op, mixes_items, rule
from ..flattened import Flattened, flattened
from ..form import BATCH, STATIC, Form
from ..layout import Layout
from ..rearrange import make_ragged, make_static
from ..sizes import SIZE_RULES, BatchSize, Length, sizes_from
from ..tensor import RaggedTensor, in_order, mark, shape_of, stored

Size: TypeAlias = int | Integers  # of a static dim, or of a ragged one for each item


@rule("view reshape")
def reshape(op: Op, x: RaggedTensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    args = args or tuple(kwargs.values())
    if isinstance(args[0], torch.dtype):
        same_width = args[0].itemsize == x.dtype.itemsize
        return mark(stored(x).view(args[0]), x._form) if same_width or x._form.static_tail else NotImplemented
    sizes = sizes_from(args)
    if sum(size == -1 for size in sizes) < 2 and min(sizes, default=0) >= -1:
        attempts = [_keeping_all_but_tail, _keeping_batch, _merging_batch, _regrouping_batch]
        if sizes and isinstance(sizes[0], BatchSize) and sizes[0] == 1 < x._form.layout.batch:
            attempts.insert(0, attempts.pop())  # in `(B, H, T, D)` with a batch of one, H only looks like the batch
        for attempt in attempts:
            if (result := attempt(x, sizes)) is not None:
                return result
    raise mixes_items(
        op, f"to {tuple(sizes)} fits no item of a ragged batch of shape {tuple(x.shape)}, or would cut across items"
    )


@rule("view_as reshape_as")
def reshape_as(op: Op, x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if isinstance(x, RaggedTensor) and x is other:
        return mark(stored(x), x._form)  # how autograd and hooks ask for a new node
    if isinstance(x, RaggedTensor | Flattened):
        return x.reshape(other.shape)
    return _restore_batch(op, x, other.shape)


@rule("flatten ravel")
def flatten(op: Op, x: RaggedTensor, start_dim: int = 0, end_dim: int = -1) -> torch.Tensor:
    shape, start, stop = shape_of(x), x._form.dim(start_dim), x._form.dim(end_dim) + 1
    if start >= stop:
        raise ValueError(f"flatten needs start_dim ({start_dim}) at or before end_dim ({end_dim}).")
    joins_items = BATCH in x._form.dims[start:stop] and stop - start > 1
    for dim, kind in enumerate(x._form.dims if joins_items and not stored(x).numel() else ()):
        if kind == STATIC and not shape[dim] and not start <= dim < stop:  # beside it, -1 could be any size
            filled = x.sum(dim, keepdim=True, dtype=x.dtype).flatten(start, stop - 1)
            return filled.narrow(dim if dim < start else dim - len(shape), 0, 0)
    merged = -1 if joins_items else math.prod(shape[start + 1 : stop], start=shape[start])
    return x.reshape(*shape[:start], shape[start] if stop - start == 1 else merged, *shape[stop:])


@rule("unflatten")
def unflatten(op: Op, x: RaggedTensor, dim: int, sizes: Sequence[int]) -> torch.Tensor:
    shape, dim = shape_of(x), x._form.dim(dim)
    known = -math.prod(sizes) if -1 in sizes and all(type(size) is int for size in sizes) else 0
    if known > 0 and x._form.dims[dim] != BATCH:  # the other dims can't tell what -1 is in an empty item
        sizes = [shape[dim] // known if size == -1 else size for size in sizes]
    return x.reshape(*shape[:dim], *sizes, *shape[dim + 1 :])


def _restore_batch(op: Op, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """`values.view(B, T, C)` for a plain tensor with one row for each real position."""
    sizes = sizes_from(args or tuple(kwargs.values()))
    if len(sizes) < 2 or isinstance(sizes[0], Length) or not isinstance(sizes[1], Length) or not values.dim():
        return NotImplemented
    layout = Layout.of(sizes[1].each)
    if (layout.batch, layout.total) != (sizes[0], len(values)) or values.shape[:2] == (layout.batch, *layout.longest):
        return NotImplemented
    return mark(stored(values), Form.standard(layout, values.dim() - 1)).reshape(sizes)


SIZE_RULES.update(dict.fromkeys((torch.Tensor.view, torch.Tensor.reshape, torch.reshape), _restore_batch))


def _keeping_all_but_tail(x: RaggedTensor, sizes: list[int]) -> torch.Tensor | None:
    """A shortcut for the commonest case, splitting or merging heads: only the last, static dims change."""
    form, values = x._form, stored(x)
    lead = len(form.dims) - form.static_tail
    kept, tail = values.shape[1 : form.stored_dim(lead)], sizes[lead:]
    if len(sizes) < lead or not {int}.issuperset(map(type, tail)) or not values.numel():
        return None
    static = iter(kept)
    for kind, size in zip(form.dims, sizes[:lead], strict=False):
        if isinstance(size, Length):
            same = kind >= 0 and size.each is form.layout.lengths(kind)
        else:
            same = size == (-1 if kind >= 0 else form.layout.batch if kind == BATCH else next(static))
        if not same:
            return None
    room, asked = math.prod(values.shape[1 + len(kept) :]), math.prod(tail)
    if room != asked and (asked >= 0 or room % asked):
        return None
    return mark(values.reshape(form.layout.total, *kept, *tail), form.spliced(lead, len(form.dims), len(tail)))


def _keeping_batch(x: RaggedTensor, sizes: list[int]) -> torch.Tensor | None:
    """Each item is reshaped alone: the dims before the batch dim, and those after it, keep their products."""
    batch, at = x._form.layout.batch, x._form.batch_dim
    shape, has_length = shape_of(x), any(isinstance(size, Length) for size in sizes)
    places = [d for d, n in enumerate(sizes) if not isinstance(n, Length) and (n == batch or (n == -1 and has_length))]
    for place in sorted(places, key=lambda d: (not isinstance(sizes[d], BatchSize), sizes[d] == -1)):
        before, after = (
            _resolve(shape[:at], sizes[:place], batch),
            _resolve(shape[at + 1 :], sizes[place + 1 :], batch),
        )
        if before is not None and after is not None:
            return _reshape_items(x.movedim(at, 0) if at else x, before + after).movedim(0, place)
    return None


def _merging_batch(x: RaggedTensor, sizes: list[int]) -> torch.Tensor | None:
    """`view(-1, C)` and `view(B * T, C)`: the batch dim and the ragged dims become one."""
    at, batch, tail = x._form.batch_dim, x._form.layout.batch, sizes[1:]
    if not sizes or at > 1 or (at and x._form.dims[0] < 0) or any(isinstance(size, Length) for size in tail):
        return None
    x = x.transpose(0, 1) if at else x
    if -1 in tail:  # the rows are then the positions, given as B * T in one way or another
        tail = _resolve([math.prod(stored(x).shape[1:])], tail, batch) or [0]  # type: ignore[assignment]
    inner = _resolve(shape_of(x)[1:], [-1, *tail], batch)
    if inner is None or isinstance(inner[0], int) or not all(isinstance(size, int) for size in inner[1:]):
        return None
    rows = inner[0]
    stated = np.array_equal(sizes[0].each, batch * rows) if isinstance(sizes[0], Length) else False
    if not stated and sizes[0] not in (-1, rows.sum(), batch * rows.max(initial=0)):
        return None
    result = _reshape_items(x, inner)
    assert isinstance(result, RaggedTensor)
    return flattened(stored(result), result._form.layout, bool(at))


def _regrouping_batch(x: RaggedTensor, sizes: list[int]) -> torch.Tensor | None:
    """`(B, H, T, D)` to `(B * H, T, D)`, where each head becomes an item, and back."""
    batch, known = x._form.layout.batch, -math.prod(map(int, sizes))
    if x._form.batch_dim or not sizes or isinstance(sizes[0], Length) or not batch:
        return None
    count = math.prod(map(int, x.shape)) // known if sizes[0] == -1 and known else sizes[0]
    if count > batch and count % batch == 0:
        heads = count // batch
        inner = _resolve(shape_of(x)[1:], [heads, *(_every(size, count, heads) for size in sizes[1:])], batch)
        if inner is None or not isinstance(inner[0], int) or all(isinstance(size, int) for size in inner):
            return None
        split = make_ragged(_reshape_items(x, inner), [1])
        layout, dims = split._form
        kinds = (BATCH, *(kind - (kind >= 0) for kind in dims[2:]))
        return mark(stored(split), Form(Layout.of(*layout.sizes[:, 1:].repeat(heads, axis=0).T), kinds))
    if 0 < count < batch and batch % count == 0:
        heads, x = batch // count, in_order(x, x._form.axes)
        layout, dims = x._form
        if not np.array_equal(layout.sizes[::heads].repeat(heads, axis=0), layout.sizes):
            return None
        joined = Layout.of(np.full(count, heads), *layout.sizes[::heads].T)
        x = mark(stored(x), Form(joined, (BATCH, 0, *(kind + (kind >= 0) for kind in dims[1:]))))
        grouped = make_static(x, 1, heads)
        assert isinstance(grouped, RaggedTensor)
        return _keeping_batch(grouped, [count, *(_every(size, batch, heads) for size in sizes[1:])])
    return None


def _every(size: int, count: int, step: int) -> int:
    """A length of `count` items as that of every `step`-th one."""
    if isinstance(size, Length) and len(size.each) == count:
        return Length(int(size), size.each[::step], size.origin)
    return size


def _resolve(source: Sequence[int], wanted: Sequence[int], batch: int) -> list[Size] | None:
    """`wanted` for each item, with the same product as `source`; None if there is no such reading.

    A plain int that equals a longest length is first read as that length, as in `x.view(2, 7, 4, 16)`.
    """
    have, sizes = ([n.each if isinstance(n, Length) else int(n) for n in side] for side in (source, wanted))
    if any(not isinstance(size, int) and (len(size) != batch or (size < 0).any()) for size in sizes):
        return None
    lengths = [size for size in source if isinstance(size, Length)]
    if -1 not in wanted and not any(isinstance(size, Length) for size in wanted):
        for places in itertools.combinations(range(len(wanted)), len(lengths)):
            if all(wanted[place] == length for place, length in zip(places, lengths, strict=True)):
                guess = [lengths[places.index(d)].each if d in places else size for d, size in enumerate(sizes)]
                if _same_runs(have, guess):
                    return guess
    total = math.prod(have)
    if -1 not in wanted:
        return sizes if np.all(total == math.prod(sizes)) else None
    place = list(wanted).index(-1)
    others = sizes[:place] + sizes[place + 1 :]
    (static, ragged), (known_static, known_ragged) = _runs(have), _runs(others)
    if not math.prod(known_static):
        return None
    if _same_lengths(ragged, known_ragged):
        sizes[place], remainder = divmod(math.prod(static), math.prod(known_static))
        return None if remainder else sizes
    known = np.broadcast_to(math.prod(others), batch)
    each = total // np.maximum(known, 1)
    shared = set(each[known > 0].tolist())
    sizes[place] = shared.pop() if known_ragged and len(known_ragged) >= len(ragged) and len(shared) == 1 else each
    return sizes if np.all(total == math.prod(sizes)) else None


def _runs(sizes: Sequence[Size]) -> tuple[list[int], list[Integers]]:
    """The products of the static sizes before, between and after the ragged ones; and the ragged ones."""
    products, ragged = [1], []
    for size in sizes:
        if isinstance(size, int):
            products[-1] *= size
        else:
            products.append(1)
            ragged.append(size)
    return products, ragged


def _same_lengths(left: list[Integers], right: list[Integers]) -> bool:
    return len(left) == len(right) and all(map(np.array_equal, left, right))


def _same_runs(left: Sequence[Size], right: Sequence[Size]) -> bool:
    (products, ragged), (other_products, other_ragged) = _runs(left), _runs(right)
    return products == other_products and _same_lengths(ragged, other_ragged)


def _reshape_items(x: RaggedTensor, sizes: list[Size]) -> torch.Tensor:
    """Gives each item of a batch-first `x` these sizes, whose product is known to be right."""
    have: list[Size] = [size.each if isinstance(size, Length) else size for size in shape_of(x)[1:]]
    if _same_runs(have, sizes):
        return _reshape_static(x, sizes)
    if all(isinstance(size, int) for size in sizes):  # possible only where the items are equally large
        rows = _reshape_items(x, [np.full(x.size(0), math.prod(sizes))])
        return stored(rows).reshape(x.size(0), *map(int, sizes))
    # Static factors that both shapes start or end with stay static. All else is relabelled as ragged axes.
    lead, tail = (math.gcd(_runs(have)[0][end], _runs(sizes)[0][end]) or 1 for end in (0, -1))
    old, new = _middle(have, lead, tail), _middle(sizes, lead, tail)
    x = make_ragged(_reshape_static(x, [lead, *old, tail]), range(2, 2 + len(old)))
    layout = Layout.of(*(np.broadcast_to(size, x.size(0)) for size in new))
    result: Any = mark(stored(x), Form(layout, (BATCH, STATIC, *range(len(new)), STATIC)))
    for dim, size in enumerate(new, start=2):
        result = make_static(result, dim, size) if isinstance(size, int) else result
    return _reshape_static(result, sizes)


def _middle(sizes: Sequence[Size], lead: int, tail: int) -> list[Size]:
    products, ragged = _runs(sizes)
    products[0] //= lead
    products[-1] //= tail
    woven: Iterable[Any] = itertools.chain(products[:1], *zip(ragged, products[1:], strict=True))
    return [size for size in woven if not isinstance(size, int) or size != 1]


def _reshape_static(x: RaggedTensor, sizes: Sequence[Size]) -> RaggedTensor:
    """For sizes with the same runs as those of `x`: only the values' static dims change."""
    layout, axes = x._form.layout, iter(x._form.axes)
    dims = (BATCH, *(STATIC if isinstance(size, int) else next(axes) for size in sizes))
    return mark(stored(x).reshape(layout.total, *(n for n in sizes if isinstance(n, int))), Form(layout, dims))
