"""Sees a model's products with its weights as they run, whichever module or function asks for them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..calls import Batch, OneByOne, real_rows
from ..torch_private import TorchDispatchMode, as_plain_tensors, schema_of, storage_id

_LEAST_ROWS = 128


class Product(NamedTuple):
    """A call of a linear layer or a convolution. Attention may multiply by only some `rows` of a weight's matrix."""

    name: str
    rows: range
    op: Any
    args: tuple[Any, ...]
    places: tuple[int, int, int]  # of the input, the weight and the bias among the arguments

    @property
    def bias(self) -> torch.Tensor | None:
        return self.args[self.places[2]]

    @property
    def is_convolution(self) -> bool:
        return self.args[self.places[1]].dim() == 4

    def inputs(self, masks: list[torch.Tensor]) -> torch.Tensor:
        """fp32 `(groups, positions, the columns of the weight's matrix)`."""
        x, weight = (self.args[n] for n in self.places[:2])
        if not self.is_convolution:
            return real_rows(x, masks).float()[None]
        groups, columns = self.args[6], weight[0].numel()
        copying = torch.eye(columns, device=x.device).view(columns, *weight.shape[1:]).repeat(groups, 1, 1, 1)
        return self.outputs(self.op(x.float(), copying, None, *self.args[3:]), masks)

    def outputs(self, y: torch.Tensor, masks: list[torch.Tensor]) -> torch.Tensor:
        """fp32 `(groups, positions, rows)`, of a tensor like its result."""
        if not self.is_convolution:
            return real_rows(y, masks).float()[None]
        return y.movedim(-3, -1).flatten(0, -2).unflatten(1, (self.args[6], -1)).transpose(0, 1).float()


class Watcher(TorchDispatchMode):
    """`weights` are contiguous parameters, by name."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._weights = {memory_of(x): (name, x) for name, x in weights.items()}

    def run(self, model: nn.Module, batch: Batch) -> Any:
        """In inference mode, ops such as `linear` arrive whole."""
        self.masks = batch.masks(model)
        with torch.inference_mode(), OneByOne(), self:
            return batch.run(model)

    def product(self, op: Any, args: tuple[Any, ...]) -> Product | None:
        schema = schema_of(op)
        places = {"aten::linear": (0, 1, 2), "aten::conv2d": (0, 1, 2), "aten::addmm": (1, 2, 0)}.get(schema.name)
        if places is None or memory_of(args[places[1]]) not in self._weights:
            return None
        args = (*map(plain, args), *(x.default_value for x in schema.arguments[len(args) :] if not x.kwarg_only))
        used, (name, weight) = args[places[1]], self._weights[memory_of(args[places[1]])]
        if used.shape[1:] != weight.shape[1:] or used.stride() != weight.stride():
            return None
        if schema.name == "aten::addmm":
            return Product(name, range(weight.size(1)), op, args, places) if used.shape == weight.shape else None
        first = (used.storage_offset() - weight.storage_offset()) // weight.stride(0)
        return Product(name, range(first, first + len(used)), op, args, places)


def memory_of(x: Any) -> int | None:
    """The same for a tensor and its views."""
    return storage_id(x) if isinstance(x, torch.Tensor) and x.layout == torch.strided else None


def plain(x: Any) -> Any:
    """A view of a tensor that stays a plain one, even if the tensor is marked as a ragged batch."""
    with as_plain_tensors():
        return x.detach() if isinstance(x, torch.Tensor) else x


class Seen(NamedTuple):
    """A weight's inputs."""

    rows: int
    sample: torch.Tensor  # `(some rows, columns)`
    is_convolution: bool


class _Survey(Watcher):
    def __init__(self, weights: Mapping[str, torch.Tensor], kept: int) -> None:
        super().__init__(weights)
        self._kept, self.number = kept, 0
        self.seen: dict[str, list[Seen]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if product := self.product(op, args):
            rows = product.inputs(self.masks).flatten(0, 1)
            if not rows.sum().isfinite():
                raise ValueError(
                    f"the input of {product.name} has a NaN or an infinity in batch {self.number} of data. Leave that "
                    "batch out, or find the cause in the model."
                )
            sample = rows[:: max(len(rows) // self._kept, 1)][: self._kept].clone()
            self.seen.setdefault(product.name, []).append(Seen(len(rows), sample, product.is_convolution))
        return op(*args, **(kwargs or {}))


def survey(model: nn.Module, weights: Mapping[str, torch.Tensor], batches: list[Batch]) -> dict[str, Seen]:
    """Of each weight that the batches reach. Raises if they can't be fitted on."""
    watcher = _Survey(weights, -(-512 // len(batches)))
    for watcher.number, batch in enumerate(batches):
        with naming(watcher.number):
            watcher.run(model, batch)
    found = {
        name: Seen(sum(x.rows for x in calls), torch.cat([x.sample for x in calls]), calls[0].is_convolution)
        for name, calls in watcher.seen.items()
    }
    if (rows := max((x.rows for x in found.values()), default=0)) < _LEAST_ROWS:
        raise ValueError(
            f"data gives the layers at most {rows} tokens, pixels or rows, and a fit needs {_LEAST_ROWS}. Pass more "
            "batches: about 10,000 tokens are enough."
        )
    return found


@contextlib.contextmanager
def naming(number: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This came from batch {number} of data.")
        raise
