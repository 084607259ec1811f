"""Saves and loads a model with its sparse weights left sparse. docs/sparse-files.md has the format."""

import json
import os
import uuid
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import nn

from ..kernels import spmm
from ..kernels.operator import FLOATS
from ..kernels.spmm import Pattern
from .convert import avoid_fused_paths, install, is_pruned
from .layers import keep_sparse
from .sites import Weight, weights_of
from .slot import Frame, nonzeros

Model = TypeVar("Model", bound=nn.Module)
_FORMAT = 1
_PARTS = ("values", "offsets", "indices", "mask")  # of a sparse weight
_FORMAT_KEY, _CONTENTS_KEY = "gapless.format", "gapless.contents"


class _Packed(NamedTuple):
    frame: Frame
    pattern: Pattern
    values: torch.Tensor


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the model's parameters and buffers to a safetensors file. Pruned weights take no room.

    The file is replaced in one step, so a failure leaves the old one.
    """
    weights = {name: weight for weight in weights_of(model) for name in weight.names}
    state, derived = _state(model, weights)
    tensors: dict[str, torch.Tensor] = {}
    contents: dict[str, Any] = {"sparse": {}, "tied": {}, "derived": list(derived)}
    first_names: dict[object, str] = {}
    for name, tensor in (state | derived).items():
        site = weights[name].sites[0] if name in weights else None
        if tensor.is_meta:
            raise ValueError(f"can't save {path}: {name} is on the meta device, and has no values.")
        if (first := first_names.setdefault(id(weights.get(name, tensor)), name)) != name:
            contents["tied"][name] = first
        elif site and (site.slot or is_pruned(site)):
            if site.slot:
                pattern, values = site.slot.pattern, spmm.compact(site.parameters()[0].detach(), site.slot.pattern)
            else:
                pattern, values = nonzeros(site.matrix(), site.pattern_mask())
            contents["sparse"][name] = site.frame._asdict()
            tensors |= {f"{name}:{part}": x for part, x in _encode(pattern, values.cpu()).items()}
        else:
            tensors[name] = tensor.detach().cpu().contiguous()
    storages: set[int] = set()
    for name, tensor in tensors.items():  # safetensors refuses views of one storage
        tensors[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        storages.add(tensor.untyped_storage().data_ptr())
    _write(Path(path), tensors, {_FORMAT_KEY: str(_FORMAT), _CONTENTS_KEY: json.dumps(contents)})


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Fills a model of the same architecture from a file that `save` wrote, and returns it.

    The layers that were saved sparse become sparse, with new parameters. The model may be on the meta device.
    All of the file is checked first, so a failure leaves the model as it was.
    """
    weights = {name: weight for weight in weights_of(model) for name in weight.names}
    state, derived = _state(model, weights)
    try:
        found, found_derived = _read(Path(path), state)
        _check_fit(found, state, weights)
        empty = {name: tensor for name, tensor in derived.items() if tensor.is_meta}
        _check_fit({name: found_derived[name] for name in empty if name in found_derived}, empty, {})
    except (ValueError, safetensors.SafetensorError) as error:
        cause = error if isinstance(error, ValueError) else f"it is truncated, or not a safetensors file ({error})."
        raise ValueError(f"can't load {path}: {cause}") from None
    found |= {name: found_derived[name] for name in empty}
    assigned: dict[int, torch.Tensor] = {}
    for name, entry in found.items():
        target, weight = empty[name] if name in empty else state[name], weights.get(name)
        if weight and (isinstance(entry, _Packed) or _is_replaced(weight)):
            if name == weight.names[0]:
                pattern, values = (
                    entry[1:] if isinstance(entry, _Packed) else nonzeros(weight.sites[0].frame.matrix(entry))
                )
                install(weight, pattern, values if target.is_meta else values.to(target.device, target.dtype))
            continue
        if isinstance(entry, _Packed):
            entry = entry.frame.weight(spmm.dense(entry.values, entry.pattern))
        if target.is_meta:
            made = nn.Parameter(entry, target.requires_grad) if isinstance(target, nn.Parameter) else entry
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, assigned.setdefault(id(target), made))
        else:
            target.detach().copy_(entry)
    avoid_fused_paths(model)
    return model


def _is_replaced(weight: Weight) -> bool:
    """Whether the model holds the weight in a form that can't be copied into."""
    site = weight.sites[0]
    return site.slot is not None or site.is_masked or site.is_parametrized


def _state(model: nn.Module, weights: dict[str, Weight]) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The model's tensors, a pruned weight under its stock name; and the buffers that `state_dict` leaves out."""
    token = keep_sparse.set(True)
    try:
        state = dict(model.state_dict(keep_vars=True))
    finally:
        keep_sparse.reset(token)
    derived = {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in state}
    for name, weight in weights.items():
        site, (owner, dot, attribute) = weight.sites[0], name.rpartition(".")
        if (site.is_masked or site.is_parametrized) and is_pruned(site):
            parts = (f"{name}_orig", f"{name}_mask", f"{owner}{dot}parametrizations.{attribute}.")
            state = {key: x for key, x in state.items() if not key.startswith(parts)}
            state[name] = getattr(site.module, site.name)
    for name, tensor in state.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"{name} in the model's state_dict is a {type(tensor).__name__}; only tensors can be stored."
            )
    return state, derived


def _encode(pattern: Pattern, values: torch.Tensor) -> dict[str, torch.Tensor]:
    """Indices or a bit for each weight, whichever is smaller."""
    if pattern.indices.nbytes + pattern.offsets.nbytes < pattern.rows * pattern.columns // 8:
        return {
            "values": values,
            **{name: torch.from_numpy(getattr(pattern, name).copy()) for name in ("offsets", "indices")},
        }
    return {"values": values, "mask": torch.from_numpy(np.packbits(spmm.mask_of(pattern, values.device).numpy()))}


def _decode(frame: Frame, parts: dict[str, torch.Tensor]) -> _Packed:
    (rows, columns), values = frame.matrix_shape, parts.pop("values", None)
    kinds = {name: part.dtype for name, part in parts.items() if part.dim() == 1}
    if kinds == {"mask": torch.uint8} and len(parts["mask"]) == -(-rows * columns // 8):
        bits = np.unpackbits(parts["mask"].numpy(), count=rows * columns)
        pattern = Pattern.of(torch.from_numpy(bits.view(bool).reshape(rows, columns)))
    elif kinds in ({"offsets": torch.int32, "indices": index} for index in (torch.uint16, torch.int32)):
        pattern = Pattern((rows, columns), parts["offsets"].numpy(), parts["indices"].numpy())
    else:
        raise ValueError("its pattern is missing or has the wrong form.")
    if values is None or values.shape != (pattern.count,) or values.dtype not in FLOATS:
        raise ValueError(f"its pattern has {pattern.count} nonzeros, but it doesn't have that many floating values.")
    return _Packed(frame, pattern, values)


def _write(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.touch()  # with the permissions of any new file
        mode = (path if path.exists() else draft).stat().st_mode
        safetensors.torch.save_file(tensors, draft, metadata)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        os.replace(draft, path)
    except (OSError, safetensors.SafetensorError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(f"can't save {path}: {getattr(error, 'strerror', None) or error}.") from None
    finally:
        draft.unlink(missing_ok=True)


def _read(path: Path, state: dict[str, torch.Tensor]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The file's entries, and its derived buffers. A claimed shape is believed only if the model has it."""
    path.open("rb").close()  # for the usual errors, which name the file
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        sparse, tied, derived = _contents(metadata)
        found: dict[str, Any] = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    for name, frame in sparse.items():
        parts = {part: found.pop(f"{name}:{part}") for part in _PARTS if f"{name}:{part}" in found}
        if name not in state or state[name].shape != frame.shape:
            raise _misfit(name, frame.shape, state.get(name))
        try:
            found[name] = _decode(frame, parts)
        except ValueError as error:
            raise ValueError(f"{name} is damaged: {error}") from None
    for name, first in tied.items():
        if first not in found:
            raise ValueError(f"it is damaged: {name} is tied to {first}, which it doesn't hold.")
        found[name] = found[first]
    return {n: x for n, x in found.items() if n not in derived}, {n: x for n, x in found.items() if n in derived}


def _contents(metadata: dict[str, str]) -> tuple[dict[str, Frame], dict[str, str], set[str]]:
    version = metadata.get(_FORMAT_KEY)
    if version is None:
        raise ValueError(
            "gapless.sparse.save did not write it. Load it with load_state_dict, then call gapless.accelerate."
        )
    if version != str(_FORMAT):
        raise ValueError(
            f"it has format version {version[:20]}, and this gapless reads up to {_FORMAT}. Upgrade gapless."
        )
    try:
        contents = json.loads(metadata[_CONTENTS_KEY])
        sparse = {
            name: Frame(tuple(map(int, f["shape"])), bool(f["transposed"])) for name, f in contents["sparse"].items()
        }
        if any(len(frame.shape) < 2 or (frame.transposed and len(frame.shape) > 2) for frame in sparse.values()):
            raise ValueError
        return sparse, {name: str(first) for name, first in contents["tied"].items()}, set(contents["derived"])
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise ValueError("its table of contents is damaged.") from None


def _check_fit(found: dict[str, Any], state: dict[str, torch.Tensor], weights: dict[str, Weight]) -> None:
    if missing := [name for name in state if name not in found]:
        raise ValueError(
            f"it lacks {missing[0]} and {len(missing) - 1} more of the model's tensors. Is it for this model?"
        )
    firsts: dict[int, str] = {}
    for name, entry in found.items():
        shape, tensor = (entry.frame.shape, entry.values) if isinstance(entry, _Packed) else (tuple(entry.shape), entry)
        if name not in state or state[name].shape != shape:
            raise _misfit(name, shape, state.get(name))
        if tensor.is_floating_point() != state[name].is_floating_point():
            raise ValueError(f"its {name} is {tensor.dtype}, but the model's is {state[name].dtype}.")
        if isinstance(entry, _Packed) and name in weights and weights[name].sites[0].frame != entry.frame:
            raise ValueError(f"its {name} is from another kind of layer than the model's.")
        first = firsts.setdefault(id(weights.get(name, state[name])), name)
        if found[first] is not entry and (
            isinstance(entry, _Packed) or isinstance(found[first], _Packed) or not found[first].equal(entry)
        ):
            raise ValueError(f"the model ties {name} to {first}, but the file holds them apart.")


def _misfit(name: str, shape: tuple[int, ...], ours: torch.Tensor | None) -> ValueError:
    other = "the model has no such tensor" if ours is None else f"the model's has {tuple(ours.shape)}"
    return ValueError(f"its {name} has shape {shape}, but {other}. Is it for this model?")
