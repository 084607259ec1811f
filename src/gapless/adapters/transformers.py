"""Hugging Face models: packs at the model's entry, drops the mask, and pads the outputs.

Nothing here knows an architecture. What a model needs is found by trying it on tiny padded batches against its
own stock answer. A call of a kind that was not tried, or whose answer depends on the padding, runs as stock.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from ..kernels.operator import SlowPathWarning, warn_once
from ..ragged import RaggedTensor
from .padded_call import (
    DECODER_PER_TOKEN,
    IGNORED,
    PER_TOKEN,
    Arguments,
    Route,
    Unplaceable,
    call_packed,
    replace_tensors,
)

_MASKS = ("attention_mask", "decoder_attention_mask")
_FLAGS = ("use_cache", "return_dict", "output_hidden_states", "num_items_in_batch")
_KNOWN = frozenset((*PER_TOKEN, *DECODER_PER_TOKEN, *_MASKS, *_FLAGS, "labels"))


class Unsupported(Exception):
    """Why a model can't be adapted."""


class Padding(NamedTuple):
    """The kinds of padded input that a model may answer differently."""

    left: bool
    foreign: bool  # the padding holds ids other than the model's own pad token


def find(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost Hugging Face models in `model`."""
    library = sys.modules.get("transformers")
    if library and isinstance(model, library.PreTrainedModel):
        yield model
    elif library:
        for child in model.children():
            yield from find(child)


def adapt(model: Any) -> None:
    if any(isinstance(layer, PackedForward) for layer in _wrappers(model.forward)):
        return
    if not {"input_ids", "attention_mask"} <= inspect.signature(model.forward).parameters.keys():
        raise Unsupported("it takes no input_ids with an attention_mask. Pass it a batch from gapless.pack")
    forward = PackedForward(model)
    with _quietly(model):
        forward.study()
    model.forward = forward


class PackedForward:
    """Stands in for a model's `forward`. A hook would not do: PEFT and others call `forward` directly."""

    def __init__(self, model: Any) -> None:
        self._model, self._patched = model, vars(model).get("forward")
        self._routes: dict[Padding, Route] = {}
        self._token_labels = False
        self._refused_labels = False

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The stock forward, which is also where `inspect.signature` looks."""
        return self._patched or type(self._model).forward.__get__(self._model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = zip(inspect.signature(self.__wrapped__).parameters, args, strict=False) if args else ()
        arguments = {name: value for name, value in (*named, *kwargs.items()) if value is not None}
        plan = None if torch.compiler.is_compiling() else self._plan(arguments)
        if plan is not None:
            try:
                return call_packed(self.__wrapped__, arguments, *plan)
            except Unplaceable as error:
                _decline(str(error))
        return self.__wrapped__(*args, **kwargs)

    def _plan(self, arguments: Arguments) -> tuple[Route, torch.Tensor | None, bool] | None:
        """How to pack this call, or None to run it as stock."""
        config, mask, labels = self._model.config, arguments.get("attention_mask"), arguments.get("labels")
        if any(isinstance(value, RaggedTensor) for value in arguments.values()):
            return None  # ragged already, and the outputs stay so
        if not isinstance(mask, torch.Tensor) or mask.dim() != 2 or not mask.numel():
            return None
        unknown = [name for name, value in arguments.items() if name not in _KNOWN and not _is_off(value)]
        if any(not isinstance(arguments[name], torch.Tensor) for name in unknown) or config.output_attentions:
            return None  # a cache, as in generation, or outputs that are padded by definition
        real, target = mask.bool(), _target_mask(arguments) if config.is_encoder_decoder else None
        if real.all() and (target is None or target.all()):
            return None
        if unknown:
            return _decline(f"what {unknown[0]} does may depend on the padding")
        given = [arguments[name] for name in PER_TOKEN if name in arguments]
        if not all(x.dim() > 1 and x.size(1) == real.size(1) and len(x) in (1, len(real)) for x in given):
            return None
        starts = real & ~nn.functional.pad(real, (1, -1))
        steps = arguments["position_ids"].diff() if "position_ids" in arguments else 1
        if (starts.sum(1) != 1).any() or ((steps != 1) & real[:, 1:] & real[:, :-1]).any():
            return _decline("an item is empty, or its mask or positions have gaps")
        ids, pad = arguments.get("input_ids"), getattr(config, "pad_token_id", None)
        padding = Padding(not real[:, 0].all(), ids is None or pad is None or bool((ids[~real] != pad).any()))
        if padding not in self._routes:
            return _decline("the model's answer depends on this kind of padding")
        token_labels = self._token_labels and labels is not None
        if labels is not None and self._refused_labels:
            return _decline("the model's loss depends on the padding")
        if token_labels and not config.is_encoder_decoder:
            # A language model predicts an item's first token from the position before, which is padding.
            unread = ~real | (starts & ~real[:, :1] & self._model.can_generate())
            if labels.shape != real.shape or (labels[unread.to(labels.device)] != IGNORED).any():
                return _decline(f"the loss counts predictions made at padding. Set those labels to {IGNORED}")
        if target is not None and torch.equal(
            target.sum(1).cpu(), (real.sum(1) + (self._routes[padding].first & ~real[:, 0])).cpu()
        ):
            target = None  # the outputs of the two sides could not be told apart
        return self._routes[padding], target, token_labels and (target is not None or not config.is_encoder_decoder)

    def study(self) -> None:
        """Finds a route for each kind of padding. Right padding must have one."""
        accepted = inspect.signature(self.__wrapped__).parameters
        routes = [Route(positions, first) for first in (False, True) for positions in (True, False)]
        for padding in (Padding(left, foreign) for left in (False, True) for foreign in (False, True)):
            options = (
                [r for r in routes if "position_ids" in accepted or not r.positions] if padding.left else [Route()]
            )
            for route in options:
                fault = self._try(_sample(self._model, padding), route)
                if fault is None:
                    self._routes[padding] = route
                    break
            if not self._routes:
                raise Unsupported(fault)
        # A head with an output for each token takes a label for each. Others are not probed: they guess
        # their kind of loss from the first labels that they see, and keep the guess.
        sample = _sample(self._model, Padding(False, False))
        frame = sample["decoder_attention_mask" if self._model.config.is_encoder_decoder else "attention_mask"]
        outputs = self.__wrapped__(**sample, return_dict=True)
        if "labels" in accepted and any(
            "logits" in name and x.shape[:-1] == frame.shape for name, x in outputs.items()
        ):
            self._token_labels = True
            sample["labels"] = torch.zeros_like(frame).masked_fill(frame == 0, IGNORED)
            self._refused_labels = self._try(sample, Route()) is not None

    def _try(self, sample: Arguments, route: Route) -> str | None:
        """What goes wrong when the sample takes this route, if anything."""
        target = sample["decoder_attention_mask"].bool() if "decoder_attention_mask" in sample else None
        try:
            expected = _tensors(self.__wrapped__(**sample))
            found = _tensors(call_packed(self.__wrapped__, sample, route, target, "labels" in sample))
        except Exception as error:
            return f"a trial on a ragged batch raised {type(error).__name__}: {str(error).rstrip('.')}"
        masks = [sample[name].bool() for name in _MASKS if name in sample]
        if len(found) == len(expected) and all(map(_agree, found, expected, [masks] * len(found))):
            return None
        return "its answer on a padded batch depends on the padding"


def _wrappers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _is_off(value: Any) -> bool:
    return isinstance(value, int) and not value


def _decline(reason: str) -> None:
    warn_once(f"gapless runs this call padded: {reason}.")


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


# The widths are unlike any other dim of a model, so that a dim with such a size is the padded one.
_LENGTHS, _TARGET_LENGTHS = (11, 3, 6), (2, 13, 5)


def _sample(model: Any, padding: Padding) -> Arguments:
    generator, pad = torch.Generator().manual_seed(0), getattr(model.config, "pad_token_id", None)
    try:
        words, device = model.get_input_embeddings().num_embeddings, model.device
    except (AttributeError, NotImplementedError):
        raise Unsupported("it has no table of input embeddings to draw a trial batch from") from None

    def side(lengths: tuple[int, ...], left: bool) -> tuple[torch.Tensor, torch.Tensor]:
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        mask, ids = mask.flip(1) if left else mask, torch.randint(words, mask.shape, generator=generator)
        if pad is not None:
            ids = ids.masked_fill(ids == pad, (pad + 1) % words).masked_fill((mask == 0) & (not padding.foreign), pad)
        return ids.to(device), mask.to(device)

    sample = dict(zip(("input_ids", "attention_mask"), side(_LENGTHS, padding.left), strict=True))
    if model.config.is_encoder_decoder:
        sample.update(zip(("decoder_input_ids", "decoder_attention_mask"), side(_TARGET_LENGTHS, False), strict=True))
    return sample


def _tensors(output: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    replace_tensors(output, lambda x: found.append(x) or x)  # type: ignore[func-returns-value]
    return found


def _agree(found: torch.Tensor, expected: torch.Tensor, masks: list[torch.Tensor]) -> bool:
    """Equal at the real positions, to the rounding of the dtype."""
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    if not found.is_floating_point() or not found.numel():
        return torch.equal(found, expected)
    for mask in masks:
        for dim in range(1, found.dim()):
            if (len(found), found.size(dim)) == mask.shape and not found.movedim(dim, 1)[~mask].any():
                found, expected = found.movedim(dim, 1)[mask], expected.movedim(dim, 1)[mask]
                break
    return bool((found - expected).double().norm() <= torch.finfo(found.dtype).eps ** 0.5 * expected.double().norm())


@contextmanager
def _quietly(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, leaving no trace in the model's modes or the random generator."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", SlowPathWarning)
            yield
    finally:
        for module, training in modes.items():
            module.training = training
