"""`generate` of Hugging Face models. Its own code handles the arguments, and ours replaces its decoding loops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..frozen.report import FreezeReport
from ..torch_private import never_compiled
from .model_state import is_trusted
from .report import Log, Tally
from .transformers import find

if TYPE_CHECKING:
    from ..generation.prepared import Prepared
    from .decoding import GenerateRun

_MOST_PREPARED = 3  # sets of attributes that are kept, as for a PEFT model with and without its adapter
_MOST_CHANGES = 16  # in a row, after which the attributes are taken never to settle
joint_call: ContextVar[GenerateRun | None] = ContextVar("joint_call", default=None)  # of `gapless.generate`


def adapt(model: nn.Module, log: Log) -> None:
    for hook in install(model, None):
        log.changed(hook.model, "generate runs with no padding")
        log.counts(hook.tally)


def install(model: nn.Module, report: FreezeReport | None) -> list[PackedGenerate]:
    """`report` is a frozen model's."""
    parts: list[Any] = [part for part in find(model) if hasattr(type(part), "_sample")]
    for part in parts:
        vars(part).setdefault("generate", PackedGenerate(part, report))
    return [part.generate for part in parts if isinstance(part.generate, PackedGenerate)]


def restore(model: nn.Module) -> None:
    for part in find(model):
        if isinstance(vars(part).get("generate"), PackedGenerate):
            del part.generate


class PackedGenerate:
    """Stands in for a model's `generate`. A saved model names this class."""

    def __init__(self, model: Any, report: FreezeReport | None = None) -> None:
        self.model, self.report, self.tally = model, report, Tally()
        self._prepared: list[Prepared] = []
        self._changes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedGenerate, (self.model, self.report and FreezeReport())

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The stock method, which is also where `inspect.signature` looks."""
        return type(self.model).generate.__get__(self.model)

    @never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from .decoding import GenerateRun  # it imports LLVM

        call = joint_call.get()
        if call is None or call.hook is not self:
            call = GenerateRun(self)
        kind: Any = type(self.model)
        view: Any = object.__new__(_view_class(kind))
        object.__setattr__(view, "__dict__", vars(self.model))
        object.__setattr__(view, "gapless_call", call)
        return kind.generate(view, *args, **kwargs)

    def prepared(self) -> Prepared | None:
        """For the model as it is now. None if that is another in every call."""
        from ..generation.prepared import Prepared

        for found in self._prepared:
            if found.fits():
                found.follow_weights()
                self._changes = 0
                return found
        self._changes += 1
        found = Prepared(self.model, is_trusted, self.report)
        kept = [old for old in self._prepared if not old.weights.have_moved()]  # or they would hold the old memory
        self._prepared = [found, *kept][:_MOST_PREPARED]
        return found if self._changes <= _MOST_CHANGES else None

    def count(self, reason: str | None, tokens: int = 0, computed: int = 0) -> None:
        """A run of the decoding loop, with the reason if it was stock's."""
        if reason is None:
            self.tally.packed += 1
            self.tally.tokens += tokens
            self.tally.tokens_saved += tokens - computed
        else:
            self.tally.stock[f"in generate, {reason}"] += 1
        if self.report is not None and reason is None:
            self.report.program_calls += 1
        elif self.report is not None and reason is not None:
            self.report.eager_calls[f"{type(self.model).__name__}.generate", reason] += 1


@functools.cache
def _view_class(kind: type) -> type:
    """An instance shares all of a model's attributes, and has our methods.

    `generate` looks its loops up on the class. Its `custom_generate` would not pass on a streamer or a tokenizer.
    """

    def sample(view: Any, ids: torch.Tensor, **arguments: Any) -> Any:
        return view.gapless_call.decode("_sample", ids, arguments)

    def beam_search(view: Any, ids: torch.Tensor, **arguments: Any) -> Any:
        return view.gapless_call.decode("_beam_search", ids, arguments)

    def get_encoder(view: Any, *args: Any, **kwargs: Any) -> Any:
        encoder = view.gapless_call.hook.model.get_encoder(*args, **kwargs)
        return _Encoder(encoder, view.gapless_call) if view.config.is_encoder_decoder else encoder

    methods = {"_sample": sample, "_beam_search": beam_search, "get_encoder": get_encoder}
    return type(kind.__name__, (kind,), methods | {"__slots__": ("gapless_call",), "__module__": kind.__module__})


class _Encoder:
    def __init__(self, module: nn.Module, call: GenerateRun) -> None:
        self._module, self._call = module, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = None if args else self._call.encode(self._module, kwargs)
        return self._module(*args, **kwargs) if output is None else output
