"""Runs a kernel on several threads, without the GIL."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable

from ..torch_private import extension_path

Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_forked = False


def run(entry: Callable[[object], None], block: object, threads: int) -> None:
    """Calls `entry(block)` on `threads` threads, this one among them, and waits for all."""
    if threads == 1:
        entry(block)
    elif (parallel := _openmp()) and not _forked:
        parallel(entry, block, threads, 0)
    else:
        _run_plain(entry, block, threads)


def barrier() -> int | None:
    """The address of a function that returns once all the threads of a `run` have called it, if there is one."""
    return None if _forked else _openmp_barrier()


def runtime_name() -> str:
    return "torch's OpenMP runtime" if _openmp() and not _forked else "plain threads"


def _run_plain(entry: Callable[[object], None], block: object, threads: int) -> None:
    """Each helper holds a lock while it works. One that comes too late finds it taken, and does nothing."""
    locks = [threading.RLock() for _ in range(threads - 1)]
    try:
        for lock in locks[: _pool.grow(threads - 1)]:
            _pool.jobs.put((lock, entry, block))
        entry(block)
    finally:
        _take_all(locks)


class _Pool:
    """Threads that last as long as the process. A kernel's threads take tasks as they come, so any number will do."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[threading.RLock, Callable[[object], None], object]] = queue.SimpleQueue()
        self._size, self._growing = 0, threading.Lock()

    def grow(self, size: int) -> int:
        """Returns how many threads there are, which is fewer if the system has no more."""
        with self._growing, contextlib.suppress(RuntimeError):
            while self._size < size:
                threading.Thread(target=self._serve, name="gapless", daemon=True).start()
                self._size += 1
        return self._size

    def _serve(self) -> None:
        while True:
            _assist(*self.jobs.get())


def _assist(lock: threading.RLock, entry: Callable[[object], None], block: object) -> None:
    if lock.acquire(blocking=False):
        try:
            entry(block)
        finally:
            lock.release()


_pool = _Pool()


def _take_all(locks: list[threading.RLock]) -> None:
    """Waits even through Ctrl-C: the caller frees the buffers that the helpers are writing."""
    try:
        for lock in locks:
            lock.acquire()
    except BaseException:
        _take_all(locks)
        raise


@functools.cache
def _openmp() -> Callable[..., None] | None:
    """`GOMP_parallel` of the runtime that torch links. A second pool would fight its spinning threads."""
    try:
        parallel = ctypes.CDLL(extension_path).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = [Entry, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


@functools.cache
def _openmp_barrier() -> int | None:
    return ctypes.cast(ctypes.CDLL(extension_path).GOMP_barrier, ctypes.c_void_p).value if _openmp() else None


def _note_fork() -> None:
    """A child inherits OpenMP's record of its threads but not the threads, and would wait for ever."""
    global _forked, _pool
    _forked, _pool = True, _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
