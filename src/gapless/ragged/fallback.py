"""Runs an op that has no rule on each item alone: slow, right, and with one warning.

Nothing is known about the op, so it is first tried on a small dense batch. That shows where its results
keep the batch dim, whether its dense operands are shared or per item, and whether it mixes items.
"""

from typing import Any

import torch

from ..kernels.devices import warn_once
from ..torch_private import as_plain_tensors, is_backward_formula, signatures
from .construct import pack
from .dispatch import Op, mixes_items, name_of, writes_first_operand
from .layout import require_same_batch
from .sizes import BatchSize, Each, Length
from .tensor import RaggedTensor, items_of
from .trees import leaves, mapped

_UNCHECKED = ("lu_unpack", "segment_reduce")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def item_by_item(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_backward_formula(op):  # a saved operand, which stands for its packed values there
        with as_plain_tensors():
            return op(*args, **kwargs)
    call, name = (args, kwargs), name_of(op)
    batches = [leaf for leaf in leaves(call) if isinstance(leaf, RaggedTensor)]
    if not batches or not batches[0]._form.layout.batch:
        raise mixes_items(op, "has no rule for ragged batches, and no item to run on")
    first = batches[0]
    count = first._form.layout.batch
    for other in batches:
        require_same_batch(name, count, other._form.layout.batch)
    if writes_first_operand(op, kwargs):
        raise mixes_items(op, "has no rule for ragged batches, and works in place. Use the form that returns a result")
    if (name.startswith(("_", "native_")) and not name.endswith("__")) or name in _UNCHECKED:
        # These trust their operands' shapes, so a trial with the wrong guess could write out of bounds.
        raise mixes_items(op, "has no rule for ragged batches, and is too low-level to try on each item")
    _refuse_batch_dim(op, first, call)
    items = {id(x): [item.unsqueeze(x._form.batch_dim) for item in items_of(x)] for x in batches}
    split, batch_dims = _study(op, call, first, items)
    warn_once(f"gapless has no packed rule for {name} with these arguments, and runs it one item at a time.")
    results = []
    for item in range(count):
        try:
            results.append(_invoke(op, _for_item(call, item, items, split)))
        except Exception as error:
            error.add_note(f"Raised for item {item} of a ragged batch.")
            raise
    columns = iter(zip(zip(*map(leaves, results), strict=True), batch_dims, strict=True))
    return mapped(lambda _: _assemble(op, first, *next(columns)), results[0])


def _invoke(op: Op, call: Arguments) -> Any:
    return op(*call[0], **call[1])


def _refuse_batch_dim(op: Op, x: RaggedTensor, call: Arguments) -> None:
    bound = (defaults | dict(zip(defaults, call[0], strict=False)) | call[1] for defaults in signatures(name_of(op)))
    named = [call[1], *bound]
    dims = [arguments[key] for arguments in named for key in ("dim", "dims", "dim1", "dim2") if key in arguments]
    if any(type(dim) is int and dim in (x._form.batch_dim, x._form.batch_dim - x.dim()) for dim in leaves(dims)):
        raise mixes_items(op, "along the batch dim would mix the items")


def _for_item(call: Arguments, item: int, items: dict[int, list[torch.Tensor]], split: dict[int, int]) -> Arguments:
    """The call for a batch of one. `split` names the dense operands that are per item, and their batch dims."""

    def alone(leaf: Any) -> Any:
        if isinstance(leaf, RaggedTensor):
            return items[id(leaf)][item]
        if isinstance(leaf, Each):
            return leaf.each[item] if isinstance(leaf.each[item], torch.Tensor) else float(leaf.each[item])
        if isinstance(leaf, Length | BatchSize):
            return int(leaf.each[item]) if isinstance(leaf, Length) else 1
        return leaf.narrow(split[id(leaf)], item, 1) if id(leaf) in split else leaf

    return mapped(alone, call)


def _study(
    op: Op, call: Arguments, first: RaggedTensor, items: dict[int, list[torch.Tensor]]
) -> tuple[dict[int, int], list[int | None]]:
    """Which dense operands to split by item, and the batch dim of each result."""
    count, at = first._form.layout.batch, first._form.batch_dim
    largest = int(first._form.layout.counts.argmax())
    dense = [leaf for leaf in leaves(call) if isinstance(leaf, torch.Tensor) and not isinstance(leaf, RaggedTensor)]
    per_item = {
        id(x): dim
        for x in dense
        for dim in (0, at)
        if x.dim() > dim and x.size(dim) == count and (dim == 0 or x.dim() == first.dim())
    }
    failure = None
    for split in [{}, per_item] if per_item else [{}]:
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                found = _probe(op, call, _for_item(call, largest, items, split), split, 3 if count == 2 else 2)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            failure = error
            continue
        if found is not None:
            return split, found
    raise mixes_items(op, "has no rule for ragged batches, and does not work on each item alone") from failure


def _probe(op: Op, call: Arguments, alone: Arguments, split: dict[int, int], size: int) -> list[int | None] | None:
    """Each result's batch dim, or None if a batch of `size` variants of one item differs from each alone."""

    def batch_dim(leaf: Any) -> int | None:
        return leaf._form.batch_dim if isinstance(leaf, RaggedTensor) else split.get(id(leaf))

    def variant(number: int) -> list[Any]:
        """Copies, since the op may write to its operands. Variants are mirrored, and scaled towards zero."""
        copies = [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves(alone)]
        for n, original in enumerate(leaves(call)):
            if number and isinstance(original, RaggedTensor):
                mirrored = copies[n].flip(list(range(original.dim()))) if number == 1 else copies[n]
                copies[n] = mirrored * 0.7**number if original.is_floating_point() else mirrored
        return copies

    def run(operands: list[Any]) -> list[Any]:
        supply = iter(operands)
        return list(leaves(_invoke(op, mapped(lambda _: next(supply), call))))

    variants = [variant(number) for number in range(size)]
    batch = variant(0)
    for n, leaf in enumerate(leaves(call)):
        if isinstance(leaf, BatchSize):
            batch[n] = size
        elif (dim := batch_dim(leaf)) is not None:
            batch[n] = torch.cat([operands[n] for operands in variants], dim)
    state, together = torch.get_rng_state(), run(batch)
    is_random, singles = (not torch.equal(state, torch.get_rng_state()), [run(operands) for operands in variants])
    if len(together) != len(singles[0]):
        return None
    found: list[int | None] = []
    for whole, *parts in zip(together, *singles, strict=True):
        if not isinstance(whole, torch.Tensor):
            if any(part != whole for part in parts):
                return None
            found.append(None)
            continue
        grown = [d for d in range(whole.dim()) if whole.dim() == parts[0].dim() and whole.size(d) != parts[0].size(d)]
        if (
            len(grown) != 1
            or any(part.shape != parts[0].shape for part in parts)
            or (parts[0].size(grown[0]), whole.size(grown[0])) != (1, size)
        ):
            return None
        if not is_random and not _agree(whole, torch.cat(parts, grown[0])):
            return None
        found.append(grown[0])
    return found


def _agree(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Equal but for the rounding by which an op's batched route may differ."""
    if not (a.is_floating_point() or a.is_complex()) or not a.numel():
        return torch.equal(a, b)
    scale = float(b.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(a, b, rtol=0, atol=scale * torch.finfo(a.dtype).eps ** 0.5, equal_nan=True)


def _assemble(op: Op, like: RaggedTensor, parts: tuple[Any, ...], batch_dim: int | None) -> Any:
    if batch_dim is None:
        if any(part != parts[0] for part in parts):
            raise mixes_items(op, "gives each item a different answer that is not a tensor")
        return parts[0]
    items = [part.squeeze(batch_dim) for part in parts]
    # A dim is ragged if its sizes differ, or follow a ragged dim that stood in the same place.
    shape = [size for dim, size in enumerate(like.shape) if dim != like._form.batch_dim]
    sizes = list(zip(*(item.shape for item in items), strict=True))

    def follows(dim: int) -> bool:
        size = shape[dim] if dim < len(shape) else None
        return isinstance(size, Length) and (
            sizes[dim] == tuple(size.each) or (len(sizes) == len(shape) and sizes[dim][0] != 1)
        )

    ragged = [dim for dim, each in enumerate(sizes) if len(set(each)) > 1 or follows(dim)]
    return (pack(items, ragged) if ragged else torch.stack(items)).movedim(0, batch_dim)
