"""Hugging Face models: packs at the model's entry, drops the mask, and pads the outputs.

Nothing here knows an architecture. What a model needs is found by trying it on tiny padded batches against its
own stock answer. A call of a kind that was not tried, or whose answer depends on the padding, runs as stock.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..kernels.devices import warn_once
from ..ragged import RaggedTensor
from .padded_call import DECODER_PER_TOKEN, IGNORED, MASKS, PER_TOKEN, Arguments, Declined, Route, call_packed
from .report import Log
from .trial import Padding, Unsupported, fault, quietly, sample_for

_FLAGS = ("use_cache", "return_dict", "output_hidden_states", "num_items_in_batch")
_KNOWN = frozenset((*PER_TOKEN, *DECODER_PER_TOKEN, *MASKS, *_FLAGS, "labels"))


def adapt(model: nn.Module, log: Log) -> None:
    for part in find(model):
        try:
            _pack(part)
        except Unsupported as reason:
            name = type(part).__name__
            padding = f"the padding of {name}" if takes_padding(part) else None
            log.skipped(part, str(reason), padding if log.report.changed else name)
        else:
            log.changed(part, "a padded call runs on the real tokens alone")


def restore(model: nn.Module) -> None:
    for part in find(model):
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


def _pack(model: Any) -> None:
    for layer in _wrappers(model.forward):
        if isinstance(layer, PackedForward):
            layer.is_on = True
            return
    if not takes_padding(model):
        raise Unsupported("it takes no input_ids with an attention_mask. Pass it a batch from gapless.pack")
    forward = PackedForward(model)
    with quietly(model):
        forward.study()
    model.forward = forward


class PackedForward:
    """Stands in for a model's `forward`. A hook would not do: PEFT and others call `forward` directly."""

    is_on = True

    def __init__(self, model: Any) -> None:
        self._model, self._patched = model, vars(model).get("forward")
        self._routes: dict[Padding, Route] = {}
        self._token_labels = False  # whether it takes a label for each token
        self._loss_fault: str | None = None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The stock forward, which is also where `inspect.signature` looks."""
        return self._patched or type(self._model).forward.__get__(self._model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = zip(inspect.signature(self.__wrapped__).parameters, args, strict=False) if args else ()
        arguments = {name: value for name, value in (*named, *kwargs.items()) if value is not None}
        if self.is_on and not torch.compiler.is_compiling() and self._has_padding(arguments):
            try:
                return call_packed(self.__wrapped__, arguments, *self._plan(arguments))
            except Declined as reason:
                warn_once(f"gapless runs this call padded: {reason}.")
        return self.__wrapped__(*args, **kwargs)

    def leave(self) -> None:
        """Where something else has wrapped it since, it can only pass calls on."""
        self.is_on = False
        if vars(self._model).get("forward") is self:
            del self._model.forward
            if self._patched:
                self._model.forward = self._patched

    def study(self) -> None:
        """Finds a route for each kind of padding. Right padding must have one."""
        model, accepted = self._model, inspect.signature(self.__wrapped__).parameters
        numbered = (True, False) if "position_ids" in accepted else (False,)
        left_routes = [Route(positions, first) for first in (False, True) for positions in numbered]
        for padding in (Padding(left, foreign) for left in (False, True) for foreign in (False, True)):
            for route in left_routes if padding.left else [Route()]:
                found = fault(self.__wrapped__, sample_for(model, padding), route)
                if found is None:
                    self._routes[padding] = route
                    break
            if not self._routes:
                raise Unsupported(found)
        # A head with an output for each token takes a label for each. Others are not tried with labels:
        # they guess their kind of loss from the first that they see, and keep the guess.
        sample = sample_for(model, Padding(False, False))
        frame = sample[MASKS[model.config.is_encoder_decoder]]
        logits = [x for name, x in self.__wrapped__(**sample, return_dict=True).items() if "logits" in name]
        if "labels" in accepted and any(x.shape[:-1] == frame.shape for x in logits):
            sample["labels"] = torch.zeros_like(frame).masked_fill(frame == 0, IGNORED)
            self._token_labels, self._loss_fault = True, fault(self.__wrapped__, sample, Route())

    def _has_padding(self, arguments: Arguments) -> bool:
        """Whether this is a padded call of the usual kind. Others run as stock, with nothing to warn of."""
        config, mask = self._model.config, arguments.get("attention_mask")
        if not isinstance(mask, torch.Tensor) or any(isinstance(x, RaggedTensor) for x in arguments.values()):
            return False
        if config.output_attentions or not all(isinstance(arguments[n], torch.Tensor) for n in _unknown(arguments)):
            return False  # a cache, as in generation, or outputs that are padded by definition
        given = [arguments[name] for name in PER_TOKEN if name in arguments]
        if mask.dim() != 2 or not all(x.shape[:2] in (mask.shape, (1, mask.size(1))) for x in given):
            return False
        target = _target_mask(arguments) if config.is_encoder_decoder else None
        return not (mask.all() and (target is None or target.all()))

    def _plan(self, arguments: Arguments) -> tuple[Route, torch.Tensor | None, bool]:
        """The arguments for `call_packed`."""
        config, real = self._model.config, arguments["attention_mask"].bool()
        for name in _unknown(arguments):
            raise Declined(f"what {name} does may depend on the padding")
        starts = real & ~nn.functional.pad(real, (1, -1))
        steps = arguments["position_ids"].diff() if "position_ids" in arguments else 1
        if (starts.sum(1) != 1).any() or ((steps != 1) & real[:, 1:] & real[:, :-1]).any():
            raise Declined("an item is empty, or its mask or positions have gaps")
        ids, pad = arguments.get("input_ids"), getattr(config, "pad_token_id", None)
        foreign = ids is None or pad is None or bool(((ids != pad) & ~real).any())
        route = self._routes.get(Padding(not real[:, 0].all(), foreign))
        if route is None:
            raise Declined("the model's answer depends on this kind of padding")
        labels = arguments.get("labels") if self._token_labels else None
        if labels is not None and self._loss_fault:
            raise Declined(f"with labels, {self._loss_fault}")
        if config.is_encoder_decoder:
            target, lengths = _target_mask(arguments), real.sum(1) + (route.first & ~real[:, 0])
            if target is not None and torch.equal(target.sum(1).cpu(), lengths.cpu()):
                target = None  # the outputs of the two sides could not be told apart
            return route, target, labels is not None and target is not None
        # A language model predicts an item's first token from the position before, which may be padding.
        unread = ~real | (starts & ~real[:, :1] & self._model.can_generate())
        if labels is not None and (labels.shape != real.shape or (labels[unread.to(labels.device)] != IGNORED).any()):
            raise Declined(f"the loss counts predictions made at padding. Set those labels to {IGNORED}")
        return route, None, labels is not None


def _wrappers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _unknown(arguments: Arguments) -> list[str]:
    """The arguments whose effect was not tried, less flags that are off."""
    return [
        name
        for name, value in arguments.items()
        if name not in _KNOWN and not (type(value) in (bool, int) and not value)
    ]


def _target_mask(arguments: Arguments) -> torch.Tensor | None:
    """The decoder's real positions, if they are known and right-padded: by its mask, or up to its last label."""
    mask, labels = arguments.get("decoder_attention_mask"), arguments.get("labels")
    labelled = None if labels is None or labels.dim() != 2 else (labels != IGNORED).flip(1).cumsum(1).flip(1) > 0
    real = labelled if mask is None else mask.bool()
    shapes = {x.shape[:2] for name in (*DECODER_PER_TOKEN, "labels") if (x := arguments.get(name)) is not None}
    if (
        real is None
        or real.dim() != 2
        or shapes != {real.shape}
        or not real[:, 0].all()
        or (real.int().diff() > 0).any()
    ):
        return None
    return None if labelled is not None and (labelled & ~real).any() else real
