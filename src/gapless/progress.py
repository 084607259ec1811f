"""Progress on standard error: a bar on a terminal, and elsewhere only what is said."""

import contextlib
from collections.abc import Iterator
from typing import Any


class Bar:
    def __init__(self, display: Any, is_on: bool) -> None:
        self._display, self._is_on, self._task = display, is_on, None

    def start(self, step: str, total: float | None = None) -> None:
        if self._task is not None:
            self._display.remove_task(self._task)
        self._task = self._display.add_task(step, total=total)

    def advance(self) -> None:
        self._display.advance(self._task)

    def reach(self, done: float) -> None:
        self._display.update(self._task, completed=done)

    def say(self, text: str) -> None:
        if self._is_on:
            self._display.console.print(text, soft_wrap=True)


@contextlib.contextmanager
def progress_bar(is_on: bool) -> Iterator[Bar]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    is_drawn = is_on and console.is_terminal
    with Progress(console=console, transient=True, redirect_stdout=False, disable=not is_drawn) as display:
        yield Bar(display, is_on)
