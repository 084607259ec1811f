"""Saves and loads a model with its sparse weights left sparse."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import nn

from ..kernels import spmm
from ..kernels.operator import FLOATS
from ..kernels.quantised import Quantised
from . import storage
from .convert import Model, avoid_fused_paths, install, is_pruned
from .sites import Weight, weights_of
from .slot import new_parameter, nonzeros
from .storage import Entry, Packed, Rounded

State = dict[str, torch.Tensor]


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the model's parameters and buffers to a safetensors file. Pruned weights take no room.

    The file is replaced in one step, so a failure leaves the old one.
    """
    weights, state, derived = _state(model)
    entries: dict[str, Entry] = {}
    for name, tensor in (state | derived).items():
        if tensor.is_meta:
            raise ValueError(f"can't save {path}: {name} is on the meta device, and has no values.")
        entries[name] = tensor
    for name, weight in weights.items():
        if name in entries:
            first = next(other for other in weight.names if other in entries)
            entries[name] = (_packed(weight) or entries[name]) if name == first else entries[first]
    storage.write(Path(path), entries, list(derived))


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Fills a model of the same architecture from a file that `save` wrote, and returns it.

    The layers that were saved sparse become sparse, with new parameters. The model may be on the meta device.
    All of the file is checked first, so a failure leaves the model as it was.
    """
    fill(model, Path(path))
    return model


def fill(model: nn.Module, path: Path) -> dict[str, Quantised]:
    """int8 weights arrive in floating point. Returns their numbers."""
    weights, state, derived = _state(model)
    wanted = state | {name: tensor for name, tensor in derived.items() if tensor.is_meta}
    try:
        found, optional = storage.read(path, state)
        rounded = _widen(found, state)
        found = {name: entry for name, entry in found.items() if name in wanted or name not in optional}
        _check_fit(found, wanted, weights)
        changes = list(_changes(model, found, wanted, weights))
    except ValueError as error:
        raise ValueError(f"can't load {path}: {error}") from None
    for change in changes:
        change()
    avoid_fused_paths(model)
    return rounded


def _widen(found: dict[str, Entry], state: State) -> dict[str, Quantised]:
    """In place. Where the model ties an int8 weight to an embedding, it takes the embedding's values."""
    rounded = {name: entry for name, entry in found.items() if isinstance(entry, Rounded)}
    exact = {id(state[name]): entry for name, entry in found.items() if name in state and name not in rounded}
    widened: dict[int, Entry] = {}
    for name, entry in rounded.items():
        if id(entry) not in widened:
            widened[id(entry)] = exact[id(state[name])] if id(state.get(name)) in exact else entry.in_floating_point()
        found[name] = widened[id(entry)]
    return {name: entry.numbers for name, entry in rounded.items()}


def _state(model: nn.Module) -> tuple[dict[str, Weight], State, State]:
    """By stock name: the weights that can be sparse, all of `state_dict`, and the buffers that it leaves out."""
    weights = {name: weight for weight in weights_of(model) for name in weight.names}
    state = dict(model.state_dict(keep_vars=True))
    buffers = model.named_buffers(remove_duplicate=False)
    derived = {name: x for name, x in buffers if name not in state and x.layout == torch.strided}
    for name, weight in weights.items():
        site, (owner, dot, attribute) = weight.sites[0], name.rpartition(".")
        if site.is_computed and is_pruned(site):
            parts = (f"{name}_orig", f"{name}_mask", f"{owner}{dot}parametrizations.{attribute}.")
            state = {key: x for key, x in state.items() if not key.startswith(parts)}
            state[name] = getattr(site.module, site.name)
    for name, x in state.items():
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
            kind = f"{x.layout} tensor" if isinstance(x, torch.Tensor) else type(x).__name__
            raise TypeError(f"{name} in the model's state_dict is a {kind}; only dense tensors can be stored.")
    return weights, state, derived


def _packed(weight: Weight) -> Packed | None:
    site = weight.sites[0]
    if site.slot:
        return Packed(
            site.frame, site.slot.pattern, spmm.compact(site.parameters()[0].detach().view(-1), site.slot.pattern)
        )
    return Packed(site.frame, *nonzeros(site.matrix(), site.pattern_mask())) if is_pruned(site) else None


def _check_fit(found: dict[str, Entry], state: State, weights: dict[str, Weight]) -> None:
    if missing := [name for name in state if name not in found]:
        raise ValueError(
            f"it lacks {missing[0]} and {len(missing) - 1} more of the model's tensors. Is it for this model?"
        )
    firsts: dict[int, str] = {}
    for name, entry in found.items():
        storage.require_shape(name, entry.shape, state)
        if len({(dtype.is_floating_point, dtype.is_complex) for dtype in (entry.dtype, state[name].dtype)}) > 1:
            raise ValueError(f"its {name} is {entry.dtype}, but the model's is {state[name].dtype}.")
        if isinstance(entry, Packed) and name in weights and weights[name].sites[0].frame != entry.frame:
            raise ValueError(f"its {name} is from another kind of layer than the model's.")
        first = firsts.setdefault(id(weights.get(name, state[name])), name)
        if not _are_equal(found[first], entry):
            raise ValueError(f"the model ties {name} to {first}, but the file holds them apart.")


def _are_equal(a: Entry, b: Entry) -> bool:
    return a is b or (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.equal(b.to(a.dtype)))


def _changes(
    model: nn.Module, found: dict[str, Entry], state: State, weights: dict[str, Weight]
) -> Iterator[Callable[[], object]]:
    """Does all that can fail, such as allocating, and yields the steps that then change the model."""
    assigned: dict[int, torch.Tensor] = {}
    for name, entry in found.items():
        target, weight = state[name], weights.get(name)
        if weight and (isinstance(entry, Packed) or weight.sites[0].slot or weight.sites[0].is_computed):
            if name == weight.names[0]:
                yield _installation(weight, entry, target)
            continue
        if isinstance(entry, Packed):
            entry = entry.frame.weight(spmm.dense(entry.values, entry.pattern))
        assert isinstance(entry, torch.Tensor)
        if target.is_meta:
            made = nn.Parameter(entry, target.requires_grad) if isinstance(target, nn.Parameter) else entry
            owner, _, attribute = name.rpartition(".")
            yield partial(setattr, model.get_submodule(owner), attribute, assigned.setdefault(id(target), made))
        elif not any(size > 1 and not stride for size, stride in zip(target.shape, target.stride(), strict=True)):
            yield partial(_copy, target, entry)
        elif not target.equal(entry.to(target)):
            raise ValueError(f"the model's {name} is an expanded view, which can't take other values. Clone it first.")


def _installation(weight: Weight, entry: Entry, target: torch.Tensor) -> Callable[[], object]:
    site = weight.sites[0]
    if isinstance(entry, torch.Tensor):
        entry = Packed(site.frame, *nonzeros(site.frame.matrix(entry if entry.dtype in FLOATS else entry.float())))
    assert isinstance(entry, Packed)
    values = entry.values if target.is_meta else entry.values.to(target.device, target.dtype)
    return partial(install, weight, entry.pattern, new_parameter(values, entry.pattern, site.frame, site.is_trained))


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()):
        target.detach().copy_(source)
