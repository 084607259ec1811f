"""Adapters that other packages register."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from .report import Log

_DONE = "_gapless_adapted"  # on a module: what each adapter said of it


class _Adapter(NamedTuple):
    name: str
    kind: type[nn.Module]
    change: Callable[[Any], str | None]
    undo: Callable[[Any], object]

    def adapt(self, model: nn.Module, log: Log) -> None:
        for module in [module for module in model.modules() if isinstance(module, self.kind)]:
            done = vars(module).get(_DONE, {})
            try:
                what = done.get(self.name) or self.change(module) or "adapted"
            except NotImplementedError as reason:
                log.skipped(module, str(reason).rstrip("."), type(module).__name__)
            else:
                vars(module)[_DONE] = done | {self.name: what}
                log.changed(module, what)

    def restore(self, model: nn.Module) -> None:
        for module in [module for module in model.modules() if self.name in vars(module).get(_DONE, ())]:
            self.undo(module)
            del vars(module)[_DONE][self.name]
            if not vars(module)[_DONE]:
                del vars(module)[_DONE]


ADAPTERS: list[tuple[str, _Adapter]] = []


def register_adapter(
    name: str, kind: type[nn.Module], adapt: Callable[[Any], str | None], restore: Callable[[Any], object]
) -> None:
    """Has `accelerate` call `adapt(module)` once on each module of class `kind`, before its own parts.

    Args:
        name: the part's name, for `parts` and for the report. Registering it again replaces it.
        kind: a subclass of `nn.Module`.
        adapt: changes the module in place, and may return a phrase for the report. To leave the module alone, it
            raises `NotImplementedError` with the reason.
        restore: undoes that.
    """
    if not (isinstance(kind, type) and issubclass(kind, nn.Module) and callable(adapt) and callable(restore)):
        raise TypeError("register_adapter takes a name, a subclass of torch.nn.Module and two functions.")
    if not isinstance(name, str) or name in ("", "ragged", "sparse", "equivariant"):
        raise ValueError(f"an adapter needs a name of its own, not {name!r}.")
    ADAPTERS[:] = [*(entry for entry in ADAPTERS if entry[0] != name), (name, _Adapter(name, kind, adapt, restore))]
