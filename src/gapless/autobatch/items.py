"""Runs the items on threads that take turns, so that an item which needs a value can wait while the others go on.

Only one thread runs at a time. Threads, unlike coroutines, each have their own grad mode, autocast and mode stack.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import queue
import threading
from collections.abc import Callable

_MOST_WAITING = 512  # threads


class Cancelled(BaseException):
    """Unwinds an item after another has failed."""


class Worker:
    """A thread that runs one item after another."""

    def __init__(self, crew: Crew) -> None:
        self.item, self.needs_turn, self._crew = -1, False, crew
        self.signal: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=contextvars.copy_context().run, args=(self._work,), daemon=True)

    def wait(self) -> None:
        """Until all that is recorded has run."""
        if not self._crew.is_cancelled:
            self._crew.signal.put(self)
            self.signal.get()
        if self._crew.is_cancelled:
            raise Cancelled

    def wait_for_turn(self) -> None:
        """Also until all earlier items have finished. No later one starts meanwhile."""
        self.needs_turn = True
        self.wait()
        self.needs_turn = False

    def next_item(self) -> int | None:
        crew = self._crew
        if crew.is_cancelled or not crew.may_start():
            return None
        self.item, crew.started = crew.started, crew.started + 1
        return self.item

    def _work(self) -> None:
        try:
            try:
                self._crew.body(self)
            except Cancelled:
                pass
            except BaseException as error:
                error.add_note(f"Raised for item {self.item} of gapless.map.")
                self._crew.error = self._crew.error or error
            self._crew.signal.put(None)
        except Cancelled:  # it arrived late
            pass


class Crew:
    """`body(worker)` runs items until `next_item` has none. `flush` runs on the calling thread whenever all wait."""

    def __init__(self, count: int, body: Callable[[Worker], None], flush: Callable[[], None]) -> None:
        self.body, self._count, self._flush = body, count, flush
        self.started, self.is_serial, self.is_cancelled = 0, False, False
        self.error: BaseException | None = None
        self.waiting: list[Worker] = []
        self.signal: queue.SimpleQueue[Worker | None] = queue.SimpleQueue()
        self._running: Worker | None = None

    def may_start(self) -> bool:
        waiting = self.waiting
        is_held = waiting and (self.is_serial or len(waiting) >= _MOST_WAITING or any(w.needs_turn for w in waiting))
        return self.started < self._count and not is_held

    def run(self) -> None:
        try:
            while self.started < self._count or self.waiting:
                if self.may_start():
                    self._hand_over(Worker(self))
                    continue
                self._flush()
                for worker in sorted(self.waiting, key=lambda worker: worker.item):
                    if not worker.needs_turn or worker.item == min(other.item for other in self.waiting):
                        if worker.needs_turn:
                            self._flush()  # earlier items may have recorded more in this round
                        self.waiting.remove(worker)
                        self._hand_over(worker)
        except BaseException:
            self._cancel()
            raise

    def _hand_over(self, worker: Worker) -> None:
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
        if self.error:
            error, self.error = self.error, None
            raise error

    def _next_signal(self) -> Worker | None:
        """It wakes now and then, to see a Ctrl-C that came just before the wait or landed on another thread."""
        while True:
            with contextlib.suppress(queue.Empty):
                return self.signal.get(timeout=0.1)

    def _cancel(self) -> None:
        """Ctrl-C reaches the calling thread, so a worker that is in the user's code must be interrupted in turn."""
        self.is_cancelled = True
        if self._running and self._running.thread.is_alive():
            ident = ctypes.c_ulong(self._running.thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Cancelled))
        for worker in [*filter(None, [self._running]), *self.waiting]:
            worker.signal.put(None)
            if worker.thread.ident is not None:
                worker.thread.join()
