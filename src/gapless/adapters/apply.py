"""`accelerate` and `restore`."""

import warnings
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

from torch import nn

from . import custom, dense, e3nn, generating, mace, nequip, pipelines, pruned, sevennet, transformers
from .example import Example
from .report import AccelerateReport, Log

Model = TypeVar("Model")  # a module or a pipeline

# Each has `adapt(model, log)` and `restore(model)`.
_ADAPTERS: dict[str, list[Any]] = {
    "sparse": [pruned],
    "equivariant": [e3nn, mace, nequip, sevennet],
    "ragged": [generating, transformers],
    "dense": [dense],
}
_NOTHING = (
    "it holds no Hugging Face model, large or pruned layer, or e3nn tensor product to speed up. To skip padding, pass "
    "it a batch from gapless.pack"
)


def accelerate(
    model: Model,
    *,
    padding: Literal["exact", "zeros"] = "exact",
    parts: str | Iterable[str] | None = None,
    example: Any = None,
    report: AccelerateReport | None = None,
) -> Model:
    """Makes a model skip its padding, its pruned weights and its zero coefficients. Works in place, and returns it.

    Calls, outputs, parameters and `state_dict` stay as they were. A second call changes nothing but `padding`, and
    `restore` undoes it.

    Args:
        model: any module, or a Hugging Face pipeline.
        padding: what a Hugging Face model's outputs hold at padded positions. With "exact", the stock values, which
            are computed if they are read. With "zeros", zeros, which cost nothing to read.
        parts: some of "ragged", "sparse", "dense", "equivariant" and the names of registered adapters. By default all.
        example: a tuple of arguments, a mapping of keyword arguments, or one argument. The model is called with it
            before and after, in evaluation mode. If the outputs differ, the parts are restored and this raises.
        report: is filled with what was changed and what was skipped, in place of the warnings.
    """
    if padding not in ("exact", "zeros"):
        raise ValueError(f'padding must be "exact" or "zeros", not {padding!r}.')
    module = module_of("accelerate", model)
    adapters, log = _chosen(parts), Log(module, padding)
    before = None if example is None else Example(module, example)
    for log.part, adapter in adapters:
        adapter.adapt(module, log)
    if module is not model and "ragged" in dict(adapters):
        pipelines.adapt(model)
    if not log.report.changed and not log.warnings:
        log.part = "all" if parts is None else ", ".join(dict(adapters))
        log.skipped(module, _NOTHING if parts is None else "it has nothing for these parts", type(module).__name__)
    try:
        log.report.error = before.check() if before else None
    except Exception as error:
        restore(model, parts=parts)
        error.add_note("gapless.accelerate has restored the model. Limit it with `parts` to find the cause.")
        raise
    if report is not None:
        vars(report).update(vars(log.report))
    for message in log.warnings if report is None else ():
        warnings.warn(message, stacklevel=2)
    return model


def restore(model: Model, *, parts: str | Iterable[str] | None = None) -> Model:
    """Undoes `accelerate`, or some of its `parts`, in place. The model keeps its present weights."""
    module, adapters = module_of("restore", model), _chosen(parts)
    for _, adapter in reversed(adapters):
        adapter.restore(module)
    if module is not model and "ragged" in dict(adapters):
        pipelines.restore(model)
    return model


def module_of(caller: str, model: Any) -> nn.Module:
    module = model.model if pipelines.is_pipeline(model) else model
    if not isinstance(module, nn.Module):
        raise TypeError(f"{caller} needs a torch.nn.Module or a Hugging Face pipeline, not a {type(model).__name__}.")
    return module


def _chosen(parts: str | Iterable[str] | None) -> list[tuple[str, Any]]:
    known = [*custom.ADAPTERS, *((part, adapter) for part, adapters in _ADAPTERS.items() for adapter in adapters)]
    names = list(dict(known)) if parts is None else [parts] if isinstance(parts, str) else list(parts)
    for name in names:
        if name not in dict(known):
            raise ValueError(f"there is no part {name!r}. Choose from {', '.join(map(repr, sorted(dict(known))))}.")
    return [(part, adapter) for part, adapter in known if part in names]
