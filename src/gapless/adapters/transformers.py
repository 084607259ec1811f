"""Hugging Face models: runs the stock call on tensors whose padding is unknown, or failing that, as it is.

Nothing here knows an architecture.
"""

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ..kernels.devices import is_capturing, warn_once
from ..padded import Modes, PaddedTensor, Side, each_row
from ..padded.outputs import padding_is_discarded
from ..padded.rules import bands
from ..ragged import RaggedTensor
from ..torch_private import is_transformed
from .caches import continuing, is_cache, is_empty
from .model_state import ModelState
from .padded_call import Declined, PaddedCall
from .patching import patch, remove_forward, set_forward, unpatch
from .report import Log, Tally
from .sides import Arguments, source_side, target_side

_PADDING_IS_READ = 'the padding of its outputs is read. gapless.accelerate(model, padding="zeros") would be faster'
_LEAST_PADDING = 0.03  # with less, following the padding costs inference more than skipping it saves
_is_nested = ContextVar("is_nested", default=False)  # in the packed call of a model that holds this one


def adapt(model: nn.Module, log: Log) -> None:
    for part in find(model):
        if takes_padding(part):
            forward = _packed_forward(part)
            forward.is_on, forward.zeros = True, log.padding == "zeros"
            log.changed(part, "a padded call runs on the real tokens alone")
            log.counts(forward.tally)
        else:
            reason = "it takes no input_ids with an attention_mask. Pass it a batch from gapless.pack"
            log.skipped(part, reason, None if log.report.changed else type(part).__name__)


def restore(model: nn.Module) -> None:
    for part in find(model):
        unpatch(part, run_experts)
        for layer in _wrappers(part.forward):
            if isinstance(layer, PackedForward):
                layer.leave()


def find(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost Hugging Face models in `model`."""
    library = sys.modules.get("transformers")
    if library and isinstance(model, library.PreTrainedModel):
        yield model
    elif library:
        for child in model.children():
            yield from find(child)


def takes_padding(model: nn.Module) -> bool:
    return {"input_ids", "attention_mask"} <= inspect.signature(model.forward).parameters.keys()


def _packed_forward(model: nn.Module) -> "PackedForward":
    for module in model.modules():  # `use_experts_implementation` sets these attributes
        if {"has_gate", "is_concatenated"} <= vars(module).keys() and "forward" not in vars(module):
            patch(module, run_experts)
    for layer in _wrappers(model.forward):
        if isinstance(layer, PackedForward):
            return layer
    forward = PackedForward(model)
    set_forward(model, forward)
    return forward


def run_experts(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A mixture's experts take a row for each token: its features, the experts that it chose, and their weights."""
    forward, given = type(module).forward, [*args, *kwargs.values()]
    padded = [x for x in given if type(x) is PaddedTensor]
    if not padded or not all(isinstance(x, torch.Tensor) and x.dim() == 2 for x in given):
        return forward(module, *args, **kwargs)

    def on_rows(*rows: torch.Tensor) -> torch.Tensor:
        return forward(module, *rows[: len(args)], **dict(zip(kwargs, rows[len(args) :], strict=True)))

    return padded[0].__torch_function__(each_row, (PaddedTensor,), (on_rows, *given))


class PackedForward:
    """Stands in for a model's `forward`. A hook would not do: PEFT and others call `forward` directly."""

    def __init__(self, model: Any) -> None:
        self._model, self._patched = model, vars(model).get("forward")
        self.is_on, self.zeros, self.tally = True, False, Tally()
        self._stock_kinds: dict[Hashable, str] = {}  # the kinds of call that are not tried again, and why
        self._are_logits_read = False  # after a call with labels, so that fusing the loss would compute them twice
        self._obeys_mask: bool | None = None  # when it continues a cache

    def __setstate__(self, state: dict[str, Any]) -> None:
        """gapless 0.1 saved fewer attributes, and some that are gone."""
        defaults: Arguments = {"_model": None, "_patched": None, "is_on": True, "zeros": False, "_stock_kinds": {}}
        defaults |= {"tally": Tally(), "_obeys_mask": None, "_are_logits_read": False}
        vars(self).update({name: state.get(name, x) for name, x in defaults.items()})

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The stock forward, which is also where `inspect.signature` looks."""
        return self._patched or type(self._model).forward.__get__(self._model)

    def for_replica(self, replica: nn.Module) -> "PackedForward":
        twin = copy.copy(self)
        twin._model = replica
        return twin

    def leave(self) -> None:
        """Where something else has wrapped it since, it can only pass calls on."""
        self.is_on = False
        if vars(self._model).get("forward") is self:
            remove_forward(self._model)
            if self._patched:
                self._model.forward = self._patched

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on or torch.compiler.is_compiling() or _is_nested.get():
            return self.__wrapped__(*args, **kwargs)
        names = list(inspect.signature(self.__wrapped__).parameters)[: len(args)] if args else []
        arguments = dict(zip(names, args, strict=False)) | kwargs
        reason = "its arguments don't fit" if len(arguments) != len(args) + len(kwargs) else self._unfit(arguments)
        if reason is not None:
            self.tally.stock[reason] += 1
            with self._continuing(arguments):
                return self.__wrapped__(*args, **kwargs)
        source = source_side(self._model, arguments)
        target = target_side(arguments) if self._model.config.is_encoder_decoder else None
        share = _share_of_padding(source, target)
        vocabulary = self._vocabulary(arguments)
        is_little = share < _LEAST_PADDING and not self._model.training and not self._wants_zeros()
        follows_all = vocabulary is not None or self._has_narrow_window(source)
        if not follows_all and (not share or is_little):
            self.tally.stock[f"under {_LEAST_PADDING:.0%} of it is padding" if share else "nothing is padded"] += 1
            return self.__wrapped__(*args, **kwargs)
        kind = self._kind(arguments, source)
        reason = self._stock_kinds.get(kind) or (_unsuitable(source, target) if share else None)
        if reason is None and (state := ModelState(self._model, arguments)).has_user_hooks():
            reason = "a module inside the model has a hook, which may read the padding"
        if reason is not None:
            output = self.__wrapped__(*args, **kwargs)
        else:
            try:
                call = PaddedCall(self._run_nested, state, arguments, source, target, vocabulary, follows_all)
                return self._run_packed(call, arguments, kind)
            except Declined as declined:
                reason = str(declined)
            output = self.__wrapped__(*args, **kwargs)
            self._stock_kinds[kind] = reason  # only now, since bad input says nothing of its kind
        self.tally.stock[reason] += 1
        if share:
            warn_once(f"gapless runs this call padded: {reason}.")
        return output

    def _has_narrow_window(self, source: Side) -> bool:
        """Then most pairs of tokens are zeros to skip, even with no padding."""
        try:
            window = self._model.config.sliding_window
        except Exception:  # the config has none, or one for each layer
            return False
        return type(window) is int and window > 0 and source.real.shape[1] >= max(4 * window, bands.LEAST_LENGTH)

    def _vocabulary(self, arguments: Arguments) -> torch.Tensor | None:
        """The output layer's weight, in a training step whose loss may be all that needs the logits."""
        if arguments.get("labels") is None or not torch.is_grad_enabled() or self._are_logits_read:
            return None
        layer = self._model.get_output_embeddings()
        return layer.weight if type(layer) is nn.Linear and type(layer.weight) is nn.Parameter else None

    def _unfit(self, arguments: Arguments) -> str | None:
        """Why this is no padded call of the usual kind, if it isn't. There is nothing to warn of then."""
        mask, given = arguments.get("attention_mask"), arguments.get("input_ids")
        if given is None:
            given = arguments.get("inputs_embeds")
        if any(isinstance(x, RaggedTensor | PaddedTensor) for x in arguments.values()):
            return "its inputs are packed already"
        if mask is None:
            return "it has no attention_mask"
        if type(mask) is not torch.Tensor or mask.is_meta or is_transformed() or torch.jit.is_tracing():
            return "it is traced or transformed, or its mask is no tensor"
        if is_capturing(mask.device):
            return "it is captured in a CUDA graph, whose replays may have other masks"
        if any(is_cache(x) and not is_empty(x) for x in arguments.values()):
            return "it continues a cache, or fills a static one"
        if not isinstance(given, torch.Tensor) or mask.dim() != 2 or given.shape[:2] != mask.shape or not mask.numel():
            return "its mask is not (batch, length)"
        if arguments.get("output_attentions") or self._model.config.output_attentions:
            return "it asks for the attention weights"
        return None

    def _continuing(self, arguments: Arguments) -> contextlib.AbstractContextManager[None]:
        mask, name = arguments.get("attention_mask"), next((n for n, x in arguments.items() if is_cache(x)), None)
        if name is None or type(mask) is not torch.Tensor or mask.dim() != 2 or is_capturing(mask.device):
            return contextlib.nullcontext()

        def logits(cache: Any) -> torch.Tensor:
            with ModelState(self._model).again(), Modes.now(mask.device).again(), torch.no_grad():
                return self.__wrapped__(**arguments | {name: cache})[0]

        def obeys_mask(filled: Callable[[float], Any]) -> bool:
            """It is tried once, since some models shift the mask."""
            if self._obeys_mask is None:
                self._obeys_mask = torch.allclose(logits(filled(0)), logits(filled(1)), 1e-4, 1e-6)
            return self._obeys_mask

        return continuing(arguments[name], mask, obeys_mask)

    def _kind(self, arguments: Arguments, source: Side) -> Hashable:
        names = frozenset(name for name, x in arguments.items() if x is not None and not (type(x) is bool and not x))
        is_left_padded = not source.real[:, 0].all()
        return self._model.training, torch.is_grad_enabled(), names, is_left_padded, self._wants_zeros()

    def _wants_zeros(self) -> bool:
        return self.zeros or padding_is_discarded.get()

    def _run_nested(self, **arguments: Any) -> Any:
        before = _is_nested.set(True)
        try:
            return self.__wrapped__(**arguments)
        finally:
            _is_nested.reset(before)

    def _run_packed(self, call: PaddedCall, arguments: Arguments, kind: Hashable) -> Any:
        output = call.run(arguments, self._wants_zeros())
        if not call.sides:
            self.tally.stock["it embeds no ids that match its mask"] += 1
            return output
        saved = sum(int((~side.kept).sum()) for side in call.sides)
        self.tally.packed += 1
        self.tally.tokens += sum(side.kept.size for side in call.sides)
        self.tally.tokens_saved += saved
        call.on_logits_read = functools.partial(setattr, self, "_are_logits_read", True)
        call.on_read = functools.partial(self._note_read, kind, [saved])
        return output

    def _note_read(self, kind: Hashable, saved: list[int]) -> None:
        self._stock_kinds[kind] = _PADDING_IS_READ
        self.tally.tokens_saved -= saved.pop() if saved else 0


def _share_of_padding(source: Side, target: Side | None) -> float:
    masks = [source.real] if target is None else [source.real, target.real]
    return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.size for mask in masks)


def _unsuitable(source: Side, target: Side | None) -> str | None:
    sides = [source] if target is None else [source, target]
    if all(side.kept.all() or (side.kept is not side.real and side.kept[:, :-1].all()) for side in sides):
        return "its labels count predictions made at padding. Set those to -100"
    return None if all(side.kept.any() for side in sides) else "it has no real token"


def _wrappers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)
