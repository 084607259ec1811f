"""Collating examples into ragged batches."""

import copy
import dataclasses
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ..torch_private import default_collate_fn_map
from .construct import pack

Dims = int | Sequence[int] | None


def collate(
    batch: Sequence[Any], *, ragged_dims: Dims | Mapping[str | int, Dims] = None, stack: Collection[str | int] = ()
) -> Any:
    """A `collate_fn` that packs tensors, arrays and lists of numbers, and stacks scalars.

    Tuples, named tuples, dicts and dataclasses are collated field by field, to any depth. Strings and other
    objects come back as lists. Give options with `functools.partial`.

    Args:
        batch: the examples.
        ragged_dims: as for `pack`; or a dict of those by field name or tuple position.
        stack: names or tuple positions of fields that have one shape in all examples and should be dense.
    """
    if not len(batch):
        raise ValueError("cannot collate no examples.")
    stack = [stack] if isinstance(stack, str | int) else stack
    unseen = {*stack, *(ragged_dims if isinstance(ragged_dims, Mapping) else ())}

    def visit(examples: Sequence[Any], path: tuple[str | int, ...]) -> Any:
        unseen.difference_update(path[-1:])
        try:
            fields = _fields(examples)
            if fields is None:
                dims = ragged_dims
                if isinstance(dims, Mapping):
                    dims = next((dims[name] for name in reversed(path) if name in dims), None)
                return _collate_leaves(examples, dims, any(name in stack for name in path))
        except (ValueError, TypeError) as error:
            raise type(error)(f"field {'.'.join(map(str, path))}: {error}" if path else str(error)) from None
        return _rebuild(examples[0], {name: visit(column, (*path, name)) for name, column in fields.items()})

    result = visit(batch, ())
    if unseen:
        raise ValueError(
            f"collate was given options for {sorted(map(repr, unseen))}, but the examples have no such field."
        )
    return result


def register_collate() -> None:
    """Makes torch's default collation pack tensors whose shapes differ, where it would have raised.

    For DataLoaders that someone else's code builds. Tensors of one shape are stacked as before. Spawned
    workers import your module afresh, so call this at its top level.
    """
    if not isinstance(default_collate_fn_map[torch.Tensor], _PackOrStack):
        default_collate_fn_map[torch.Tensor] = _PackOrStack(default_collate_fn_map[torch.Tensor])


@dataclasses.dataclass
class _PackOrStack:
    stack: Any

    def __call__(self, batch: Sequence[torch.Tensor], **options: Any) -> torch.Tensor:
        return self.stack(batch, **options) if all(item.shape == batch[0].shape for item in batch) else pack(batch)


def _is_numbers(example: Any) -> bool:
    return isinstance(example, list) and all(isinstance(entry, Number) or _is_numbers(entry) for entry in example)


def _fields(examples: Sequence[Any]) -> dict[Any, list[Any]] | None:
    """Each field's values across the examples, or None if they are leaves."""
    first = examples[0]
    rows: list[dict[Any, Any]]
    for kind in (Mapping, tuple):
        for number, example in enumerate(examples):
            if isinstance(example, kind) != isinstance(first, kind):
                raise TypeError(
                    f"example {number} is a {type(example).__name__}, but example 0 is a {type(first).__name__}."
                )
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        rows = [{field.name: getattr(e, field.name) for field in dataclasses.fields(e)} for e in examples]
    elif isinstance(first, Mapping):
        rows = [dict(example) for example in examples]
    elif isinstance(first, tuple):
        rows = [dict(zip(getattr(e, "_fields", None) or range(len(e)), e, strict=True)) for e in examples]
    elif (
        isinstance(first, list)
        and not all(map(_is_numbers, examples))
        and not all(isinstance(x, str) for e in examples for x in e)
    ):
        rows = [dict(enumerate(example)) for example in examples]
    else:
        return None
    for number, row in enumerate(rows):
        if row.keys() != rows[0].keys():
            raise ValueError(f"example {number} has the fields {list(row)}, but example 0 has {list(rows[0])}.")
    return {name: [row[name] for row in rows] for name in rows[0]}


def _rebuild(like: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(like, tuple | list):
        return getattr(like, "_make", type(like))(fields.values())
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return fields
    twin = copy.copy(like)  # keeps the type, and runs no __post_init__ on a whole batch
    if dataclasses.is_dataclass(twin):
        for name, value in fields.items():
            object.__setattr__(twin, name, value)
    else:
        twin.update(fields)
    return twin


def _collate_leaves(examples: Sequence[Any], ragged_dims: Dims, stack: bool) -> Any:
    if all(map(_is_numbers, examples)):
        items = [torch.tensor(example) for example in examples]
        kinds = [item.dtype for item in items if item.numel()] or [torch.int64]  # an empty list has no dtype
        dtype = max(kinds, key=lambda kind: (kind.is_complex, kind.is_floating_point, kind.itemsize))
        items = [item.to(dtype) for item in items]
    elif isinstance(examples[0], torch.Tensor) or (
        isinstance(examples[0], np.ndarray) and examples[0].dtype.kind in "biufc"
    ):
        items = [torch.from_numpy(e.copy()) if isinstance(e, np.ndarray) else e for e in examples]
    elif all(isinstance(example, Number | np.bool_) for example in examples):
        return default_collate(list(examples))
    else:
        return list(examples)
    if not stack and any(not isinstance(item, torch.Tensor) or item.dim() for item in items):
        return pack(items, ragged_dims)
    for number, item in enumerate(items):
        if item.shape != items[0].shape:
            raise ValueError(
                f"cannot stack: item {number} has shape {tuple(item.shape)} and item 0 has {tuple(items[0].shape)}. "
                "Take the field out of `stack`."
            )
    return torch.stack(items)
