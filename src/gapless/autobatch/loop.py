"""Runs the items one after the other, on the caller's thread."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ..kernels.devices import SlowPathWarning
from ..torch_private import function_modes, only_modes
from .calls import current_state, in_state
from .graph import Node, current
from .items import Cancelled, Items
from .recorder import Recorder
from .tape import Tape

_warned: weakref.WeakSet[Any] = weakref.WeakSet()  # the code of each function, or else its type


class Loop:
    """An item that needs a value computes it on the spot."""

    def __init__(self, items: Items, tape: Tape) -> None:
        self.item = -1
        self._items, self._tape = items, tape
        self._state, self._is_inference = current_state(), torch.is_inference_mode_enabled()
        self._modes = function_modes()
        self._calls_in_waits, self._has_flushed = 0, False  # of the current item
        self._calls_before, self._lone_items, self._lone_calls = tape.report.calls, 0, 0

    def run(self) -> None:
        items, tape, recorder = self._items, self._tape, Recorder(self._tape, self)
        try:
            current.recorder = recorder
            with recorder:
                while not tape.failure and not items.is_exhausted:
                    self._run_item(recorder)
        finally:
            current.recorder = None
        tape.finish()
        calls = tape.report.calls - self._calls_before
        if not tape.failure and self._lone_items > 1 and 2 * self._lone_calls >= calls:
            self._warn()

    def _run_item(self, recorder: Recorder) -> None:
        items, tape = self._items, self._tape
        self.item, self._calls_in_waits, self._has_flushed = items.started, 0, False
        first = tape.count
        try:
            arguments = items.read(recorder.eager)
            if arguments is not None:
                items.results[self.item] = items.fn(*arguments)
        except Cancelled:
            return
        except Exception as error:
            tape.fail_in_python(self.item, error)
            return
        if self._has_flushed or (self._calls_in_waits and self._calls_in_waits >= tape.pending_since(first)):
            # Its last calls would only join the next item's first ones, and tie the two autograd graphs together.
            self._run(None)
            self._lone_items += self._calls_in_waits > 0
            self._lone_calls += self._calls_in_waits
        elif tape.is_full():
            self._run(None)
        tape.between_items()

    def wait(self, needed: Sequence[Node] | None = None) -> None:
        self._run(needed)
        self._tape.collector.collect_if_due()
        if self._tape.failure:
            raise Cancelled

    def _run(self, needed: Sequence[Node] | None) -> None:
        """In the modes of `map`'s caller, whatever `fn` has entered since."""
        tape, recorder = self._tape, current.recorder
        before = tape.report.calls
        try:
            current.recorder = None
            with only_modes(self._modes), torch.inference_mode(self._is_inference), in_state(self._state):
                if needed is None or not tape.run_only(needed):
                    tape.flush()
                    self._has_flushed = True
        finally:
            current.recorder = recorder
        self._calls_in_waits += tape.report.calls - before

    def before_shared_change(self) -> None:
        """The earlier items have finished, and no later one has started."""

    def wait_for_turn(self) -> None:
        self.wait()

    def is_overlapped(self) -> bool:
        return False

    def last_started(self) -> int:
        return self.item

    def may_draw_later(self) -> bool:
        return False

    def _warn(self) -> None:
        fn = self._items.fn
        source = getattr(fn, "__code__", type(fn))
        if source not in _warned:
            _warned.add(source)
            warnings.warn(
                f"gapless.map ran {self._lone_items} items one by one, since each needed a value (.item(), `if`, a "
                "change in place) before the next had started. If the items share no state, pass interleave=True to "
                "keep them batched.",
                SlowPathWarning,
                stacklevel=4,
            )
