"""One padded call of a Hugging Face model, run on its real tokens. If its padding is read, it is run again as stock."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..padded import Attempt, Modes, PaddedTensor, Side
from ..padded.aliases import value_of
from ..padded.outputs import final_value, is_identical, lacks_only_padding, with_zeros
from ..padded.recipe import Recipe
from ..padded.rules.logits import Logits
from ..padded.tensor import replace, wrap
from ..padded.values import Deferred, Value, settled
from ..ragged.trees import mapped
from .caches import KEYS_AND_VALUES, is_cache
from .idle_weights import IdleWeights
from .model_state import ModelState
from .outputs import Path, replace_tensors, tensors_by_path
from .sides import Arguments, SideFinder

_STALE = (
    "the padding of an accelerated model's output is computed when it is first read, but the weights have changed "
    'since the call. Read it before the optimiser\'s step, or use gapless.accelerate(model, padding="zeros").'
)


class Route(NamedTuple):
    """Models that gapless 0.1 pickled name this class. `PackedForward` drops what they hold of it."""

    positions: bool
    first: bool


class Declined(Exception):
    """Why a call must run as stock."""


class PaddedCall:
    """It keeps a copy of the arguments, and all else that the stock call would depend on except the weights."""

    def __init__(
        self,
        forward: Callable[..., Any],
        state: ModelState,
        arguments: Arguments,
        source: Side,
        target: Side | None,
        vocabulary: torch.Tensor | None,
        follows_all: bool,
    ) -> None:
        """The product with the weight `vocabulary` is fused with the loss, and the logits wait until they are read.

        With `follows_all`, the tokens go through the rules even if none is padding.
        """
        self._vocabulary, self._follows_all = vocabulary, follows_all
        self._forward, self._state, self._source, self._target = forward, state, source, target
        self._arguments, self._device = _copied(arguments), arguments["attention_mask"].device
        self._modes, self._threads = Modes.now(self._device), torch.get_num_threads()
        self._random = _random_state(self._device)
        self._stock: dict[Path, torch.Tensor] | None = None
        # Of the outputs whose padding may still be read. They refer to this call, so it must not keep them alive.
        self._recipes: weakref.WeakValueDictionary[Path, Any] = weakref.WeakValueDictionary()
        self._values: weakref.WeakValueDictionary[Path, Any] = weakref.WeakValueDictionary()
        self._weights: list[tuple[int, int, int]] | None = None
        self._idle: IdleWeights | None = None
        self.sides: list[Side] = []  # those that were packed
        self.on_read: Callable[[], None] = lambda: None
        self.on_logits_read: Callable[[], None] = lambda: None

    def run(self, arguments: Arguments, zeros: bool) -> Any:
        """Raises `Declined`, and leaves no trace, if the real outputs depend on the padding."""
        try:
            output, attempt = self._run_packed(arguments, self._state)
            self.sides = attempt.tokens.sides
            self._settle_attributes()
            _require_returned_caches(arguments, output)
            return self._finished(output, attempt, zeros)
        except Exception as error:
            self._undo(arguments)
            if isinstance(error, Declined):
                raise
            raise Declined(f"on packed tokens it raised {type(error).__name__}: {error!s:.200}".rstrip(".")) from None

    def _run_packed(self, arguments: Arguments, state: ModelState) -> tuple[Any, Attempt]:
        attempt = Attempt(SideFinder(arguments, self._source, self._target), state.keep)
        attempt.tokens.vocabulary, attempt.follows_all = self._vocabulary, self._follows_all
        if self._target is not None and self._target.kept.all():
            attempt.tokens.unpadded.append(self._target)
        packed = dict(arguments)
        for name, side in (("inputs_embeds", self._source), ("decoder_inputs_embeds", self._target)):
            x = arguments.get(name)
            if side is not None and isinstance(x, torch.Tensor) and x.shape[:-1] == side.real.shape:
                packed[name] = attempt.pack(x, side)
        try:
            output = attempt.run(lambda: self._forward(**packed))
        finally:
            if attempt.tokens.stopped:
                raise Declined(attempt.tokens.stopped)
        return output, attempt

    def _undo(self, arguments: Arguments) -> None:
        self._state.put_back()
        _set_random_state(self._device, self._random)
        for name, cache in arguments.items():
            if is_cache(cache):
                cache.__dict__ = vars(self._arguments[name])

    def _settle_attributes(self) -> None:
        for x in self._state.padded_attributes():
            if not (value := final_value(x)).is_known:
                raise Declined("a module keeps a tensor that has padding")
            replace(x, value.data.clone())

    def _finished(self, output: object, attempt: Attempt, zeros: bool) -> Any:
        """With plain tensors where all is known."""
        cached = {id(x) for part in _parts(output) if is_cache(part) for x in tensors_by_path(part).values()}
        done: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # one tensor may be two outputs

        def finish(path: Path, x: PaddedTensor) -> torch.Tensor:
            logits = value_of(x)
            if isinstance(logits, Logits) and self._can_wait(logits):
                return self._unread(path, logits, attempt, zeros)
            value = final_value(x)
            if value.is_known:
                return value.data.contiguous()
            is_state = id(x) in cached and path[-1] not in KEYS_AND_VALUES  # right padding flows into a scan's state
            if not is_state and not lacks_only_padding(value, self.sides):
                if not _is_optional(path) and id(x) not in cached:
                    raise Declined(f"its output {'.'.join(map(str, path))} depends on the padding")
            elif zeros and not is_state:
                return with_zeros(value, self.sides)
            recipe = self._recipe(path, value.with_data(value.data.detach()), attempt)
            return wrap(value.with_data(value.data), recipe)

        def change(path: Path, x: torch.Tensor) -> torch.Tensor:
            if type(x) is not PaddedTensor or x._value.tokens is not attempt.tokens:
                return x
            if id(x) not in done:
                done[id(x)] = x, finish(path, x)
            return done[id(x)][1]

        return replace_tensors(output, change)

    def _recipe(self, path: Path, bits: Value, attempt: Attempt) -> Recipe:
        """For an output's padding. `bits` is its value with no graph."""
        if self._weights is None:
            self._weights = self._state.weight_marks()
            self._idle = IdleWeights(self._state.modules, attempt)
        self._recipes[path] = recipe = Recipe(functools.partial(self._padding, path, bits), (), self._modes)
        self._values[path] = bits
        return recipe

    def _can_wait(self, logits: Logits) -> bool:
        return logits.result is None and (logits.hidden.is_known or lacks_only_padding(logits.hidden, self.sides))

    def _unread(self, path: Path, logits: Logits, attempt: Attempt, zeros: bool) -> PaddedTensor:
        """Logits that only the loss has used. They have a copy of the weight, so they can be read at any time."""
        own = logits.with_own_operands()

        def compute() -> Any:
            self.on_logits_read()
            with self._modes.again():
                value = own.compute()
                bits.result = value.with_data(value.data.detach())
                return with_zeros(value, self.sides) if zeros and not value.is_known else value

        unread = Deferred(own.shape, own.data, own.is_tracked, compute)
        unread.operands, reference = own.operands, weakref.ref(unread)
        bits = Deferred(own.shape, own.data, False, functools.partial(_bits_of, reference))
        return wrap(unread, None if zeros or own.hidden.is_known else self._recipe(path, bits, attempt))

    def _padding(self, path: Path, value: Any) -> torch.Tensor:
        """The stock call's output at this path."""
        if self._stock is None:
            self.on_read()
            if self._weights_have_changed(path, value):
                raise RuntimeError(_STALE)
            self._stock = self._run_stock()
            for other, recipe in list(self._recipes.items()):  # a part of their gradients flows through that call
                if other != path:
                    recipe.follow()
        return self._stock[path]

    def _weights_have_changed(self, path: Path, value: Any) -> bool:
        """Fused optimisers and `.data` count no writes. But if the packed call repeats bit for bit, it shows them."""
        if self._weights != self._state.weight_marks():
            return True
        if self._idle is not None and self._idle.have_changed():
            return True
        first, values = self._repeat(), {path: value} | dict(self._values)
        changed = [at for at, old in values.items() if not is_identical(settled(old), first[at])]
        if not changed:
            return False
        second = self._repeat()
        return all(is_identical(first[at], second[at]) for at in changed)

    def _repeat(self) -> dict[Path, Any]:
        with self._state.again() as present, self._modes.again(), _on_threads(self._threads):
            _set_random_state(self._device, self._random)
            output, _ = self._run_packed(_copied(self._arguments), present)
            found = {path: final_value(x) for path, x in tensors_by_path(output).items() if type(x) is PaddedTensor}
        return {path: value.with_data(value.data.detach()) for path, value in found.items()}

    def _run_stock(self) -> dict[Path, torch.Tensor]:
        with self._state.again() as present, self._modes.again():
            _set_random_state(self._device, self._random)
            arguments = _copied(self._arguments)
            return tensors_by_path(Attempt(lambda ids: None, present.keep).run(lambda: self._forward(**arguments)))


def _bits_of(unread: Callable[[], Any]) -> Any:
    """The reference is weak, so that a recipe keeps no graph alive."""
    value = settled(unread())
    return value.with_data(value.data.detach())


@contextlib.contextmanager
def _on_threads(count: int) -> Iterator[None]:
    """The rounding of a product depends on their number."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _parts(output: object) -> list[Any]:
    return list(output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else [output])


def _require_returned_caches(arguments: Arguments, output: object) -> None:
    """Only what is in the output learns how to compute its padding."""
    for cache in filter(is_cache, arguments.values()):
        is_filled = PaddedTensor in map(type, tensors_by_path(cache).values())
        if is_filled and not any(part is cache for part in _parts(output)):
            raise Declined("it fills a cache that it does not return")


def _is_optional(path: Path) -> bool:
    """Whether it is one of several tensors under one name, such as a layer's hidden states, and so seldom read."""
    return len(path) > 1


def _copied(arguments: Arguments) -> Arguments:
    def copy_of(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.clone()
        return copy.deepcopy(x) if is_cache(x) else x

    return {name: mapped(copy_of, x) if type(x) in (tuple, list, dict) else copy_of(x) for name, x in arguments.items()}


def _random_state(device: torch.device) -> list[torch.Tensor]:
    if device.type == "cpu":
        return [torch.get_rng_state()]
    return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]


def _set_random_state(device: torch.device, state: list[torch.Tensor]) -> None:
    torch.set_rng_state(state[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1], device)
