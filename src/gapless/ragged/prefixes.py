"""Ops after which each item's tensor is still the leading part of the longest. They run once, on that one.

A rule gives the result and its uneven dims, or None. Any other op runs for each item, so this table is only for speed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F

from ..kernels.offsets import Integers
from ..torch_private import unobserved
from .dispatch import BROADCASTING, Op, Rule, getters, name_of, spelled_out
from .rules.einsum import letters_of
from .sizes import Length, sizes_from
from .stand_ins import Prefix
from .tensor import stored
from .trees import leaves, mapped

Lengths: TypeAlias = dict[int, Integers]
Result: TypeAlias = tuple[Any, Lengths] | None
PREFIX_RULES: dict[Op, Callable[..., Result]] = {}
_MARKERS = (10007, 10009, 10037, 10039)  # primes that stand for uneven sizes while a view is tried on the meta device


def rule(*ops: Op | str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        PREFIX_RULES.update(dict.fromkeys(spelled_out(ops), function))
        return function

    return register


def lengths_of(x: Any) -> Lengths:
    return x._lengths if type(x) is Prefix else {}


def _longest(leaf: Any) -> Any:
    if isinstance(leaf, Length):
        return int(leaf.each.max())
    return stored(leaf) if type(leaf) is Prefix else leaf


def _run(op: Op, *args: Any, **kwargs: Any) -> Any:
    return op(*mapped(_longest, args), **mapped(_longest, kwargs)) if kwargs else op(*mapped(_longest, args))


def _has(kind: Any, *arguments: Any) -> bool:
    return any(isinstance(leaf, kind) for leaf in leaves(arguments))


def _of_sizes(sizes: Sequence[int]) -> Lengths | None:
    lengths = {dim: size.each for dim, size in enumerate(sizes) if isinstance(size, Length)}
    return None if any(each.min() < 0 for each in lengths.values()) else lengths


def _merged(found: Sequence[tuple[Any, Integers]]) -> dict[Any, Integers] | None:
    """None if one dim is given two kinds of lengths."""
    lengths: dict[Any, Integers] = {}
    for dim, each in found:
        if lengths.setdefault(dim, each) is not each and not np.array_equal(lengths[dim], each):
            return None
    return lengths


@rule(torch.arange)
def count_up(op: Op, *args: Any, **kwargs: Any) -> Result:
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1, 1, 1)[:3]
    if not isinstance(stop, Length) or type(start) is not int or type(step) is not int or _has(Length, kwargs):
        return None
    if step < 1 or stop.each.min() < start:
        return None
    return _run(op, *args, **kwargs), {0: stop.each if (start, step) == (0, 1) else -((start - stop.each) // step)}


@rule("zeros ones empty rand randn full new_zeros new_ones new_empty new_full")
def fill(op: Op, *args: Any, **kwargs: Any) -> Result:
    name = name_of(op)
    given = args[1:] if name.startswith("new_") else args
    sizes, rest = (given[:1], given[1:]) if name.endswith("full") else (given, ())
    lengths = None if not sizes or _has(Length | Prefix, rest, kwargs) else _of_sizes(sizes_from(sizes))
    return None if lengths is None else (_run(op, *args, **kwargs), lengths)


@rule(torch.eye)
def identity(op: Op, *sizes: int, **kwargs: Any) -> Result:
    lengths = None if _has(Length, kwargs) or "m" in kwargs else _of_sizes((sizes * 2)[:2])
    return None if lengths is None else (_run(op, *sizes, **kwargs), lengths)


@rule(*BROADCASTING, "to type clone detach contiguous zeros_like ones_like empty_like full_like rand_like randn_like")
@rule("float double half bfloat16 long int bool cpu cuda dropout")
def broadcast(op: Op, *args: Any, **kwargs: Any) -> Result:
    operands = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if _has(Length, args, kwargs) or (name_of(op) == "where" and len(args) + len(kwargs) == 1):
        return None
    rank = max(x.dim() for x in operands)
    lengths = _merged([(dim + rank - x.dim(), each) for x in operands for dim, each in lengths_of(x).items()])
    return None if lengths is None else (_run(op, *args, **kwargs), lengths)


@rule("tril triu tril_ triu_ cumsum cumprod fill_diagonal_")
def from_the_start(op: Op, x: Any, *args: Any, **kwargs: Any) -> Result:
    """Each cell depends only on its position and on the cells before it."""
    return None if _has(Length | Prefix, args, kwargs) else (_run(op, x, *args, **kwargs), lengths_of(x))


@rule(F.embedding, F.one_hot, F.linear, F.layer_norm, F.rms_norm)
def on_the_last_dims(op: Op, x: Any, *args: Any, **kwargs: Any) -> Result:
    if op is F.one_hot and [*args, *kwargs.values(), -1][0] == -1:
        return None
    read = 0 if op in (F.embedding, F.one_hot) else 1 if op is F.linear else len(args[0])
    if _has(Length | Prefix, args, kwargs) or max(lengths_of(x), default=-1) >= x.dim() - read:
        return None
    return _run(op, x, *args, **kwargs), lengths_of(x)


@rule("cat concat stack")
def join(op: Op, tensors: Sequence[Any], dim: int = 0) -> Result:
    is_new = name_of(op) == "stack"
    at = dim % (tensors[0].dim() + is_new)
    lengths = _merged([(d + (is_new and d >= at), each) for x in tensors for d, each in lengths_of(x).items()])
    return None if lengths is None or at in lengths else (_run(op, tensors, dim), lengths)


@rule("repeat")
def repeat(op: Op, x: Any, *args: Any, **kwargs: Any) -> Result:
    times = sizes_from(args or tuple(kwargs.values()))
    sizes = (*[1] * (len(times) - x.dim()), *x.shape)
    if len(times) != len(sizes) or any(isinstance(n, Length) and k != 1 for n, k in zip(sizes, times, strict=True)):
        return None
    if any(isinstance(n, Length) and isinstance(k, Length) for n, k in zip(sizes, times, strict=True)):
        return None
    lengths = _of_sizes([k * n if isinstance(k, Length) else n for n, k in zip(sizes, times, strict=True)])
    return None if lengths is None else (_run(op, x, times), lengths)


@rule("matmul __matmul__ mm bmm outer")
def multiply(op: Op, a: Any, b: Any) -> Result:
    if name_of(op) == "outer":
        return contract(torch.einsum, "i,j->ij", a, b) if a.dtype == b.dtype else None
    rank = max(a.dim(), b.dim())
    if min(a.dim(), b.dim()) < 2 or a.dim() - 1 in lengths_of(a) or b.dim() - 2 in lengths_of(b):
        return None
    lengths = _merged([(dim + rank - x.dim(), each) for x in (a, b) for dim, each in lengths_of(x).items()])
    return None if lengths is None else (_run(op, a, b), lengths)


@rule(torch.einsum)
def contract(op: Op, equation: str, *operands: Any) -> Result:
    tensors = leaves(operands)
    terms, wanted = letters_of(equation, [x.dim() for x in tensors])
    pairs = zip(terms, tensors, strict=True)
    letters = _merged([(term[dim], each) for term, x in pairs for dim, each in lengths_of(x).items()])
    if letters is None or not set(letters) <= set(wanted):
        return None
    return _run(op, equation, *tensors), {wanted.index(letter): each for letter, each in letters.items()}


@rule("view reshape flatten unflatten squeeze unsqueeze permute transpose swapaxes movedim t expand broadcast_to")
@rule(*getters("T mT"))
def rearrange(op: Op, x: Any, *args: Any, **kwargs: Any) -> Result:
    """Follows the uneven dims by giving them sizes that can be recognised."""
    markers: dict[bytes, tuple[int, Integers]] = {}

    def marker(leaf: Any) -> Any:
        if not isinstance(leaf, Length):
            return leaf
        return markers.setdefault(leaf.each.tobytes(), (_MARKERS[len(markers) % len(_MARKERS)], leaf.each))[0]

    if _has(torch.dtype, args, kwargs) or (name_of(op) == "squeeze" and any(1 in n for n in lengths_of(x).values())):
        return None
    try:
        before = tuple(map(marker, x.shape))
        with unobserved():
            after = op(torch.empty(before, device="meta"), *mapped(marker, args), **mapped(marker, kwargs)).shape
    except RuntimeError:
        return None
    known = dict(markers.values())
    if len(known) < len(markers) or any(size % n == 0 and size != n for size in after for n in known):
        return None
    if any(each.min() < 0 for each in known.values()):
        return None
    if name_of(op) in ("view", "reshape") and _places(before, known) != _places(after, known):
        return None
    return _run(op, x, *args, **kwargs), {dim: known[size] for dim, size in enumerate(after) if size in known}


def _places(shape: Sequence[int], known: Lengths) -> list[tuple[int, int]]:
    return [(math.prod(shape[:dim]), size) for dim, size in enumerate(shape) if size in known]


@rule("narrow")
def narrow(op: Op, x: Any, dim: int, start: int, length: int) -> Result:
    ends = [size.each if isinstance(size, Length) else size for size in (start + length, x.size(dim))]
    if isinstance(start, Length) or start < 0 or np.any(ends[0] > ends[1]) or np.any(ends[0] < start):
        return None
    return index(torch.Tensor.__getitem__, x, (*[slice(None)] * (dim % x.dim()), slice(start, start + length)))


@rule(torch.Tensor.__getitem__)
def index(op: Op, x: Any, given: Any) -> Result:
    found = _indexed(x, given)
    return None if found is None else (_longest(x)[found[0]], found[1])


@rule(torch.Tensor.__setitem__)
def assign(op: Op, x: Any, given: Any, value: Any) -> Result:
    """Only if every item's whole length is written."""
    found = None if isinstance(value, Length) or _has(torch.Tensor, given) else _indexed(x, given)
    if found is None or not is_whole(x, found[1]):
        return None
    target = _longest(x)[found[0]]
    of_value = [(dim + target.dim() - value.dim(), each) for dim, each in lengths_of(value).items()]
    lengths = _merged([*found[1].items(), *of_value])
    if lengths is None or len(lengths) > len(found[1]):
        return None
    _longest(x)[found[0]] = _longest(value)
    return None, {}


def is_whole(x: Any, lengths: Lengths) -> bool:
    """Whether a view of `x` with these uneven dims has all of each item's positions."""
    return sorted(each.tobytes() for each in lengths.values()) == sorted(n.tobytes() for n in lengths_of(x).values())


def _indexed(x: torch.Tensor, given: Any) -> tuple[tuple[Any, ...], Lengths] | None:
    """The index for the longest, and the uneven dims of the result."""
    entries = list(given) if type(given) is tuple else [given]
    tensors = [entry for entry in entries if isinstance(entry, torch.Tensor)]
    if tensors and (len(tensors) > 1 or tensors[0].dtype != torch.int64 or any(type(n) is int for n in entries)):
        return None
    spare = x.dim() - sum(entry is not None and entry is not ... for entry in entries)
    at = next((n for n, entry in enumerate(entries) if entry is ...), len(entries))
    entries[at : at + 1] = [slice(None)] * spare
    if spare < 0:
        return None
    sizes, lengths, result_dim = iter(x.shape), {}, 0
    for n, entry in enumerate(entries):
        size = 1 if entry is None else next(sizes)
        if entry is None or (type(size) is int and type(entry) is slice and not _has(Length | torch.Tensor, entry)):
            result_dim += 1
            continue
        each = size.each if isinstance(size, Length) else np.array([size])
        if isinstance(entry, slice):
            if _has(Length | torch.Tensor, entry.start, entry.step) or isinstance(entry.stop, torch.Tensor):
                return None
            start, step, stop = entry.start or 0, entry.step or 1, getattr(entry.stop, "each", entry.stop)
            if step < 1 or (start < 0 and len(each) > 1):
                return None
            start = start if start >= 0 else max(start + size, 0)
            if stop is None:
                stop = each
            elif np.min(stop) < 0:
                stop = np.maximum(np.where(stop < 0, stop + each, stop), 0)
            stop = np.minimum(stop, each)
            counts = stop if (start, step) == (0, 1) else np.maximum(-((start - stop) // step), 0)
            entries[n] = slice(start, int(stop.max()), entry.step)
            if (counts != counts[0]).any():
                lengths[result_dim] = counts
        elif isinstance(entry, torch.Tensor) and len(each) == 1:
            lengths |= {result_dim + dim: found for dim, found in lengths_of(entry).items()}
            entries[n], result_dim = _longest(entry), result_dim + entry.dim() - 1
        elif type(entry) is int and (len(each) == 1 or 0 <= entry < each.min()):
            continue
        else:
            return None
        result_dim += 1
    return tuple(entries), lengths
