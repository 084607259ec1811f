"""One padded call of a Hugging Face model as a ragged call, and its outputs as padded ones again."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch

from ..kernels.devices import on_device
from ..ragged import RaggedTensor, from_padded
from ..ragged.tensor import host_lengths

IGNORED = -100  # the label that Hugging Face's losses skip
MASKS = ("attention_mask", "decoder_attention_mask")
PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")
DECODER_PER_TOKEN = ("decoder_input_ids", "decoder_inputs_embeds")
Arguments = dict[str, Any]


class Declined(Exception):
    """Why a call must run padded."""


class Route(NamedTuple):
    """What a model needs, beside the real tokens, to give left-padded items the stock answer."""

    positions: bool = False  # it numbers positions from the start of the padding
    first: bool = False  # it pools position 0, even where that is padding


class Side(NamedTuple):
    """The source or the target: `(batch, length)` masks, on the host, of what is real and of what is computed."""

    real: torch.Tensor
    kept: torch.Tensor

    def pack(self, padded: torch.Tensor) -> RaggedTensor:
        return from_padded(padded.expand(len(self.kept), *padded.shape[1:]), self.kept)

    def pad(self, x: RaggedTensor, dim: int) -> torch.Tensor:
        """Puts each position back where it came from, with zeros at the padding."""
        values, kept = x.movedim(dim, 1).values(), self.kept.numpy()
        dense = values.new_zeros(kept.size, *values.shape[1:])
        dense = dense.index_copy_(0, on_device(kept.ravel().nonzero()[0], x.device), values).unflatten(0, kept.shape)
        if self.kept is not self.real:
            padding = on_device(~self.real.numpy(), x.device)
            dense = dense.masked_fill(padding.view(*kept.shape, *[1] * (values.dim() - 1)), 0)
        return dense.movedim(1, dim).contiguous()


def call_packed(
    forward: Callable[..., Any], arguments: Arguments, route: Route, target: torch.Tensor | None, token_labels: bool
) -> Any:
    """`target` is the decoder's mask of real positions, if its inputs are to be packed too."""
    mask, packed = arguments["attention_mask"].bool(), dict(arguments)
    real, positions = mask.cpu(), torch.arange(mask.size(1), device=mask.device)[None]
    source = Side(real, real.index_fill(1, real.new_zeros(1, dtype=torch.int64), True) if route.first else real)
    if route.positions:
        packed.setdefault("position_ids", positions)
    packed["attention_mask"] = source.pack(mask).padded() if route.first else None
    sides: list[tuple[Side, tuple[str, ...]]] = [(source, PER_TOKEN)]
    if target is not None:
        packed["decoder_attention_mask"] = None
        sides.append((Side(*[target.cpu()] * 2), DECODER_PER_TOKEN))
    for side, names in sides:
        for name in (*names, *["labels"] * (token_labels and side is sides[-1][0])):
            if name in packed:
                packed[name] = side.pack(packed[name])

    def pad(x: RaggedTensor) -> torch.Tensor:
        dims = [dim for dim, size in enumerate(x.shape) if dim and type(size) is not int]
        for side, _ in sides:
            if len(dims) == 1 and torch.equal(host_lengths(x), side.kept.sum(1)):
                return side.pad(x, dims[0])
        raise Declined(f"an output of shape {tuple(x.shape)} does not have the lengths of the input")

    return replace_tensors(forward(**packed), lambda x: pad(x) if isinstance(x, RaggedTensor) else x)


def replace_tensors(output: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A model's output with each tensor changed, in tuples, output objects and key-value caches."""
    if isinstance(output, torch.Tensor):
        return change(output)
    if type(output) in (tuple, list):
        return type(output)(replace_tensors(part, change) for part in output)
    if isinstance(output, MutableMapping):
        for name, part in list(output.items()):
            output[name] = replace_tensors(part, change)
    elif any(base.__module__ == "transformers.cache_utils" for base in type(output).__mro__):
        output = copy.copy(output)
        vars(output).update(replace_tensors(dict(vars(output)), change))
    return output
