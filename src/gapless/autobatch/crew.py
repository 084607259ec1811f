"""Runs the items on threads that take turns, so that an item which needs a value can wait while the others go on.

Only one thread runs at a time. Threads, unlike coroutines, each have their own grad mode, autocast and mode stack.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import queue
import threading
from collections.abc import Sequence
from typing import Any

import torch

from ..ragged.watch import SizeMode, watch
from ..torch_private import has_mode
from .calls import current_state, in_state
from .graph import Node, current
from .items import Cancelled, Items, contents
from .purity import keeps_state
from .recorder import Recorder
from .streams import other_streams, torch_streams
from .tape import Tape

_MOST_WAITING = 512  # threads


class Worker:
    """A thread that runs one item after another. `random_states` are those of its own, for each stream."""

    def __init__(self, crew: Crew) -> None:
        self.item, self.needs_turn, self._crew = -1, False, crew
        self.random_states: list[Any] = [None] * len(crew.streams)
        self.signal: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=contextvars.copy_context().run, args=(self._work,), daemon=True)
        self._arguments: Any = None
        self.needed: Sequence[Node] | None = None  # what it waits for; None for all that is recorded

    def wait(self, needed: Sequence[Node] | None = None) -> None:
        """Until these nodes have run, or else all that are recorded."""
        crew, items, self.needed = self._crew, self._crew.items, needed
        before = contents(self._arguments) if items.runs_code and not items.is_exhausted else None
        if not crew.has_dropped(self.item):
            crew.signal.put(self)
            self.signal.get()
        if crew.has_dropped(self.item):
            raise Cancelled
        if before is not None and contents(self._arguments) != before:
            error = RuntimeError(
                f"item {self.item} was overwritten while it waited: the iterable reuses a list or an array. "
                "Yield a copy, or leave out interleave=True."
            )
            crew.tape.fail_in_python(self.item, error)
            raise Cancelled

    def wait_for_turn(self) -> None:
        """Also until all earlier items have finished. No later one starts meanwhile."""
        self.needs_turn = True
        self.wait()
        self.needs_turn = False

    def before_shared_change(self) -> None:
        self._crew.is_serial = True

    def is_overlapped(self) -> bool:
        return bool(self._crew.waiting)

    def last_started(self) -> int:
        return self._crew.items.started - 1

    def may_draw_later(self) -> bool:
        return all(stream.is_untouched() for stream in self._crew.torch_streams)

    def _work(self) -> None:
        crew = self._crew
        try:
            try:
                with torch.inference_mode(crew.is_inference), in_state(crew.state), contextlib.ExitStack() as modes:
                    if crew.device.type != "cpu":
                        modes.enter_context(crew.device)
                    if crew.holds_ragged_sizes:  # so `fn` may use them, which needs their mode on this thread too
                        self._watch = watch()
                    current.recorder = modes.enter_context(Recorder(crew.tape, self))
                    self._run_items()
            except Cancelled:
                pass
            except BaseException as error:
                crew.tape.fail_in_python(self.item, error)
            crew.signal.put(None)
        except Cancelled:  # it arrived late
            pass

    def _run_items(self) -> None:
        crew, items = self._crew, self._crew.items
        while crew.may_start():
            self.item, self._arguments = items.started, None
            self._arguments = items.read(current.recorder.eager)
            if self._arguments is not None:
                items.results[self.item] = items.fn(*self._arguments)
            if crew.tape.is_full():
                self.wait()
            crew.tape.between_items()


class Crew:
    """The recorded calls run on the calling thread, whenever all the items that have started wait."""

    def __init__(self, items: Items, tape: Tape) -> None:
        self.items, self.tape = items, tape
        self.state, self.is_inference = current_state(), torch.is_inference_mode_enabled()
        self.device, self.holds_ragged_sizes = torch.get_default_device(), has_mode(SizeMode)
        self.is_serial, self._is_cancelled = keeps_state(items.fn), False
        self.waiting: list[Worker] = []
        self.signal: queue.SimpleQueue[Worker | None] = queue.SimpleQueue()
        self.torch_streams = torch_streams()
        self.streams = self.torch_streams + other_streams()
        self._running: Worker | None = None

    def has_dropped(self, item: int) -> bool:
        """The items before one that failed go on, since one of them may fail too."""
        return self._is_cancelled or (self.tape.failure is not None and self.tape.failure.item <= item)

    def may_start(self) -> bool:
        items, waiting = self.items, self.waiting
        if items.is_exhausted or items.is_reading or self.has_dropped(items.started):
            return False
        if not waiting:
            return True
        if self.is_serial or len(waiting) >= _MOST_WAITING or self.tape.is_full():
            return False
        return not any(worker.needs_turn for worker in waiting)

    def run(self) -> None:
        try:
            while self.may_start() or self.waiting:
                if self.may_start():
                    self._hand_over(Worker(self))
                else:
                    self._run_round()
            self.tape.finish()
        except BaseException:
            self._cancel()
            raise
        finally:
            for stream in self.streams:
                stream.close()

    def _run_round(self) -> None:
        if self.tape.is_full() or any(worker.needed is None for worker in self.waiting):
            self.tape.flush()
        else:
            needed = [node for worker in self.waiting for node in worker.needed or ()]
            self.tape.flush_for({worker.item for worker in self.waiting}, needed)
        for stream in self.torch_streams:
            stream.look_again()
        self.tape.between_items()
        for worker in sorted(self.waiting, key=lambda worker: worker.item):
            if not worker.needs_turn or worker.item == min(other.item for other in self.waiting):
                if worker.needs_turn:
                    self.tape.flush()  # earlier items may have recorded more in this round
                    for stream in self.torch_streams:
                        stream.look_again()
                self.waiting.remove(worker)
                self._hand_over(worker)

    def _hand_over(self, worker: Worker) -> None:
        for stream, own in zip(self.streams, worker.random_states, strict=True):
            stream.begin_turn(own)
        self._running = worker
        if worker.thread.ident is None:
            worker.thread.start()
        else:
            worker.signal.put(None)
        if self._next_signal():
            self.waiting.append(worker)
        else:
            worker.thread.join()
        self._running = None
        worker.random_states = [stream.end_turn(worker.item) for stream in self.streams]

    def _next_signal(self) -> Worker | None:
        """It wakes now and then, to see a Ctrl-C that came just before the wait or landed on another thread."""
        while True:
            with contextlib.suppress(queue.Empty):
                return self.signal.get(timeout=0.1)

    def _cancel(self) -> None:
        """Ctrl-C reaches the calling thread, so a worker that is in the user's code must be interrupted in turn."""
        self._is_cancelled = True
        if self._running and self._running.thread.is_alive():
            ident = ctypes.c_ulong(self._running.thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Cancelled))
        for worker in [*filter(None, [self._running]), *self.waiting]:
            worker.signal.put(None)
            if worker.thread.ident is not None:
                worker.thread.join()
