"""Where a program's op arrives: on a ragged batch, a view of one, a stand-in or a ragged size.

Ops that a rule calls in turn go straight to their own rules.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..torch_private import ignoring_overrides, never_compiled, sees_subclasses, storage_id
from . import batch_dims
from .batch_dims import Source
from .dispatch import BROADCASTING, ENGINE, RULES, VIEWS, Op, is_write, mixes_items, name_of, named
from .flattened import RESTORES_BATCH, Flattened, RowNumbers, View
from .links import count_write
from .meeting import with_stand_ins
from .numbers import NUMBERS, disagreement, for_a_rule
from .rules.metadata import ABOUT_THE_TENSOR
from .sized import on_sizes
from .sizes import BatchSize, Each, Length, varies
from .stand_ins import Prefix, Separate, StandIn
from .strides import Strides, after_op, laid_out
from .tensor import RaggedTensor, by_rule
from .trees import leaves, mapped
from .views import followed, is_view, without_links
from .watch import as_the_program, inside, state

OURS = frozenset((RaggedTensor, View, Flattened, RowNumbers, Prefix, Separate))
_DENSE = frozenset((torch.Tensor, torch.nn.Parameter))
_SIMPLE = _DENSE | {bool, int, float, str, type(None), type(...), torch.dtype, torch.device, BatchSize}
_UNEVEN = NUMBERS | {Prefix, Separate, Length, Each}
_ON_ITSELF = frozenset(named("detach_ register_post_accumulate_grad_hook"))
_LEND_A_TYPE = frozenset(named("to type_as"))
_MAKE_NEW = frozenset(named("new_zeros new_ones new_empty new_full new_tensor"))
_CONSTANT = frozenset(named("arange linspace logspace"))


def _gather(operands: Any, found: list[Any]) -> None:
    """Adds the leaves that are not plain tensors or constants."""
    for x in operands:
        kind = type(x)
        if kind in _SIMPLE:
            continue
        if kind is slice:
            _gather((x.start, x.stop, x.step), found)
        elif kind not in OURS and kind not in NUMBERS and isinstance(x, tuple | list):
            _gather(x, found)
        else:
            found.append(x)


@never_compiled
def enter(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not args and "input" in kwargs:
        kwargs = dict(kwargs)
        args = (kwargs.pop("input"),)
    found: list[Any] = []
    _gather((*args, *kwargs.values()) if kwargs else args, found)
    has_links = has_sizes = has_batch = False
    is_reordered = op is torch.einsum
    for x in found:
        kind = type(x)
        if kind in _UNEVEN:
            has_sizes = True
        elif kind in OURS:
            has_links = has_links or x._link is not None
            is_reordered = is_reordered or x._strides is not None
            has_batch = has_batch or kind is RaggedTensor
    if op in ENGINE:
        return _differentiate(op, args, kwargs, found)
    run: Callable[..., Any] = by_rule if has_batch else _on_dense
    was_inside, state.is_inside = state.is_inside, True
    try:
        if has_sizes:
            args, kwargs = mapped(for_a_rule, args), mapped(for_a_rule, kwargs) if kwargs else kwargs
            run = _with_sizes
        if was_inside:
            return run(op, args, kwargs)
        if has_links:
            _refresh(found)
            if torch.is_grad_enabled() and op not in VIEWS and not _is_about_the_tensor(op):
                run = functools.partial(without_links, run)
        if is_write(op, kwargs):
            return _write(run, op, args, kwargs)
        result = run(op, args, kwargs)
        if op in VIEWS and is_view(op, args):
            result = followed(run, op, args, kwargs, result)
        elif op is torch.broadcast_tensors:
            return _as_views(args, result)
        elif type(result) is RaggedTensor:
            if has_links:
                _keep_link(found[0], result)
            if op in BROADCASTING and not is_reordered:
                is_reordered = any(type(x) in _DENSE and not x.is_contiguous() for x in args)
            if is_reordered and result is not found[0]:
                result._strides = after_op(op, args, kwargs)
        elif has_batch and (is_reordered or type(result) is not torch.Tensor or not result.is_contiguous()):
            result = _arranged(result, args, found, after_op(op, args, kwargs) if is_reordered else None)
        if type(result) is not RaggedTensor:
            _note_source(op, found, result)
        return result
    finally:
        state.is_inside = was_inside


def _refresh(found: list[Any]) -> None:
    for x in found:
        if type(x) in OURS and getattr(x, "_link", None) is not None:
            x._link.refresh()


def _is_about_the_tensor(op: Op) -> bool:
    return op in ABOUT_THE_TENSOR or op in _ON_ITSELF or getattr(op, "__name__", "") in ("__get__", "__set__")


def _on_dense(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


def _with_sizes(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op in _LEND_A_TYPE and len(args) > 1 and isinstance(args[1], torch.Tensor):
        return args[0].to(args[1].device, args[1].dtype, *args[2:], **kwargs)
    if op in _MAKE_NEW and type(args[0]) in OURS:
        args = (torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:])
    operands = leaves((args, kwargs))
    kinds = set(map(type, operands))
    if RaggedTensor in kinds and not (isinstance(args[0], StandIn) and name_of(op).endswith("_as")):
        return (
            by_rule(op, args, kwargs)
            if kinds.isdisjoint((Prefix, Separate, Each))
            else with_stand_ins(op, args, kwargs)
        )
    if Flattened in kinds and op in RESTORES_BATCH:
        return op(*args, **kwargs)
    if not kinds.isdisjoint((Flattened, RowNumbers)) and (varies(*operands) or kinds & {Prefix, Separate, Each}):
        raise disagreement(f"{name_of(op).strip('_')} got a ragged size and the flattened rows of all items")
    return on_sizes(op, args, kwargs, operands)


def _write(run: Any, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = kwargs["out"] if kwargs.get("out") is not None else args[0] if args else next(iter(kwargs.values()))
    targets: list[Any] = [x for x in leaves(given) if isinstance(x, torch.Tensor)]
    linked = [(x, x._link, x._link.version()) for x in targets if getattr(x, "_link", None) is not None]
    for x, link, _ in linked:
        link.require_writable(op, torch.is_grad_enabled() and x.requires_grad)
    result = run(op, args, kwargs)
    for x in targets:
        count_write(x)
    for x, link, version in linked:
        link.write_back(torch.is_grad_enabled() and x.requires_grad, is_counted=link.version() != version)
    return result


def _as_views(operands: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
    """For `broadcast_tensors`, of whose results each is a view of another operand."""

    def expanded(x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        def run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
            return torch.broadcast_tensors(args[0], result.detach())[0]

        return followed(run, torch.Tensor.expand, (x, result.shape), {}, result)

    return tuple(map(expanded, operands, results))


def _arranged(result: Any, args: tuple[Any, ...], found: list[Any], strides: Strides | None) -> Any:
    """Gives new results torch's order in memory. A rule leaves a dense one with the batch dim outermost."""
    batch = next((x for x in found if type(x) is RaggedTensor), None)

    def arranged(part: Any) -> Any:
        if any(part is x for x in args):
            return part
        if type(part) is RaggedTensor and strides is not None:
            part._strides = strides
        if type(part) is not torch.Tensor or batch is None or (strides is None and part.is_contiguous()):
            return part
        rows = [dim for dim, size in enumerate(part.shape) if size == batch._form.layout.batch]
        copy = laid_out(part, strides)
        batch_dims.note(copy, Source.BATCH, max(rows, key=part.stride, default=None))
        batch_dims.note_in_graph(copy)
        return copy

    if isinstance(result, torch.Size) or not isinstance(result, torch.Tensor | tuple):
        return result
    return mapped(arranged, result)


def _keep_link(first: Any, result: Any) -> None:
    """For an op that is not listed as a view and still gave one, as `einsum` may."""
    if getattr(first, "_link", None) is not None and storage_id(result) == storage_id(first):
        result._link = first._link


def _note_source(op: Op, found: list[Any], result: Any) -> None:
    batches = [x for x in found if type(x) is RaggedTensor or type(x) is View]
    for part in result if isinstance(result, tuple) else (result,):
        if type(part) not in (torch.Tensor, View) or not batches or batch_dims.source_of(part) is not None:
            continue
        if type(batches[0]) is View:
            batch_dims.pass_on(batches[:1], part, op in BROADCASTING)
        elif op not in VIEWS or type(part) is View:  # a plain view is one item, or the packed values
            batch_dims.note(part, Source.BATCH)
            batch_dims.note_in_graph(part)


def _differentiate(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], found: list[Any]) -> Any:
    with inside():
        _refresh(found)
    if any(type(x) is Separate for x in found):
        raise mixes_items(op, "got a tensor that was made from a ragged size, and so has a value for each item")
    with as_the_program():
        return RULES[op](op, *args, **kwargs)


@never_compiled
def under_mode(op: Op, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Every op comes here while the program holds a ragged size."""
    if types == (RaggedTensor,) and sees_subclasses():
        return RaggedTensor.__torch_function__(op, types, args, kwargs)
    operands = args if not kwargs and _SIMPLE.issuperset(map(type, args)) else leaves((args, kwargs))
    kinds = set(map(type, operands))
    if not kinds.isdisjoint(NUMBERS):
        result = enter(op, args, kwargs)
    elif op in ENGINE and _DENSE.issuperset(types):
        with as_the_program():
            return ignoring_overrides(op)(*args, **kwargs)
    else:
        result = op(*args, **kwargs)
    if type(result) is torch.Tensor or type(result) is View:
        if BatchSize in kinds:
            batch_dims.note(result, Source.BATCH)
        elif op in _CONSTANT:
            batch_dims.note(result, Source.SHARED)
        elif batch_dims.source_of(result) is None:
            batch_dims.pass_on([x for x in operands if issubclass(type(x), torch.Tensor)], result, op in BROADCASTING)
    return result
