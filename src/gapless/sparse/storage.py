"""Named tensors, some of them sparse, in a safetensors file. docs/sparse-files.md has the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch

from ..drafts import drafting
from ..kernels import spmm
from ..kernels.operator import FLOATS
from ..kernels.quantised import MOST_INPUTS, Quantised, padded
from ..kernels.spmm import Pattern
from .slot import Frame

_FORMAT = 2  # it adds int8 weights. A file with none is written as format 1
_PARTS = ("values", "offsets", "indices", "mask", "scales")  # of a sparse or int8 weight
_DTYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_FORMAT_KEY, _CONTENTS_KEY = "gapless.format", "gapless.contents"


class Packed(NamedTuple):
    """A sparse weight, with its compact values."""

    frame: Frame
    pattern: Pattern
    values: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.frame.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype


class Rounded(NamedTuple):
    """An int8 weight of a model in this dtype."""

    frame: Frame
    numbers: Quantised
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.frame.shape

    def in_floating_point(self) -> "torch.Tensor | Packed":
        matrix, pattern = self.numbers.matrix().to(self.dtype), self.numbers.pattern
        if pattern is None:
            return self.frame.weight(matrix).contiguous()
        return Packed(self.frame, pattern, spmm.compact(matrix.flatten(), pattern))


Entry = torch.Tensor | Packed | Rounded  # tied names hold one object


def write(path: Path, entries: Mapping[str, Entry], derived: list[str]) -> None:
    """Replaces the file in one step."""
    tensors: dict[str, torch.Tensor] = {}
    contents: dict[str, Any] = {"sparse": {}, "tied": {}, "derived": derived}
    first_names: dict[int, str] = {}
    for name, entry in entries.items():
        if (first := first_names.setdefault(id(entry), name)) != name:
            contents["tied"][name] = first
        elif isinstance(entry, Packed):
            contents["sparse"][name] = entry.frame._asdict()
            tensors |= {f"{name}:{part}": x for part, x in _encode(entry.pattern, entry.values.cpu()).items()}
        elif isinstance(entry, Rounded):
            values, scales, _, pattern = entry.numbers
            contents.setdefault("int8", {})[name] = entry.frame._asdict() | {"dtype": _DTYPE_NAMES[entry.dtype]}
            parts = {"scales": scales} | (_encode(pattern, values) if pattern else {"values": values})
            tensors |= {f"{name}:{part}": x for part, x in parts.items()}
        else:
            tensors[name] = entry.detach().cpu().resolve_conj().resolve_neg().contiguous()
    storages: set[int] = set()
    for name, tensor in tensors.items():  # safetensors refuses views of one storage
        tensors[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        storages.add(tensor.untyped_storage().data_ptr())
    version = _FORMAT if "int8" in contents else 1
    _replace(path.resolve(), tensors, {_FORMAT_KEY: str(version), _CONTENTS_KEY: json.dumps(contents)})


def read(path: Path, state: Mapping[str, torch.Tensor]) -> tuple[dict[str, Entry], set[str]]:
    """The file's entries, and which of them are derived. A claimed shape is believed only if `state` has it."""
    path.open("rb").close()  # for the usual errors, which name the file
    try:
        with safetensors.safe_open(path, "pt") as file:
            frames, dtypes, tied, derived = _contents(file.metadata() or {})
            found: dict[str, Any] = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is truncated, or not a safetensors file ({error!s:.200}).") from None
    for name, frame in frames.items():
        parts = {part: found.pop(f"{name}:{part}") for part in _PARTS if f"{name}:{part}" in found}
        require_shape(name, frame.shape, state)
        try:
            found[name] = _decode_int8(frame, parts, dtypes[name]) if name in dtypes else _decode(frame, parts)
        except ValueError as error:
            raise ValueError(f"{name} is damaged: {error}") from None
    for name, first in tied.items():
        if first not in found:
            raise ValueError(f"it is damaged: {name:.100} is tied to {first:.100}, which it doesn't hold.")
        if name in found:
            raise ValueError(f"it is damaged: {name:.100} is tied to {first:.100}, but has values of its own.")
        found[name] = found[first]
    return found, derived


def require_shape(name: str, shape: tuple[int, ...], state: Mapping[str, torch.Tensor]) -> None:
    if name not in state or state[name].shape != shape:
        ours = f"the model's has {tuple(state[name].shape)}" if name in state else "the model has no such tensor"
        raise ValueError(f"its {name:.200} has shape {tuple(shape)!s:.100}, but {ours}. Is it for this model?")


def _encode(pattern: Pattern, values: torch.Tensor) -> dict[str, torch.Tensor]:
    """Indices or a bit for each weight, whichever is smaller."""
    if pattern.indices.nbytes + pattern.offsets.nbytes < pattern.rows * pattern.columns // 8:
        offsets, indices = (torch.from_numpy(array.copy()) for array in (pattern.offsets, pattern.indices))
        return {"values": values, "offsets": offsets, "indices": indices}
    return {"values": values, "mask": torch.from_numpy(np.packbits(spmm.mask_of(pattern, values.device).numpy()))}


def _decode(frame: Frame, parts: dict[str, torch.Tensor]) -> Packed:
    values = parts.pop("values", None)
    pattern = _pattern(frame, parts)
    if values is None or values.shape != (pattern.count,) or values.dtype not in FLOATS:
        raise ValueError(f"its pattern has {pattern.count} nonzeros, but it doesn't have that many floating values.")
    return Packed(frame, pattern, values)


def _decode_int8(frame: Frame, parts: dict[str, torch.Tensor], dtype: torch.dtype) -> Rounded:
    (rows, columns), values, scales = frame.matrix_shape, parts.pop("values", None), parts.pop("scales", None)
    pattern = _pattern(frame, parts) if parts else None
    shape = (rows, padded(columns)) if pattern is None else (pattern.count,)
    if values is None or (values.shape, values.dtype) != (shape, torch.int8) or columns > MOST_INPUTS:
        raise ValueError(f"it has no int8 values of shape {shape}.")
    if scales is None or (scales.shape, scales.dtype) != ((rows,), torch.float32) or not scales.isfinite().all():
        raise ValueError(f"it doesn't have {rows} finite scales.")
    numbers = Quantised(values, scales, columns, pattern)
    if numbers.can_overflow():
        raise ValueError("its values are too large for their sums.")
    return Rounded(frame, numbers, dtype)


def _pattern(frame: Frame, parts: dict[str, torch.Tensor]) -> Pattern:
    rows, columns = frame.matrix_shape
    kinds = {name: part.dtype for name, part in parts.items() if part.dim() == 1}
    if kinds == {"mask": torch.uint8} and len(parts["mask"]) == -(-rows * columns // 8):
        bits = np.unpackbits(parts["mask"].numpy(), count=rows * columns)
        return Pattern.of(torch.from_numpy(bits.view(bool).reshape(rows, columns)))
    if kinds in ({"offsets": torch.int32, "indices": index} for index in (torch.uint16, torch.int32)):
        return Pattern((rows, columns), parts["offsets"].numpy(), parts["indices"].numpy())
    raise ValueError("its pattern is missing or has the wrong form.")


def _contents(metadata: dict[str, str]) -> tuple[dict[str, Frame], dict[str, torch.dtype], dict[str, str], set[str]]:
    """The frames of the sparse and the int8 weights, the dtypes of the latter, the tied names and the derived ones."""
    version = metadata.get(_FORMAT_KEY)
    if version is None:
        raise ValueError(
            "gapless.sparse.save did not write it. Load it with load_state_dict, then call gapless.accelerate."
        )
    if version not in map(str, range(1, _FORMAT + 1)):
        raise ValueError(
            f"it has format version {version[:20]}, and this gapless reads up to {_FORMAT}. Upgrade gapless."
        )
    try:
        contents = json.loads(metadata[_CONTENTS_KEY])
        int8, named = contents.get("int8", {}), {name: dtype for dtype, name in _DTYPE_NAMES.items()}
        described = contents["sparse"] | int8
        sparse = {name: Frame(tuple(map(int, f["shape"])), bool(f["transposed"])) for name, f in described.items()}
        if any(len(frame.shape) < 2 or (frame.transposed and len(frame.shape) > 2) for frame in sparse.values()):
            raise ValueError
        tied = {name: str(first) for name, first in contents["tied"].items()}
        return sparse, {name: named[f["dtype"]] for name, f in int8.items()}, tied, set(contents["derived"])
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise ValueError("its table of contents is damaged.") from None


def _replace(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    if path.exists() and not path.is_file():
        kind = IsADirectoryError if path.is_dir() else OSError
        raise kind(f"can't save {path}: it exists, and is not a regular file. Give the name of a file.")
    try:
        with drafting(path.parent) as draft:
            safetensors.torch.save_file(tensors, draft / path.name, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(f"can't save {path}: {getattr(error, 'strerror', None) or error}.") from None
