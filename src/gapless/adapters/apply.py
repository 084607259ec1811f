"""`accelerate` and `restore`."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from . import custom, e3nn, mace, nequip, pruned, sevennet, transformers
from .example import Example
from .report import AccelerateReport, Log

Model = TypeVar("Model", bound=nn.Module)

# Each has `adapt(model, log)` and `restore(model)`. Padding comes last, since its trial runs what the others have made.
_ADAPTERS: dict[str, list[Any]] = {
    "sparse": [pruned],
    "equivariant": [e3nn, mace, nequip, sevennet],
    "ragged": [transformers],
}
_NOTHING = (
    "it holds no Hugging Face model, pruned layer or e3nn tensor product to speed up. To skip padding, pass it a batch "
    "from gapless.pack"
)


def accelerate(
    model: Model,
    *,
    parts: str | Iterable[str] | None = None,
    example: Any = None,
    report: AccelerateReport | None = None,
) -> Model:
    """Makes a model skip its padding, its pruned weights and its zero coefficients. Works in place, and returns it.

    Calls, outputs and `state_dict` stay as they were, except that outputs are zero at padded positions. Pruned layers
    get new parameters, so create the optimiser afterwards. A second call changes nothing, and `restore` undoes it.

    Args:
        model: any module. A Hugging Face model in it is first tried on a tiny batch, and keeps its padding if the
            answer depends on that.
        parts: some of "ragged", "sparse", "equivariant" and the names of registered adapters. By default all.
        example: a tuple of arguments, a mapping of keyword arguments, or one argument. The model is called with it
            before and after, in evaluation mode. If the outputs differ, the parts are restored and this raises.
        report: is filled with what was changed and what was skipped, in place of the warnings.
    """
    adapters, log = _chosen("accelerate", model, parts), Log(model)
    before = None if example is None else Example(model, example)
    for log.part, adapter in adapters:
        adapter.adapt(model, log)
    if not log.report.changed and not log.warnings:
        log.part = "all" if parts is None else ", ".join(dict(adapters))
        log.skipped(model, _NOTHING if parts is None else "it has nothing for these parts", type(model).__name__)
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
    """Undoes `accelerate`, or some of its `parts`, in place. The model keeps its present weights.

    Layers that it made sparse get new dense parameters, so create the optimiser afterwards.
    """
    for _, adapter in reversed(_chosen("restore", model, parts)):
        adapter.restore(model)
    return model


def _chosen(caller: str, model: object, parts: str | Iterable[str] | None) -> list[tuple[str, Any]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} needs a torch.nn.Module, not a {type(model).__name__}.")
    known = [*custom.ADAPTERS, *((part, adapter) for part, adapters in _ADAPTERS.items() for adapter in adapters)]
    names = list(dict(known)) if parts is None else [parts] if isinstance(parts, str) else list(parts)
    for name in names:
        if name not in dict(known):
            raise ValueError(f"there is no part {name!r}. Choose from {', '.join(map(repr, sorted(dict(known))))}.")
    return [(part, adapter) for part, adapter in known if part in names]
